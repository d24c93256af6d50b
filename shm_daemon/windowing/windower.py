"""Turns blocks as they arrive into gapless windows, and reports the samples that are missing."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from shm_daemon.common.sample_rates import is_same_rate
from shm_daemon.config.rig import RigSettings
from shm_daemon.dsp.fft.deinterleave import deinterleave_samples
from shm_daemon.errors import InputError
from shm_daemon.records.arrays import Array
from shm_daemon.records.faults import FaultCode, SensorFault
from shm_daemon.records.inputs import MAX_CHANNELS, Block
from shm_daemon.records.signals import Window
from shm_daemon.windowing.alignment import MAX_SOURCE_LAG_S, ClockDomain
from shm_daemon.windowing.events import BlockEvent, StreamEvent
from shm_daemon.windowing.sequencing import SequenceStatus, SourceBuffer, compute_block_digest

MAX_WINDOW_SAMPLES = 2**27
"""Over all of a rig's channels: half a gigabyte of single-precision samples."""
MIN_BURST_PAUSE_S = 2.0
"""A shorter break is lost data, and no pause between bursts."""
MIN_FIRST_BURST_PAUSE_S = 120.0
"""After a source's first run, a break this long may show that it sends long bursts."""
MAX_TICK_INTERVAL_S = 5.0
"""Between ticks that are further apart the daemon was down, so that time counts for no timeout."""
TIMEOUT_PERIODS = 3
"""A source times out no sooner than after so many of its blocks or burst periods."""


class WindowLength(NamedTuple):
    samples: int
    is_fixed: bool
    """Whether a baseline requires it, so that short bursts may reduce it only slightly."""


class WindowerState(Struct):
    clocks: list[ClockDomain] = []
    now_s: float = 0.0
    """The time of the last tick."""
    listening_s: float = 0.0
    """The wall-clock time for which the daemon has been receiving."""
    signal_s: float = 0.0
    """The duration of all signal so far. Simultaneous sources count once, and pauses not at all."""
    rpm: float | None = None
    """The speed that any source reported last."""
    rpm_report_count: int = 0
    gap_count: int = 0
    duplicate_count: int = 0


class _Route(NamedTuple):
    clock: ClockDomain
    source: SourceBuffer
    rows: list[int] | None
    """The block's rows in the source's channel order; None if that is the block's own."""


