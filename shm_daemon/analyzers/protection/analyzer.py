"""Raises `limit` alarms from sample blocks, without waiting for a window or a sensor check."""

import math
import statistics
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache, partial

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.protection import overload
from shm_daemon.analyzers.protection.learned_levels import LearnedLevels
from shm_daemon.analyzers.protection.level_meter import Level
from shm_daemon.analyzers.protection.limits import Exceedance, LimitTable
from shm_daemon.analyzers.protection.source import SourceMeters, SourceState
from shm_daemon.analyzers.protocol import (
    Analyzer,
    AnalyzerContext,
    AnalyzerOutput,
    Event,
    RevolutionEvent,
    SignalTick,
    StatusDraft,
    WindowEvent,
)
from shm_daemon.common.channel_names import make_natural_sort_key, summarize_names
from shm_daemon.records.alarms import AlarmCondition
from shm_daemon.records.arrays import Array
from shm_daemon.records.inputs import EndOfRecording, ResetDamage, Tick
from shm_daemon.records.signals import Speed
from shm_daemon.windowing.events import BlockEvent

OVERLOAD_SUBJECT = "overload"
COINCIDENCE_S = 2.0
"""Channels are overloaded together if within this time: one source may lag another by so much."""
RISE_SPEED_S = 1.0
"""The speed that a sudden rise is judged at is measured over this time."""
RUNNING_LEVEL_DECAY_S = 30.0
"""The time constant with which a resonance that has been passed is forgotten."""
TRIP_SPEED_TOLERANCE = 0.1
"""The level before an overload stands for speeds within this fraction of the overload's."""
FLUSH_TICKS = 2
"""A source that has sent nothing for so many ticks may have ended."""


class ChannelOverload(Struct, frozen=True):
    ratio: float
    """Its RMS as a multiple of the healthy one."""
    healthy_rms: float
    is_sudden: bool
    rpm: float | None
    signal_s: float


class ProtectionState(Struct):
    """Persistent: the levels before a sudden overload, which stand in for a learned level."""

    rms_before_trip: dict[str, float] = {}
    trip_rpm: float | None = None
    last_running_rms: dict[str, float] = {}
    had_speed: bool = False
    """Both are of the last window, for the `StandbyAnalyzer` after a restart."""


class ProtectionBuffers(Struct):
    sources: list[SourceState] = []
    running_rms: dict[str, float] = {}
    """By channel: the highest recent RMS of a window in which the rig ran."""
    exceedances: dict[str, tuple[Exceedance, float]] = {}
    """By subject, each with the signal time at which it expires."""
    overloads: dict[str, ChannelOverload] = {}
    """By channel."""
    faulty_count: int = 0
    """Of channels that are flat, not finite or silent, and so have no vote."""
    reported_cause_count: int = 0
    is_reported_critical: bool = False
    next_review_s: float = 0.0
    lacks_speed: bool = False
    """Of the last window."""


