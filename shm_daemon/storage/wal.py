"""The write-ahead log: every input of a rig, in the order in which its monitor processes them.

An offset counts bytes since the log began.
"""

import errno
import math
import os
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from shm_daemon.common.serialization import unpack
from shm_daemon.records.inputs import LoggedInput
from shm_daemon.storage.disk import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    evict_page_cache,
    sync_path,
)
from shm_daemon.storage.wal_segments import (
    MAGIC,
    Batch,
    Frame,
    Segment,
    encode_frame,
    recover_segments,
)

# The sizes are empirical.
_MAX_SEGMENT_BYTES = 16 * 2**20
_MIN_SEGMENTS_PER_BUDGET = 16
_MAX_REDELIVERY_BYTES = 64 * 2**20
"""The end of the log in which redelivered messages are looked up. At most half is ever unsynced."""
_MAX_UNWRITTEN_BYTES = 64 * 2**20
_MAX_CACHED_BYTES = 16 * 2**20
TRIMMED_FRACTION = 0.9
"""Of the budget: the size above which segments are deleted although they are preferred."""


class WriteAheadLog:
    """Any thread may append or read. A frame is kept in memory until its fsync has succeeded.

    A failed fsync may have dropped the data, and the next one would not report that (fsync(2)). So
    the frames are then written again, to a new segment.
    """

    def __init__(
        self,
        directory: Path,
        budget_bytes: int,
        committed_offset: int = 0,
        *,
        max_cached_bytes: int = _MAX_CACHED_BYTES,
        max_unwritten_bytes: int = _MAX_UNWRITTEN_BYTES,
        retry_interval_s: float = 1.0,
    ) -> None:
        """Recover the log. New frames come after `committed_offset`, even if it was truncated.

        After a failed fsync, nothing is written for `retry_interval_s`.
        """
        self._retry_interval_s, self._next_attempt_s = retry_interval_s, 0.0
        self._directory = directory
        self.budget_bytes = budget_bytes
        self._max_cached_bytes, self._max_unwritten_bytes = max_cached_bytes, max_unwritten_bytes
        self._lock, self._sync_lock = threading.Lock(), threading.Lock()
        self._segments = recover_segments(directory)
        self._descriptor: int | None = None
        self._is_closed = False
        self._unwritten: dict[int, tuple[bytes, bytes]] = {}
        """By offset: the header and body of each frame that is not in a file yet."""
        self._unsynced: dict[int, Batch | tuple[bytes, bytes]] = {}
        """The frames that are in a file, but perhaps not on disk. A batch shares its payloads with
        the pipeline, so it costs less memory than its packed copy."""
        self._cache: dict[int, Frame] = {}
        """The newest messages, so that a pipeline that keeps up need not read them back."""
        self._unsynced_paths = {directory, *(segment.path for segment in self._segments[-3:])}
        self.end_offset = max(committed_offset, self._segments[-1].stop if self._segments else 0)
        self.synced_offset = 0
        self.consumed_offset = committed_offset
        """Up to which the pipeline has processed the log."""
        self._evicted_offset = committed_offset
        self.appended = threading.Event()
        self._write_error: OSError | None = None
        self._sync_error: OSError | None = None

    @property
    def error(self) -> OSError | None:
        """Why frames cannot be made durable now."""
        return self._sync_error or self._write_error

    @property
    def redelivery_offset(self) -> int:
        """The offset after which lies every message that the broker might send again."""
        min_offset = self.end_offset - min(_MAX_REDELIVERY_BYTES, self.budget_bytes // 4)
        segments = self._segments
        index = bisect_right(segments, min_offset, key=attrgetter("stop"))
        return segments[index].start if index < len(segments) else self.end_offset

    @property
    def start_offset(self) -> int:
        """Of the oldest frame in a file."""
        return next((segment.start for segment in self._segments), self.end_offset)

    @property
    def needs_backpressure(self) -> bool:
        """Whether so much is unsynced or unprocessed that the broker should keep its messages."""
        if not self.error and self.end_offset - self.synced_offset > _MAX_REDELIVERY_BYTES // 2:
            return True
        max_memory_bytes = self._max_unwritten_bytes if self.error else math.inf
        return self.end_offset - self.consumed_offset > min(self.budget_bytes / 2, max_memory_bytes)

    @property
    def used_bytes(self) -> int:
        return sum(segment.stop - segment.start for segment in self._segments)

    def advance_to(self, committed_offset: int) -> None:
        """Set the `committed_offset` of `__init__`, before anything is appended."""
        self.consumed_offset = committed_offset
        self.end_offset = max(self.end_offset, committed_offset)

    def append(self, inputs: Sequence[LoggedInput], packet_ids: Sequence[int] = ()) -> int:
        """Add one frame; return its end offset. It is durable once `synced_offset` reaches that."""
        batch = Batch(time.time(), inputs, packet_ids)
        header, body = encode_frame(batch)
        with self._lock:
            frame = Frame(self.end_offset, self.end_offset + len(header) + len(body), batch)
            min_cached_offset = max(self.consumed_offset, frame.stop - self._max_cached_bytes)
            while self._cache and (oldest := next(iter(self._cache))) < min_cached_offset:
                del self._cache[oldest]
            if packet_ids:
                self._cache[frame.start] = frame
            self._unwritten[frame.start], self.end_offset = (header, body), frame.stop
            self._write_pending_frames()
        self.appended.set()
        return frame.stop

    def sync(self) -> None:
        """Fsync the written frames. Those that are only in memory do not count as synced."""
        with self._sync_lock:
            with self._lock:
                if self._sync_error:
                    self._write_pending_frames()
                    if self._unwritten and not self._unsynced:
                        return
                written_offset = next(iter(self._unwritten), self.end_offset)
                paths, self._unsynced_paths = self._unsynced_paths, set()
            try:
                for path in paths:
                    with suppress(FileNotFoundError):  # trimmed meanwhile
                        sync_path(path)
            except OSError as error:
                with self._lock:
                    self._sync_error = error.with_traceback(None)
                    self._requeue_unsynced_frames()
                return
            with self._lock:
                self._unsynced = {k: v for k, v in self._unsynced.items() if k >= written_offset}
                self.synced_offset, self._sync_error = written_offset, None
            self._evict_consumed_segments()

    def read_frames(self, offset: int, stop_offset: float = math.inf) -> Iterator[Frame]:
        """Yield contiguous frames from `offset` to `stop_offset`, also if appended meanwhile."""
        while offset < min(self.end_offset, stop_offset):
            start = offset
            for frame in self._read_intact_frames(start):
                yield frame
                if (offset := frame.stop) >= stop_offset:
                    return
            if offset == start and (offset := self._find_hole_end(start)) > start:
                yield Frame(start, offset, None)

    def trim(self, required_offset: int, preferred_offset: int) -> None:
        """Delete the segments before both offsets; if over budget, before `required_offset`."""
        budget_offset = self.end_offset - self.budget_bytes * TRIMMED_FRACTION
        optional_offset = max(min(preferred_offset, self.redelivery_offset), budget_offset)
        trim_offset = min(required_offset, optional_offset)
        while True:
            with self._lock:
                if len(self._segments) < 2 or self._segments[0].stop > trim_offset:
                    return
                oldest, *self._segments = self._segments
            with suppress(OSError):
                oldest.path.unlink()

    def close(self) -> None:
        """Stop all writing, since another daemon may lock the directory from now on."""
        with self._lock:
            self._is_closed = True
            self._close_segment()

    def _evict_consumed_segments(self) -> None:
        """Free the page cache of the segments that are synced and processed, for the next ones."""
        segments, get_stop = self._segments[:-1], attrgetter("stop")
        offset = min(self.consumed_offset, self.synced_offset)
        first = bisect_right(segments, self._evicted_offset, key=get_stop)
        for segment in segments[first : bisect_right(segments, offset, key=get_stop)]:
            evict_page_cache(segment.path)
            self._evicted_offset = segment.stop

    def _requeue_unsynced_frames(self) -> None:
        """Remove the unsynced frames from their segments, so that they are written to a new one."""
        self._next_attempt_s = time.monotonic() + self._retry_interval_s
        if not self._unsynced or self._is_closed:
            return
        offset = next(iter(self._unsynced))
        requeued = {
            start: encode_frame(frame) if isinstance(frame, Batch) else frame
            for start, frame in self._unsynced.items()
        }
        self._unwritten, self._unsynced = requeued | self._unwritten, {}
        self._close_segment()
        for segment in self._segments:
            with suppress(OSError):
                if segment.start >= offset:
                    segment.path.unlink()
                elif segment.stop > offset:
                    segment.stop = offset
                    os.truncate(segment.path, segment.get_file_offset(offset))
        self._segments = [segment for segment in self._segments if segment.start < offset]

    def _write_pending_frames(self) -> None:
        """Write the unwritten frames. If some remain, drop processed ones over the memory limit."""
        try:
            while self._unwritten and not self._is_closed:
                if time.monotonic() < self._next_attempt_s:
                    break
                offset = next(iter(self._unwritten))
                self._write_frame(offset, *self._unwritten[offset])
                cached = self._cache.get(offset)
                self._unsynced[offset] = (cached and cached.batch) or self._unwritten[offset]
                del self._unwritten[offset]
            self._write_error = None
        except OSError as error:
            self._write_error = error.with_traceback(None)
        min_offset = min(self.consumed_offset, self.end_offset - self._max_unwritten_bytes)
        while self._unwritten and (offset := next(iter(self._unwritten))) < min_offset:
            del self._unwritten[offset]

    def _write_frame(self, offset: int, header: bytes, body: bytes) -> None:
        if (descriptor := self._descriptor) is None or not self._fits_last_segment(offset):
            descriptor = self._start_segment(offset)
        segment, size_bytes = self._segments[-1], len(header) + len(body)
        if os.pwritev(descriptor, [header, body], segment.get_file_offset(offset)) < size_bytes:
            os.ftruncate(descriptor, segment.get_file_offset(offset))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        segment.stop += size_bytes
        self._unsynced_paths.add(segment.path)

    def _fits_last_segment(self, offset: int) -> bool:
        segment = self._segments[-1]
        max_bytes = min(_MAX_SEGMENT_BYTES, self.budget_bytes // _MIN_SEGMENTS_PER_BUDGET)
        return offset == segment.stop and offset - segment.start < max_bytes

    def _start_segment(self, offset: int) -> int:
        """Create the segment that starts at `offset`; return its file descriptor."""
        self._close_segment()
        if self._segments and self._segments[-1].start == self._segments[-1].stop:
            self._segments[-1].path.unlink(missing_ok=True)
            self._segments = self._segments[:-1]
        path = self._directory / f"{offset:020}.log"
        self._directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        try:
            path.touch(PRIVATE_FILE_MODE)
            path.write_bytes(MAGIC)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._descriptor = os.open(path, os.O_WRONLY)
        self._segments = [*self._segments, Segment(path, offset, offset)]
        self._unsynced_paths.add(self._directory)
        return self._descriptor

    def _close_segment(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _read_intact_frames(self, offset: int) -> Iterator[Frame]:
        """Yield the frame at `offset` from memory, or the rest of its segment from the file."""
        if frame := self._cache.get(offset):
            yield frame
        elif buffered := self._unwritten.get(offset) or self._unsynced.get(offset):
            parts = encode_frame(buffered) if isinstance(buffered, Batch) else buffered
            yield Frame(offset, offset + sum(map(len, parts)), unpack(parts[1], Batch))
        elif segment := next((s for s in self._segments if s.start <= offset < s.stop), None):
            yield from segment.read_frames(offset)

    def _find_hole_end(self, offset: int) -> int:
        """Return the next offset at which a frame may start: `offset` if one has appeared."""
        with self._lock:
            if next(self._read_intact_frames(offset), None):
                return offset
            for segment in self._segments:
                if segment.start <= offset < segment.stop:
                    return segment.find_intact_frame(offset) or segment.stop
            edges = [edge for segment in self._segments for edge in (segment.start, segment.stop)]
            return min(e for e in (*edges, *self._unwritten, self.end_offset) if e > offset)
