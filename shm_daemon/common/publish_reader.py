"""Separates the PUBLISH packets of an MQTT byte stream (MQTT 5, sections 2.1 and 3.3).

paho would take five system calls and four copies for each, which is more than its analysis costs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

_PUBLISH_TYPE, _DUP_FLAG, _QOS_MASK, _RETAIN_FLAG = 3, 0b1000, 0b0110, 0b0001
_MAX_HEADER_BYTES = 2**17
"""The allowance for a topic (at most 64 KiB), a packet id and properties."""
_BUFFER_BYTES = 2 * _MAX_HEADER_BYTES
"""It grows to the largest packet that is kept."""
_MAX_LENGTH_BYTES = 4


class Publish(NamedTuple):
    topic: bytes
    payload: bytes
    packet_id: int
    """0 at QoS 0."""
    is_dup: bool
    is_retained: bool
    size_bytes: int
    """Of the payload; or of the packet, if it is so large that its payload was discarded."""


class PublishReader:
    """Buffers one connection's bytes. It holds no payload that is far above `max_payload_bytes`."""

    def __init__(self, max_payload_bytes: int, *, has_properties: bool) -> None:
        self._max_packet_bytes = max_payload_bytes + _MAX_HEADER_BYTES
        self._has_properties = has_properties
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._stop = 0
        """The buffered bytes. `_start` is beyond `_stop` while a payload is being discarded."""

    def fill_buffer(self, receive_into: Callable[[memoryview], int]) -> int:
        """Call `receive_into` once; return its count of bytes."""
        count = receive_into(self._buffer[self._stop :])
        self._stop += count
        return count

    def pop_packets(self) -> Iterator[Publish | bytes]:
        """Yield each complete packet. Raises `ValueError` if one is malformed."""
        buffer, stop, required_bytes = self._buffer, self._stop, 0
        while self._start < stop:
            start = self._start
            length, body = _decode_length(buffer, start + 1, stop)
            is_oversized = length > self._max_packet_bytes
            end = body + (_MAX_HEADER_BYTES if is_oversized else length)
            if end > stop:
                required_bytes = end - start
                break
            self._start = body + length
            if buffer[start] >> 4 == _PUBLISH_TYPE:
                yield self._parse_publish(buffer[start], body, end, length * is_oversized)
            elif is_oversized:
                raise ValueError(f"a control packet has {length} bytes")
            else:
                yield bytes(buffer[start:end])
        self._compact_buffer(required_bytes)

    def _parse_publish(self, flags: int, body: int, end: int, discarded_bytes: int) -> Publish:
        buffer, packet_id = self._buffer, 0
        position = topic_end = body + 2 + int.from_bytes(buffer[body : body + 2])
        if flags & _QOS_MASK:
            packet_id, position = int.from_bytes(buffer[position : position + 2]), position + 2
        if self._has_properties and not discarded_bytes:
            position = sum(_decode_length(buffer, position, end))
        if position > end:
            raise ValueError("a PUBLISH packet is shorter than its header")
        payload = b"" if discarded_bytes else bytes(buffer[position:end])
        return Publish(
            bytes(buffer[body + 2 : topic_end]),
            payload,
            packet_id,
            bool(flags & _DUP_FLAG),
            bool(flags & _RETAIN_FLAG),
            discarded_bytes or len(payload),
        )

    def _compact_buffer(self, required_bytes: int) -> None:
        """Move the incomplete packet to the start of a buffer that holds its `required_bytes`."""
        shift = min(self._start, self._stop)
        remainder = self._buffer[shift : self._stop]
        if required_bytes > len(self._buffer):
            self._buffer = memoryview(bytearray(required_bytes))
        elif not shift:
            return
        self._buffer[: len(remainder)] = remainder
        self._start, self._stop = self._start - shift, self._stop - shift


def _decode_length(buffer: memoryview, start: int, stop: int) -> tuple[int, int]:
    """Return the variable byte integer at `start` and its end; a cut one ends after `stop`."""
    value = 0
    for index in range(_MAX_LENGTH_BYTES):
        if start + index >= stop:
            return 0, stop + 1
        value |= (buffer[start + index] & 0x7F) << 7 * index
        if buffer[start + index] < 0x80:
            return value, start + index + 1
    raise ValueError(f"a packet's length has over {_MAX_LENGTH_BYTES} bytes")