class ProtectionAnalyzer(Analyzer):
    """Applies the fixed limits to each channel, and the overload rules to the majority of them."""

    name = "protection"
    event_types = (
        BlockEvent,
        RevolutionEvent,
        WindowEvent,
        SignalTick,
        Tick,
        ResetDamage,
        EndOfRecording,
    )

    def __init__(self, context: AnalyzerContext) -> None:
        self._context, self._rig = context, context.rig
        self._state = context.get_persistent_state(self.name, ProtectionState)
        self._buffers = context.get_transient_state(self.name, ProtectionBuffers)
        self._get_limit_table = lru_cache(partial(LimitTable, context.settings.limits))
        self._sources: dict[tuple[str, ...], SourceMeters] = {}
        self._has_order_limits = any(limit.order for limit in context.settings.limits)
        self._channel_count = 0
        self._has_critical_exceedance = False
        """Since the last check for an urgent report."""
        buffers, bypassed = self._buffers, context.rig.bypassed_channels
        # A source's meters restart with its next block if they measure other channels now.
        buffers.sources = [
            state
            for state in buffers.sources
            if state.bypassed_channels == self._select_bypassed(state.channels)
        ]
        buffers.overloads = {k: v for k, v in buffers.overloads.items() if k not in bypassed}
        exceedances = buffers.exceedances.items()
        buffers.exceedances = {k: v for k, v in exceedances if v[0].channel not in bypassed}
        for state in buffers.sources:
            self._add_source(state)

    @cached_property
    def _learned_levels(self) -> LearnedLevels:
        return LearnedLevels(self._context.baseline)

    def process(self, event: Event) -> Iterable[AnalyzerOutput]:
        if isinstance(event, BlockEvent):
            return self._report_if_urgent() if self._process_block(event) else ()
        match event:
            case SignalTick():
                return self._review_causes()
            case RevolutionEvent() if self._has_order_limits:
                self._process_revolutions(event)
            case WindowEvent():
                self._process_window(event)
            case Tick() | EndOfRecording():
                return self._flush_idle_sources(at_once=isinstance(event, EndOfRecording))
            case ResetDamage():
                self._set_trip_levels({}, None)
        return self._report_if_urgent()

    def update_status(self, draft: StatusDraft) -> None:
        if self._has_order_limits and self._buffers.lacks_speed:
            draft.notices.append("limits on an order are off: there is no shaft speed")

    def needs_next_block(self) -> bool:
        """Return whether most channels have begun a rise that is too short to be an overload."""
        channels = set(self._buffers.overloads)
        for source in self._sources.values():
            if source.state.idle_ticks < FLUSH_TICKS:
                channels.update(source.rising_channels)
        return self._is_majority(len(channels)) and not self._is_overloaded

    def _process_block(self, event: BlockEvent) -> bool:
        """Measure a block; return whether it was evaluated, which a quiet one need not be."""
        block = event.block
        source = self._sources.get(block.channels)
        if not source or source.state.window_samples != event.window_samples:
            source = self._replace_source(event)
        if not source.channels:
            return False
        state = source.state
        if event.is_after_pause:
            source.reset()
        state.has_break |= not event.is_contiguous
        state.idle_ticks = 0
        state.end_s = block.time_s + block.samples.shape[1] / block.sample_rate_hz
        if needs_evaluation := source.add_samples(block.samples):
            self._evaluate_source(source)
        return needs_evaluation

    def _replace_source(self, event: BlockEvent) -> SourceMeters:
        """Create the meters of the block's source, and drop any that had one of its channels."""
        block, names = event.block, set(event.block.channels)
        for channels in [channels for channels in self._sources if not names.isdisjoint(channels)]:
            self._channel_count -= len(self._sources.pop(channels).channels)
        bypassed = self._select_bypassed(block.channels)
        source = self._add_source(
            SourceState(block.channels, block.sample_rate_hz, event.window_samples, bypassed)
        )
        self._buffers.sources = [source.state for source in self._sources.values()]
        return source

    def _select_bypassed(self, channels: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in channels if name in self._rig.bypassed_channels)

    def _add_source(self, state: SourceState) -> SourceMeters:
        source = self._sources[state.channels] = SourceMeters(self._context.settings, state)
        self._channel_count += len(source.channels)
        self._update_min_healthy_rms(source)
        return source

    def _update_min_healthy_rms(self, source: SourceMeters) -> None:
        learned_rms = self._learned_levels.get_min_rms(source.channels)
        source.set_min_healthy_rms(np.fmin(learned_rms, self._get_rms_before_trip(source)))

    def _get_rms_before_trip(self, source: SourceMeters) -> Array:
        return np.array([self._state.rms_before_trip.get(name, np.nan) for name in source.channels])

    def _set_trip_levels(self, rms: dict[str, float], rpm: float | None) -> None:
        self._state.rms_before_trip, self._state.trip_rpm = rms, rpm
        for source in self._sources.values():
            self._update_min_healthy_rms(source)

    def _flush_idle_sources(self, *, at_once: bool) -> Iterator[AnalyzerOutput]:
        """Evaluate the last samples of each source that may have ended."""
        for source in self._sources.values():
            state = source.state
            was_flushed = state.idle_ticks >= FLUSH_TICKS
            state.idle_ticks += FLUSH_TICKS if at_once else 1
            if source.channels and state.idle_ticks >= FLUSH_TICKS and not was_flushed:
                source.flush()
                self._evaluate_source(source)
                yield from self._report_if_urgent(state.end_s)
            if at_once:
                source.reset()

    def _evaluate_source(self, source: SourceMeters) -> None:
        """Compare the source's last frames with its limits and its healthy levels."""
        levels = source.levels
        speed = self._rig.measure_speed(source.window_s + source.measured_s)
        self._add_exceedances(source.find_exceedances(speed), source.window_s)

        healthy_rms = self._learned_levels.get_max_rms(source.channels, speed)
        trip_rpm = self._state.trip_rpm
        if not (trip_rpm and speed.rpm) or abs(speed.rpm / trip_rpm - 1) < TRIP_SPEED_TOLERANCE:
            healthy_rms = np.where(healthy_rms > 0, healthy_rms, self._get_rms_before_trip(source))
        ratios = overload.compare_with_healthy_level(levels, healthy_rms)
        self._add_overloads(source, ratios, levels[:, Level.DECLIPPED_RMS], speed, is_sudden=False)

        if levels[:, Level.RISE].any():
            speed = self._rig.measure_speed(RISE_SPEED_S + source.measured_s)
            running_rms = [self._buffers.running_rms.get(name, 0.0) for name in source.channels]
            running_rms_array = np.fmax(running_rms, healthy_rms)
            rises = overload.compare_with_recent_level(levels, running_rms_array, speed)
            rises[rises < ratios] = 0.0
            self._add_overloads(source, rises, levels[:, Level.RISE + 1], speed, is_sudden=True)

    def _add_exceedances(self, exceedances: Iterable[Exceedance], window_s: float) -> None:
        expiry_s = self._rig.signal_s + window_s + COINCIDENCE_S
        for exceedance in exceedances:
            self._buffers.exceedances[exceedance.subject] = exceedance, expiry_s
            self._has_critical_exceedance |= exceedance.level == "critical"

    def _add_overloads(
        self, source: SourceMeters, ratios: Array, rms: Array, speed: Speed, *, is_sudden: bool
    ) -> None:
        for row in np.flatnonzero(ratios).tolist():
            ratio = float(ratios[row])
            self._buffers.overloads[source.channels[row]] = ChannelOverload(
                ratio, float(rms[row]) / ratio, is_sudden, speed.rpm, self._rig.signal_s
            )

    def _process_revolutions(self, event: RevolutionEvent) -> None:
        """Apply the limits on orders. A clipped channel counts, since it reads too low."""
        features = event.features
        is_clipped = np.array([name in features.faults for name in features.channels])
        exceedances = self._get_limit_table(features.channels).find_order_exceedances(
            event.compensated, event.is_amplitude_valid, is_clipped
        )
        self._add_exceedances(exceedances, features.duration_s)

    def _process_window(self, event: WindowEvent) -> None:
        """Apply the limits to a window's fault-free channels, and note their running level.

        The window adds what frames cannot tell from a fault: one-sided shocks and slow swings.
        """
        features, running_rms = event.features, self._buffers.running_rms
        if not features.channels:
            return
        self._buffers.lacks_speed = features.speed.rpm is None
        self._state.last_running_rms = running_rms
        self._state.had_speed = not self._buffers.lacks_speed
        is_valid = np.array([name not in features.faults for name in features.channels])
        if self._context.settings.limits:
            table = self._get_limit_table(features.channels)
            for quantity, values in ("RMS", features.rms), ("peak", features.peak):
                exceedances = table.find_exceedances(
                    quantity, values * is_valid, ~is_valid, features.speed
                )
                self._add_exceedances(exceedances, features.duration_s)
        if features.speed.rpm is None:
            is_running = not self._context.baseline and overload.shows_resonances(features.psd)
        else:
            is_running = features.speed.motion != "stopped"
        if is_running and not self._is_overloaded:
            decay = math.exp(-features.duration_s / RUNNING_LEVEL_DECAY_S)
            for name, rms in zip(features.channels, features.rms.tolist(), strict=True):
                if name not in features.faults:
                    decayed_rms = running_rms.get(name, 0.0) * (
                        decay if features.speed.rpm else 1.0
                    )
                    running_rms[name] = max(rms, decayed_rms)

    @property
    def _is_overloaded(self) -> bool:
        return self._is_majority(len(self._buffers.overloads))

    def _is_majority(self, channel_count: int) -> bool:
        """Return whether `channel_count` is more than half of the working channels."""
        return 2 * channel_count > max(self._channel_count - self._buffers.faulty_count, 1)

    def _review_causes(self) -> Iterator[AnalyzerOutput]:
        """Expire old causes and report the rest. Once a window, that counts towards clearing."""
        buffers, now_s = self._buffers, self._rig.signal_s
        buffers.exceedances = {k: v for k, v in buffers.exceedances.items() if v[1] > now_s}
        buffers.overloads = {
            name: channel
            for name, channel in buffers.overloads.items()
            if now_s - channel.signal_s < COINCIDENCE_S
        }
        timed_out = {
            source.channels
            for clock in self._rig.clocks
            for source in clock.sources
            if source.is_timed_out
        }
        buffers.faulty_count = self._channel_count - sum(
            source.live_channel_count
            for key, source in self._sources.items()
            if key not in timed_out
        )
        if is_review := now_s >= buffers.next_review_s:
            window_s = max((source.window_s for source in self._sources.values()), default=0.0)
            buffers.next_review_s = now_s + window_s
        yield self._report_causes(is_interim=not is_review)

    def _report_if_urgent(self, time_s: float | None = None) -> Iterator[AnalyzerOutput]:
        """Report a first critical cause at once, and further ones whenever their number doubles."""
        buffers = self._buffers
        cause_count = len(buffers.exceedances) + self._is_overloaded
        is_critical = self._has_critical_exceedance or self._is_overloaded
        is_escalation = is_critical and not buffers.is_reported_critical
        self._has_critical_exceedance = False
        if is_escalation or cause_count > 2 * buffers.reported_cause_count:
            yield self._report_causes(is_interim=True, time_s=time_s)

    def _report_causes(self, *, is_interim: bool, time_s: float | None = None) -> AnalyzerOutput:
        buffers = self._buffers
        exceedances = [exceedance for exceedance, _ in buffers.exceedances.values()]
        overloads = buffers.overloads if self._is_overloaded else {}
        known_rms = self._state.rms_before_trip
        if sudden := {n: c for n, c in overloads.items() if c.is_sudden and n not in known_rms}:
            rpm = self._state.trip_rpm or next(iter(sudden.values())).rpm
            self._set_trip_levels(known_rms | {n: c.healthy_rms for n, c in sudden.items()}, rpm)
        conditions = []
        if exceedances or overloads:
            open_subjects = (a.subject for a in self._rig.open_alarms if a.kind == "limit")
            conditions = [_make_condition(exceedances, overloads, next(open_subjects, None))]
        buffers.reported_cause_count = len(exceedances) + bool(overloads)
        buffers.is_reported_critical = any(c.level == "critical" for c in conditions)
        return AnalyzerOutput(
            conditions={"limit": conditions}, is_interim=is_interim, time_s=time_s
        )