class Windower:
    """Routes each block to its clock and source, and yields the windows that it completes."""

    def __init__(
        self,
        settings: RigSettings,
        get_window_length: Callable[[Block], WindowLength],
        state: WindowerState | None = None,
    ) -> None:
        """`get_window_length` is called with the first block of each clock."""
        self._settings = settings
        self._get_window_length = get_window_length
        self.state = state or WindowerState()
        self._routes: dict[tuple[str, tuple[str, ...]], _Route] = {}

    @property
    def sources(self) -> list[SourceBuffer]:
        return [source for clock in self.state.clocks for source in clock.sources]

    @property
    def burst_period_s(self) -> float:
        """The longest of any source; 0 if all are continuous."""
        periods_s = (
            source.get_burst_period_s(clock.window_samples)
            for clock in self.state.clocks
            for source in clock.sources
        )
        return max(periods_s, default=0.0)

    def report_speed(self, rpm: float) -> None:
        """Set the speed of the blocks that arrive next. Senders' clocks are too unequal to use."""
        self.state.rpm = rpm
        self.state.rpm_report_count += 1

    def process_block(self, block: Block) -> Iterator[BlockEvent | Window | StreamEvent]:
        """Yield the block's own event, then its stream events and the windows that it completes.

        Raises `InputError`, before it changes anything, if the block cannot belong to the rig.
        """
        stream_events: list[StreamEvent] = []
        if not block.samples.size or not (route := self._get_route(block, stream_events)):
            return
        clock, source, rows = route
        if rows is not None:
            block = replace(block, channels=source.channels, samples=block.samples[rows])
        if block.samples.flags.f_contiguous and len(block.channels) > 1:
            block = replace(block, samples=deinterleave_samples(block.samples))
        digest = compute_block_digest(block)
        status, index = source.classify_block(block, digest)
        if status is SequenceStatus.DUPLICATE or status is SequenceStatus.OUT_OF_ORDER:
            self.state.duplicate_count += 1
            if status is SequenceStatus.OUT_OF_ORDER:
                source.add_digest(digest)
                yield BlockEvent(block, clock.window_samples, False, False)
            return
        state = self.state
        source.add_digest(digest)
        source.is_timed_out = False
        source.last_received_s, source.last_received_time_s = state.listening_s, state.now_s
        is_contiguous = status is SequenceStatus.NEXT
        is_after_pause = not is_contiguous and block.time_s - source.next_time_s > MIN_BURST_PAUSE_S
        if not is_contiguous and status is not SequenceStatus.FIRST:
            stream_events += self._end_run(clock, source, block, status, index)
        clock.append_block(source, block, status, index, self._get_rpm(source, block))
        duration_s = block.samples.shape[1] / block.sample_rate_hz
        source.signal_s = max(source.signal_s + duration_s, state.signal_s - MAX_SOURCE_LAG_S)
        state.signal_s = max(state.signal_s, source.signal_s)
        chunk = source.chunks[-1]
        yield BlockEvent(block, clock.window_samples, is_contiguous, is_after_pause, chunk)
        yield from stream_events
        if clock.has_window:
            yield from self._pop_windows(clock, wait_for_sources=True)

    def process_tick(
        self, time_s: float, first_burst_timeout_s: float = 0.0
    ) -> Iterator[Window | StreamEvent]:
        """Yield the windows that have waited too long for a source, and the timeouts.

        A source whose only run may be a first burst times out after `first_burst_timeout_s`.
        """
        state = self.state
        elapsed_s, state.now_s = time_s - state.now_s, time_s
        state.listening_s += elapsed_s if 0 < elapsed_s < MAX_TICK_INTERVAL_S else 0.0
        for clock in state.clocks:
            if clock.has_window:
                clock.waiting_s += min(elapsed_s, 1.0)
                if clock.waiting_s > MAX_SOURCE_LAG_S + clock.max_block_s:
                    yield from self._pop_windows(clock, wait_for_sources=False)
            for source in clock.sources:
                source.last_received_time_s = source.last_received_time_s or time_s
                is_first_run = not source.previous_run_samples
                is_first_burst = is_first_run and source.may_be_burst(clock.window_samples)
                min_timeout_s = first_burst_timeout_s if is_first_burst else 0.0
                source.is_timed_out = self.is_overdue(clock, source, min_timeout_s)
            if timed_out := [source for source in clock.sources if source.is_timed_out]:
                channels = tuple(name for source in timed_out for name in source.channels)
                last_time_s = max(source.next_time_s for source in timed_out)
                yield StreamEvent(channels, SensorFault(FaultCode.TIMEOUT), last_time_s)

    def is_overdue(
        self, clock: ClockDomain, source: SourceBuffer, min_timeout_s: float = 0.0
    ) -> bool:
        """Return whether `source` has sent nothing for its timeout, at least `min_timeout_s`."""
        period_s = max(source.get_burst_period_s(clock.window_samples), clock.max_block_s)
        timeout_s = max(self._settings.silence_s, TIMEOUT_PERIODS * period_s, min_timeout_s)
        return self.state.listening_s - source.last_received_s > timeout_s

    def get_clock(self, block: Block) -> ClockDomain:
        """Return the clock with the block's name and rate, or a new, unregistered one."""
        for clock in self.state.clocks:
            if clock.name == block.clock and is_same_rate(
                block.sample_rate_hz, clock.sample_rate_hz
            ):
                return clock
        length, is_fixed = self._get_window_length(block)
        return ClockDomain(block.clock, block.sample_rate_hz, length, length if is_fixed else 0)

    def remove_channels(self, channels: set[str]) -> None:
        """Remove `channels` from their sources, whose other channels will then time out."""
        for clock in self.state.clocks:
            clock.remove_channels(channels)
        self.state.clocks[:] = [clock for clock in self.state.clocks if clock.sources]
        self._routes.clear()

    def reset_streams(self) -> None:
        """Discard the buffered samples and the reported speed. The next block is a first one."""
        self.state.clocks, self.state.rpm, self.state.listening_s = [], None, 0.0
        self._routes.clear()

    def _pop_windows(
        self, clock: ClockDomain, *, wait_for_sources: bool
    ) -> Iterator[Window | StreamEvent]:
        # All are made first: an error in one window's analysis must not leave the clock half-way.
        events: list[Window | StreamEvent] = []
        for window in clock.pop_windows(wait_for_sources=wait_for_sources):
            events.append(window)
            if late := tuple(name for s in clock.sources if s.is_late for name in s.channels):
                events.append(StreamEvent(late, SensorFault(FaultCode.LATE), window.time_s))
        yield from events

    def _get_rpm(self, source: SourceBuffer, block: Block) -> float | Array | None:
        """Return the block's own speed, or else the last reported one; NaN if that is stale."""
        state = self.state
        if block.rpm is not None:
            last_rpm = block.rpm[-1] if isinstance(block.rpm, np.ndarray) else block.rpm
            self.report_speed(float(last_rpm))
            source.rpm_report_count, source.rpm_age_s = state.rpm_report_count, 0.0
            return block.rpm
        if state.rpm is None:
            return None
        if source.rpm_report_count != state.rpm_report_count:
            source.rpm_report_count, source.rpm_age_s = state.rpm_report_count, 0.0
        is_stale = source.rpm_age_s > self._settings.speed_timeout_s
        source.rpm_age_s += block.samples.shape[1] / block.sample_rate_hz
        return math.nan if is_stale else state.rpm

    def _end_run(
        self,
        clock: ClockDomain,
        source: SourceBuffer,
        block: Block,
        status: SequenceStatus,
        index: int,
    ) -> Iterator[StreamEvent]:
        """Classify the break before `block` as lost samples or as a pause between bursts."""
        run_samples, previous_samples = source.run_samples, source.previous_run_samples
        rate_hz, end_s = clock.sample_rate_hz, source.next_time_s
        is_burst = source.may_be_burst(clock.window_samples)
        source.previous_run_samples, source.run_samples = run_samples, 0
        source.gap_interval_s = (0.0, 0.0)
        source.rpm_age_s = math.inf  # the last burst's speed says nothing of the next
        run_s, pause_s = run_samples / rate_hz, block.time_s - end_s

        def make_event(code: FaultCode, **parameters: float | str) -> StreamEvent:
            return StreamEvent(source.channels, SensorFault(code, parameters), end_s)

        if status is SequenceStatus.GAP:
            lost_count = index - (source.next_index or 0)
            lost_s = lost_count / rate_hz
            min_pause_s = MIN_BURST_PAUSE_S
            if not is_burst:
                min_pause_s = math.inf if previous_samples else MIN_FIRST_BURST_PAUSE_S
            if max(pause_s, lost_s) < max(2 * run_s, min_pause_s):
                self.state.gap_count += 1
                source.gap_interval_s = (end_s, min(block.time_s, end_s + lost_s))
                yield make_event(FaultCode.GAP, count=lost_count, duration_s=lost_s)
                return
        source.run_period_s = pause_s + run_s if pause_s >= MIN_BURST_PAUSE_S else 0.0
        if not is_burst and (source.run_period_s or status is SequenceStatus.GAP):
            self.state.gap_count += 1
            yield make_event(FaultCode.PAUSE, duration_s=pause_s)
        is_short = previous_samples and run_samples < clock.window_samples  # a first may be partial
        if is_short and not clock.shrink_window(run_samples, previous_samples):
            required = clock.window_samples
            yield make_event(FaultCode.RUN_TOO_SHORT, count=run_samples, required=required)

    def _get_route(self, block: Block, stream_events: list[StreamEvent]) -> _Route | None:
        """Return the block's clock and source; None if all of its channels are ignored."""
        if block.samples.ndim != 2 or len(block.samples) != len(block.channels):
            raise InputError(
                f"{len(block.channels)} channels are named, but the samples have the shape "
                f"{block.samples.shape} and not [channel, sample]"
            )
        route = self._routes.get((block.clock, block.channels))
        if route and is_same_rate(block.sample_rate_hz, route.clock.sample_rate_hz):
            return route
        get_channel = self._settings.get_channel
        channels = tuple(name for name in block.channels if get_channel(name).role != "ignore")
        if not channels:
            return None
        clock, source = self._register_source(block, channels, stream_events)
        row_by_name = {name: row for row, name in enumerate(block.channels)}
        rows = [row_by_name[name] for name in source.channels]
        if len(self._routes) > 2 * MAX_CHANNELS:
            self._routes.clear()
        route = _Route(clock, source, None if source.channels == block.channels else rows)
        self._routes[block.clock, block.channels] = route
        return route

    def _register_source(
        self, block: Block, channels: tuple[str, ...], stream_events: list[StreamEvent]
    ) -> tuple[ClockDomain, SourceBuffer]:
        """Find or create the source of `channels`, and remove them from any other source."""
        names = set(channels)
        if len(names) < len(channels) or not 0 < block.sample_rate_hz < math.inf:
            raise InputError(
                f"a block names a channel twice, or its rate is {block.sample_rate_hz}"
            )
        clock = self.get_clock(block)
        for source in clock.sources:
            if names == set(source.channels):
                return clock, source
        self._check_capacity(clock, names)
        for other in self.state.clocks:
            fault = SensorFault(FaultCode.CHANNELS_CHANGED)
            if other is not clock:
                fault = SensorFault(FaultCode.RATE_CHANGED, {"rate_hz": other.sample_rate_hz})
            stream_events += (
                StreamEvent(source.channels, fault, source.next_time_s)
                for source in other.sources
                if source.chunks and not source.is_timed_out
                if not names.isdisjoint(source.channels)
            )
        self.remove_channels(names)
        source = SourceBuffer(channels, block.unit)
        # It is simultaneous with the sources that have just sent, unless it is the only one.
        source.signal_s = self.state.signal_s
        if self.state.clocks:
            source.signal_s -= block.samples.shape[1] / block.sample_rate_hz
        clock.add_source(source)
        self.state.clocks[:] = [*(c for c in self.state.clocks if c is not clock), clock]
        return clock, source

    def _check_capacity(self, clock: ClockDomain, names: set[str]) -> None:
        """Raise `InputError` if adding `names` to `clock` would clash or exceed a limit."""
        channel_count, sample_count = len(names), len(names) * clock.window_samples
        for other in self.state.clocks:
            for source in other.sources:
                shared = names.intersection(source.channels)
                if shared and other.name != clock.name and not self.is_overdue(other, source):
                    raise InputError(
                        f"channel {min(shared)!r} comes from both {other.name!r} and "
                        f"{clock.name!r}; a rig's channels need different names (see `prefix`)"
                    )
                channel_count += len(source.channels) - len(shared)
                sample_count += (len(source.channels) - len(shared)) * other.window_samples
        if channel_count > MAX_CHANNELS:
            raise InputError(
                f"the rig would have {channel_count} channels, but the limit is {MAX_CHANNELS}"
            )
        if sample_count > MAX_WINDOW_SAMPLES:
            raise InputError(
                f"one window of each channel would be {sample_count} samples, but the limit is "
                f"{MAX_WINDOW_SAMPLES}; shorten spectrum.window_s"
            )
