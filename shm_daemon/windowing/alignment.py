"""Aligns the sources that share a sample clock, and segments their samples into windows."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from shm_daemon.common.channel_names import make_natural_sort_key
from shm_daemon.records.arrays import Array
from shm_daemon.records.inputs import Block
from shm_daemon.records.signals import Window
from shm_daemon.windowing.sequencing import (
    BufferedChunk,
    SequenceStatus,
    SourceBuffer,
    copy_samples,
    join_rpm,
)

MAX_SOURCE_LAG_S = 2.0
"""How far a source may lag the others before windows are made without it."""
MIN_WINDOW_SAMPLES = 64
MIN_WINDOW_FRACTION = 0.85
"""Of a fixed window length. With fewer Welch averages the baseline's variance no longer holds."""
MAX_BURST_LENGTH_SPREAD = 0.1
"""Two bursts whose lengths differ by more than this fraction do not set the window length."""

type SourceChunks = list[tuple[SourceBuffer, list[BufferedChunk]]]


class ClockDomain(Struct):
    """The sources that share one sample clock. A position counts that clock's samples."""

    name: str
    sample_rate_hz: float
    window_samples: int
    fixed_window_samples: int = 0
    """The window length, once a baseline or the first window has fixed it; until then 0."""
    sources: list[SourceBuffer] = []
    cursor: int = 0
    """The position at which the next window starts."""
    is_contiguous: bool = False
    """Whether the last window ended at `cursor`."""
    stop: int = 0
    """The position after the newest sample of any source."""
    offset: int = 0
    """Position minus index, for the sources whose counters agree."""
    next_index: int = 0
    """After the latest block that had this offset."""
    max_block_samples: int = 0
    waiting_s: float = 0.0
    """How long, by the wall clock, the next window has been waiting for a source."""

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(name for source in self.sources for name in source.channels)

    @property
    def has_window(self) -> bool:
        """Whether some source has reached the next window's end."""
        return self.cursor + self.window_samples <= self.stop

    @property
    def max_block_s(self) -> float:
        return self.max_block_samples / self.sample_rate_hz

    def shrink_window(self, burst_samples: int, previous_burst_samples: int) -> bool:
        """Shorten the window to fit two bursts of similar length; return whether that was done."""
        spread = abs(burst_samples - previous_burst_samples)
        length = min(burst_samples, previous_burst_samples) - spread  # a margin, if they vary
        if (
            previous_burst_samples >= self.window_samples
            or spread > MAX_BURST_LENGTH_SPREAD * burst_samples
            or length < max(MIN_WINDOW_FRACTION * self.fixed_window_samples, MIN_WINDOW_SAMPLES)
        ):
            return False
        self.window_samples = length
        return True

    def add_source(self, source: SourceBuffer) -> None:
        self.sources.append(source)
        self.sources.sort(key=lambda source: make_natural_sort_key(source.channels[0]))

    def remove_channels(self, channels: set[str]) -> None:
        """Remove `channels` from their sources, whose other channels will then time out."""
        for source in self.sources:
            if not channels.isdisjoint(source.channels):
                source.channels = tuple(name for name in source.channels if name not in channels)
                source.chunks = []
        self.sources = [source for source in self.sources if source.channels]

    def append_block(
        self,
        source: SourceBuffer,
        block: Block,
        status: SequenceStatus,
        index: int,
        rpm: float | Array | None,
    ) -> None:
        """Buffer a block of `source`, whose first sample has the sender's `index`."""
        sample_count = block.samples.shape[1]
        if sample_count > self.max_block_samples:
            self.max_block_samples = sample_count
        if status is SequenceStatus.NEXT and len(self.sources) == 1 and source.stop == self.stop:
            position = self.stop
        else:
            position = self._assign_position(source, status, index)
        source.append_block(block, index, position, rpm)
        source.is_late = source.is_late and source.stop <= self.cursor
        if source.stop > self.stop:
            self.stop = source.stop
        if position - index == self.offset:
            self.next_index = index + sample_count

    def pop_windows(self, *, wait_for_sources: bool = True) -> Iterator[Window]:
        """Yield every complete window. A source that lacks one of its samples is left out of it."""
        while self.has_window:
            stop = self.cursor + self.window_samples
            may_wait = wait_for_sources and self.stop - stop < self._max_lag_samples
            if may_wait and any(s.stop < stop and not s.is_late for s in self.sources):
                return
            self.waiting_s = 0.0
            # Samples whose counters disagree were not taken together, and share no window.
            chunks_by_offset: dict[int, SourceChunks] = {}
            for source in self.sources:
                source.is_late = source.stop < stop
                if chunks := source.get_chunks(self.cursor, stop):
                    chunks_by_offset.setdefault(chunks[0].offset, []).append((source, chunks))
                    source.consumed_stop = stop
            for source_chunks in chunks_by_offset.values():
                self.fixed_window_samples = self.fixed_window_samples or self.window_samples
                yield self._assemble_window(source_chunks)
            self.is_contiguous = bool(chunks_by_offset)
            self.cursor = stop if chunks_by_offset else self._find_next_run_start()
            for source in self.sources:
                source.discard_before(self.cursor)

    @property
    def _max_lag_samples(self) -> float:
        return max(
            MAX_SOURCE_LAG_S * self.sample_rate_hz, self.window_samples, 2 * self.max_block_samples
        )

    def _assign_position(self, source: SourceBuffer, status: SequenceStatus, index: int) -> int:
        """Return a block's position. Sources whose counters are close come to share one offset.

        A counter that jumps or restarts gets a new offset, so that it cannot block the others.
        """
        aligned = index + self.offset
        is_close = abs(index - self.next_index) <= self._max_lag_samples
        if status is SequenceStatus.NEXT and source.stop + self._max_lag_samples < self.cursor:
            position = self.cursor  # it lags too far to be waited for, and continues alone
        elif status is SequenceStatus.NEXT:
            return max(aligned, source.stop) if is_close else source.stop
        elif status is SequenceStatus.FIRST:
            if is_close and self.stop:
                # Windows that were made before this source was known are repeated for it alone.
                missed_count = (self.cursor - aligned) // self.window_samples
                if aligned >= 0 and missed_count > 0:
                    self.cursor -= missed_count * self.window_samples
                    self.is_contiguous = False
                return aligned
            position = self.cursor
        elif (
            is_close
            and aligned > source.stop
            and (status is SequenceStatus.GAP or aligned >= self.cursor)
        ):
            return aligned
        elif status is SequenceStatus.GAP:
            position = max(source.stop + 1, self.cursor)
        else:
            position = self.stop + 1
        self.offset = position - index
        return position

    def _find_next_run_start(self) -> int:
        """Return the first position after the cursor at which a source's gapless run starts."""
        starts = (
            chunk.start
            for source in self.sources
            for previous, chunk in zip([None, *source.chunks], source.chunks, strict=False)
            if previous is None or previous.stop != chunk.start
        )
        return min((start for start in starts if start > self.cursor), default=self.stop)

    def _assemble_window(self, source_chunks: SourceChunks) -> Window:
        """Return these sources' samples from the cursor on as one window."""
        start, stop = self.cursor, self.cursor + self.window_samples
        channels = tuple(name for source, _ in source_chunks for name in source.channels)
        dtypes = {chunk.samples.dtype for _, chunks in source_chunks for chunk in chunks}
        dtype = np.result_type(np.float32, *dtypes)
        chunks, shape = source_chunks[0][1], (len(channels), self.window_samples)
        samples = chunks[0].samples
        is_one_block = (chunks[0].start, samples.shape, samples.dtype) == (start, shape, dtype)
        if not (is_one_block and samples.flags.c_contiguous):
            samples, row = np.empty(shape, dtype), 0
            for source, row_chunks in source_chunks:
                copy_samples(row_chunks, start, samples[row : row + len(source.channels)])
                row += len(source.channels)
        time_s = chunks[-1].time_s + (stop - 1 - chunks[-1].start) / self.sample_rate_hz
        rpm = join_rpm(chunks, start, stop)
        rate_hz = self.sample_rate_hz
        return Window(self.name, channels, samples, rate_hz, time_s, rpm, self.is_contiguous)
