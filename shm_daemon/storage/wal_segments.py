"""The files of the write-ahead log.

Each segment is named after the offset at which it starts. It has a line with the format's version,
and then frames: a length, a checksum and a batch.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shm_daemon.common.serialization import convert_data, migrate_content, pack, unpack
from shm_daemon.errors import InputError
from shm_daemon.records.inputs import LoggedInput
from shm_daemon.storage.migrations import WAL_MIGRATIONS, WAL_VERSION

MAGIC = b"shm-daemon raw log %d\n" % WAL_VERSION
_MAGIC_PATTERN = re.compile(rb"shm-daemon raw log (\d)\n")
_FRAME_HEADER = struct.Struct("<IQ")
_BATCH_PREFIX_PATTERN = re.compile(rb"\x93\xcb")
"""How every packed `Batch` begins: an array of three, whose first item is a float."""


class Batch(Struct, frozen=True, array_like=True):
    """The inputs of one `append`."""

    written_s: float
    inputs: Sequence[LoggedInput]
    packet_ids: Sequence[int]
    """The broker's, one for each message among the inputs; 0 at QoS 0."""


class Frame(NamedTuple):
    """The range of offsets from `start` to before `stop`, and its content."""

    start: int
    stop: int
    batch: Batch | None
    """None for a range that is damaged or missing."""


@dataclass
class Segment:
    """One file, with the offsets from `start` to before `stop`."""

    path: Path
    start: int
    stop: int
    version: int = WAL_VERSION

    def get_file_offset(self, offset: int) -> int:
        return len(MAGIC) + offset - self.start

    def read_bodies(self, offset: int) -> Iterator[bytes]:
        """Yield the packed batches from `offset` up to the first that is truncated or damaged."""
        header_size = _FRAME_HEADER.size
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            file.seek(self.get_file_offset(offset))
            while offset + header_size < self.stop:
                length, checksum = _FRAME_HEADER.unpack(file.read(header_size).ljust(header_size))
                offset += header_size + length
                if offset > self.stop or xxh3_64_intdigest(body := file.read(length)) != checksum:
                    return
                yield body

    def read_frames(self, offset: int) -> Iterator[Frame]:
        """Yield the frames that `read_bodies` finds."""
        for body in self.read_bodies(offset):
            start, offset = offset, offset + _FRAME_HEADER.size + len(body)
            yield Frame(start, offset, self._unpack_batch(body))

    def find_intact_frame(self, offset: int) -> int | None:
        """Return the offset of the first intact frame after the damaged one at `offset`."""
        header_size = _FRAME_HEADER.size
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self.get_file_offset(offset))
            data = memoryview(file.read(self.stop - offset))
            for match in _BATCH_PREFIX_PATTERN.finditer(data, header_size):
                start = match.start() - header_size
                length, checksum = _FRAME_HEADER.unpack_from(data, start)
                body = data[match.start() : match.start() + length]
                if start and len(body) == length and xxh3_64_intdigest(body) == checksum:
                    return offset + start
        return None

    def find_end(self) -> int:
        """Return the offset after the last intact frame."""
        end = self.start
        offset: int | None = end
        while offset is not None:
            for body in self.read_bodies(offset):
                end = offset = offset + _FRAME_HEADER.size + len(body)
            offset = self.find_intact_frame(offset)
        return end

    def _unpack_batch(self, body: bytes) -> Batch:
        if self.version == WAL_VERSION:
            return unpack(body, Batch)
        content = migrate_content(unpack(body, object), self.version, WAL_VERSION, WAL_MIGRATIONS)
        return convert_data(content, Batch)


def encode_frame(batch: Batch) -> tuple[bytes, bytes]:
    """Return the header and the body of the frame that holds `batch`."""
    body = pack(batch)
    return _FRAME_HEADER.pack(len(body), xxh3_64_intdigest(body)), body


def recover_segments(directory: Path) -> list[Segment]:
    """Return the segments in `directory`, and truncate a frame that a crash left incomplete."""
    segments = []
    for segment in _list_segments(directory):
        if segment.stop < segment.start:
            segment.path.unlink()  # a crash came before its first line was complete
        else:
            segments.append(segment)
    for segment, successor in pairwise(segments):  # they overlap after a failed fsync
        segment.stop = min(segment.stop, successor.start)
    if segments:
        last = segments[-1]
        last.stop = last.find_end()
        with suppress(OSError):
            os.truncate(last.path, last.get_file_offset(last.stop))
    return segments


def find_start_offset(directory: Path) -> int:
    """Return the offset of the oldest frame in `directory`; 0 if it has none."""
    return next((segment.start for segment in _list_segments(directory)), 0)


def read_stored_frames(directory: Path, start_offset: int, stop_offset: float) -> Iterator[Frame]:
    """Yield the frames in `directory` between two offsets, while a daemon may be writing it.

    They begin with the oldest one, if that is later than `start_offset`.
    """
    end: int | None = None
    for segment in _list_segments(directory):
        offset: int | None = max(segment.start, start_offset if end is None else end)
        while offset is not None and offset < min(segment.stop, stop_offset):
            for frame in segment.read_frames(offset):
                if frame.start >= stop_offset:
                    return
                if end is not None and frame.start > end:
                    yield Frame(end, frame.start, None)
                yield frame
                end = offset = frame.stop
            offset = segment.find_intact_frame(offset)


def _list_segments(directory: Path) -> list[Segment]:
    """Return the segments in order. One whose first line is damaged counts too.

    Its frames are still usable, since each has a checksum.
    """
    segments = []
    for path in sorted(directory.glob("[0-9]" * 20 + ".log")):
        version = WAL_VERSION
        with suppress(OSError), path.open("rb") as file:
            if match := _MAGIC_PATTERN.fullmatch(file.read(len(MAGIC))):
                version = int(match[1])
        if version not in (WAL_VERSION, *WAL_MIGRATIONS):
            raise InputError(f"a later release wrote {path}; upgrade shm-daemon")
        with suppress(FileNotFoundError):  # trimmed meanwhile
            start = int(path.stem)
            segments.append(Segment(path, start, start + path.stat().st_size - len(MAGIC), version))
    return segments