def _make_condition(
    exceedances: list[Exceedance], overloads: dict[str, ChannelOverload], subject: str | None
) -> AlarmCondition:
    """Return one condition for all causes. It continues the open alarm with `subject`, if any."""
    exceedances.sort(key=lambda e: (e.level == "critical", e.value / e.limit), reverse=True)
    is_critical = bool(overloads) or exceedances[0].level == "critical"
    severities = {
        exceedance.subject: exceedance.value / exceedance.limit
        for exceedance in exceedances
        if exceedance.level == "critical" or not is_critical
    }
    sentences, details = [], dict[str, object]()
    if exceedances:
        max_exceedance = exceedances[0]
        others = list(
            dict.fromkeys(e.channel for e in exceedances if e.channel != max_exceedance.channel)
        )
        also = f"; also over a limit: {summarize_names(others)}" if others else ""
        sentences.append(max_exceedance.describe() + also)
        details = {
            "channel": max_exceedance.channel,
            "value": max_exceedance.value,
            "limit": max_exceedance.limit,
        }
        details["rpm"] = max_exceedance.rpm
    if overloads:
        ratio = statistics.median(channel.ratio for channel in overloads.values())
        channel, max_overload = max(overloads.items(), key=lambda item: item[1].ratio)
        rpm = max_overload.rpm
        sentences.append(
            f"overload on {summarize_names(sorted(overloads, key=make_natural_sort_key))}: the "
            f"vibration is about {ratio:.0f} times its healthy level"
            + (f", at {rpm:.0f} rpm" if rpm else "")
        )
        severities[OVERLOAD_SUBJECT] = ratio / overload.OVERLOAD_RATIO
        healthy_rms = max_overload.healthy_rms
        value, limit = max_overload.ratio * healthy_rms, overload.OVERLOAD_RATIO * healthy_rms
        details = {"channel": channel, "value": value, "limit": limit, "rpm": rpm} | details
        details["overload_ratio"] = ratio
    channels = {*overloads, *(exceedance.channel for exceedance in exceedances)}
    details["channels"] = sorted(channels, key=make_natural_sort_key)
    subject = subject or (exceedances[0].subject if len(channels) == 1 and exceedances else None)
    return AlarmCondition(
        "limit",
        subject or OVERLOAD_SUBJECT,
        "critical" if is_critical else "warning",
        "; ".join(sentences),
        details,
        severities,
    )
