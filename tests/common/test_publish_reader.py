"""The reader against packets that paho has encoded, cut at random."""

import io
from unittest.mock import Mock

import numpy as np
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5, MQTTv311
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from shm_daemon.common.publish_reader import Publish, PublishReader

MAX_PAYLOAD_BYTES = 400_000
PINGRESP = b"\xd0\0"


def encode_publish(publish, protocol, property_length):
    client, properties = Client(CallbackAPIVersion.VERSION2, protocol=protocol), None
    client._sock, client._packet_queue = Mock(), Mock()
    if protocol == MQTTv5:
        properties = Properties(PacketTypes.PUBLISH)
        properties.UserProperty = ("name", "x" * property_length)
    topic, payload, packet_id, is_dup, is_retained, _ = publish
    qos = int(packet_id > 0)
    client._send_publish(packet_id, topic, payload, qos, is_retained, is_dup, None, properties)
    return bytes(client._packet_queue.call_args.args[1])


def read_packets(data, reader, rng):
    stream, packets = io.BytesIO(data), []
    while reader.fill_buffer(lambda free: stream.readinto(free[: int(10 ** rng.uniform(0, 6))])):
        packets += reader.pop_packets()
    return packets


@pytest.mark.parametrize("protocol", [MQTTv311, MQTTv5])
@pytest.mark.parametrize("seed", range(5))
def test_packets_are_read_whole_and_only_oversized_payloads_are_discarded(protocol, seed):
    rng, encoded, expected = np.random.default_rng(seed), [], []
    for _ in range(100):
        payload = rng.bytes(int(10 ** rng.uniform(0, 6.3)) - 1)
        topic, packet_id = b"t" * rng.integers(1, 300), int(rng.choice([0, 1, 258, 65535]))
        flags = bool(packet_id and rng.integers(2)), bool(rng.integers(2))
        publish = Publish(topic, payload, packet_id, *flags, len(payload))
        encoded += [encode_publish(publish, protocol, rng.integers(300)), PINGRESP]
        expected += [publish, PINGRESP]
    reader = PublishReader(MAX_PAYLOAD_BYTES, has_properties=protocol == MQTTv5)
    for actual, sent in zip(read_packets(b"".join(encoded), reader, rng), expected, strict=True):
        if actual != sent:
            assert actual.size_bytes > sent.size_bytes > MAX_PAYLOAD_BYTES
            assert actual == sent._replace(payload=b"", size_bytes=actual.size_bytes)


@pytest.mark.parametrize("data", [b"\x30\xff\xff\xff\xff\x01", b"\x32\x03\0\x05a", b"\x30\x02\0\0"])
def test_malformed_packet_is_an_error(data):
    with pytest.raises(ValueError, match="packet"):
        read_packets(data, PublishReader(1024, has_properties=True), np.random.default_rng(0))
