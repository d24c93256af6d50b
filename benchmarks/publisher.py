"""A minimal MQTT 3.1.1 publisher at QoS 1.

It shares the cores with the daemon, and paho would take a third of one for 1024 channels.
"""

import socket
from contextlib import suppress
from itertools import cycle

_CONNECT = b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00"
"""A clean session, with no keep-alive and no client id."""
_CONNACK, _PUBLISH_QOS_1 = b"\x20\x02\x00\x00", 0x32


class Publisher:
    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._packet_ids = cycle(range(1, 2**16))
        self._socket.sendall(_CONNECT)
        assert self._socket.recv(len(_CONNACK), socket.MSG_WAITALL) == _CONNACK

    def publish(self, topic, payload):
        name = topic.encode()
        variable_header = len(name).to_bytes(2) + name + next(self._packet_ids).to_bytes(2)
        header, length = [_PUBLISH_QOS_1], len(variable_header) + len(payload)
        while length:
            length, digit = divmod(length, 128)
            header.append(digit | 128 * bool(length))
        self._socket.sendall(bytes(header) + variable_header + payload)

    def discard_acknowledgements(self):
        with suppress(BlockingIOError):
            self._socket.recv(2**20, socket.MSG_DONTWAIT)

    def close(self):
        self._socket.close()
