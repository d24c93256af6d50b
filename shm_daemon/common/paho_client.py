"""Changes to paho-mqtt. They rely on its internals, which tests/service/test_broker.py pins."""

import select
import socket
import ssl
import struct
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from paho.mqtt import client as client_module
from paho.mqtt import properties
from paho.mqtt.client import PUBACK, Client, time_func

from shm_daemon.common.publish_reader import Publish, PublishReader

_PUBACK = struct.Struct(">BBH")


class PatchedClient(Client):
    def limit_inflight_messages(self, receive_maximum: int) -> None:
        """Apply the broker's Receive Maximum, which paho refuses to do once it is connected."""
        self._max_inflight_messages = min(self._max_inflight_messages, receive_maximum)


class ReceivingClient(PatchedClient):
    """Leaves the session to paho, but reads and acknowledges messages in bulk.

    Its owner calls `receive_packets` in place of `loop_read`.
    """

    _control_bytes = b""
    """Of the packet that paho is given to read."""

    def receive_packets(self, reader: PublishReader, on_publish: Callable[[Publish], None]) -> bool:
        """Read from the socket once; return whether it had bytes, or has been closed."""
        if not isinstance(connection := self.socket(), socket.socket):
            return True
        try:
            if not reader.fill_buffer(connection.recv_into):
                raise ConnectionResetError
            self._last_bytes_received = time_func()  # a PINGRESP may be behind a long backlog
            for packet in reader.pop_packets():
                if isinstance(packet, Publish):
                    on_publish(packet)
                    continue
                self._control_bytes = packet
                if self.loop_read() or not self.socket():
                    break
        except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
            return False
        except OSError, ValueError:
            self._control_bytes = b""  # which paho takes for the end of the connection
            self.loop_read()
        return True

    def acknowledge_messages(self, packet_ids: Iterable[int]) -> None:
        """Send their PUBACKs in one write, since each write would wake the broker."""
        packets = b"".join(_PUBACK.pack(PUBACK, 2, packet_id) for packet_id in packet_ids)
        self._packet_queue(PUBACK, packets, 0, 1)

    def _sock_recv(self, bufsize: int) -> bytes:
        data, self._control_bytes = self._control_bytes[:bufsize], self._control_bytes[bufsize:]
        return data


def _decode_string(buffer: bytes, maxlen: int) -> tuple[str, int]:
    """Decode a length-prefixed MQTT string of at most `maxlen` bytes; return it and its size.

    This replaces paho's `readUTF`, which rejects a byte-order mark as a malformed packet. MQTT
    allows the mark, so the broker would redeliver such a message indefinitely, blocking all others.
    """
    end = 2 + int.from_bytes(buffer[:2])
    if end > maxlen:
        raise properties.MalformedPacket("a string is too long")  # type: ignore[attr-defined]
    return buffer[2:end].decode(errors="replace"), end


def _poll_sockets(
    readers: Sequence[Any], writers: Sequence[Any], _errors: Sequence[Any], timeout_s: float
) -> tuple[list[Any], list[Any], list[Any]]:
    """Do what `select.select` does, which fails for a file descriptor above 1023."""
    poller = select.poll()
    for connection in readers:  # paho's writers are among them
        poller.register(connection, select.POLLIN | select.POLLOUT * (connection in writers))
    events = dict(poller.poll(timeout_s * 1000))
    return (
        [c for c in readers if events.get(c.fileno(), 0) & ~select.POLLOUT],
        [c for c in writers if events.get(c.fileno(), 0) & select.POLLOUT],
        [],
    )


def patch_paho() -> None:
    """Replace paho's string decoder and its use of `select`, for all clients."""
    properties.readUTF = _decode_string
    vars(client_module)["select"] = SimpleNamespace(select=_poll_sockets)
