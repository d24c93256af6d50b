"""Counts a rig's speed cycles, learns their 1X curve, and raises `damage` alarms on a crack."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field

from shm_daemon.analyzers.cycles import assessment
from shm_daemon.analyzers.cycles.counter import CompletedCycle, CycleCounter
from shm_daemon.analyzers.cycles.profile import CycleProfile, ProfileAccumulator
from shm_daemon.analyzers.cycles.trainer import CurveTrainer
from shm_daemon.analyzers.cycles.trend import ChannelTrend, History
from shm_daemon.analyzers.detection.stall_timer import STALL_TIMEOUT_S
from shm_daemon.analyzers.protocol import (
    Analyzer,
    AnalyzerContext,
    AnalyzerOutput,
    CycleProgress,
    Event,
    LatestResult,
    LearningRequest,
    RevolutionEvent,
    StatusDraft,
    WindowEvent,
)
from shm_daemon.common.channel_names import summarize_names
from shm_daemon.records.alarms import ROTOR_KINDS, AlarmCondition
from shm_daemon.records.cycles import Cycle
from shm_daemon.records.inputs import EndOfRecording, ResetDamage

MIN_STOP_S = 60.0
"""A longer time without revolutions ends a run: the rotor may cool or reseat. Empirical."""
MIN_EXTENSION_RATIO = 1.05
"""`relearn --extend` replaces the curve if the top speed has risen by a speed bin."""
MIN_LATE_CYCLES = 3
"""For a curve that is added to a frozen baseline. Empirical."""


class CycleState(Struct):
    """Persistent: it belongs to the article."""

    counter: CycleCounter = field(default_factory=CycleCounter)
    run_index: int = 0
    last_running_s: float = 0.0
    trends: dict[str, dict[str, ChannelTrend]] = {}
    """By curve, then by channel. Those of earlier curves have no history, and await a restore."""
    is_crack_indicated: bool = False
    """By the last cycle that was evaluated."""


class CycleBuffers(Struct):
    clock: str | None = None
    """The first one with a tach. Only its channels are evaluated."""
    accumulator: ProfileAccumulator | None = None
    cycle_s: float = 0.0
    """The running time of the cycle in progress."""
    request: LearningRequest | None = None
    """The learning period that `trainer` began in."""
    trainer: CurveTrainer = field(default_factory=CurveTrainer)
    is_cycle_usable: bool = True
    """Whether the last cycle was evaluated or learned from."""
    latest_result: LatestResult | None = None
    progress_s: float = 0.0
    """The signal time at which the speed last advanced through an evaluated cycle."""


class CycleAnalyzer(Analyzer):
    name = "cycles"
    record_types = (Cycle,)
    event_types = (RevolutionEvent, WindowEvent, ResetDamage, EndOfRecording)
    survives_config_change = True

    def __init__(self, context: AnalyzerContext) -> None:
        self._context, self._rig, self._settings = context, context.rig, context.settings.cycles
        self._state = context.get_persistent_state(self.name, CycleState)
        self._buffers = buffers = context.get_transient_state(self.name, CycleBuffers)
        self._curve = context.baseline.cycle_curve if context.baseline else None
        if context.learning != buffers.request and (context.learning or self._curve):
            buffers.request, buffers.trainer = context.learning, CurveTrainer()
        self._curve_key = repr(self._curve.time_s) if self._curve else ""
        for key, trends in self._state.trends.items():
            for trend in trends.values() if key != self._curve_key else ():
                trend.history = History()
        if self._curve_key not in self._state.trends:
            buffers.latest_result = None

    def process(self, event: Event) -> Iterator[AnalyzerOutput]:
        match event:
            case RevolutionEvent(is_from_tach=True) if self._follows_clock(event.features.clock):
                yield from self._add_revolutions(event)
            case WindowEvent(features=features) if features.clock == self._buffers.clock:
                if event.angle_rev is None and features.speed.lowest_rpm == 0:  # it starts or stops
                    for _, cycle in self._add_speeds([0.0], [features.time_s]):
                        yield from self._process_cycle(cycle)
                if not self._curve and not self._context.learning:
                    yield from self._complete_baseline()
            case ResetDamage():
                self._state.is_crack_indicated = False
            case EndOfRecording() if self._state.counter.low_rpm is not None:
                yield from self._process_cycle(self._state.counter.complete_cycle())

    def update_status(self, draft: StatusDraft) -> None:
        buffers, clock = self._buffers, self._buffers.clock or ""
        spectral_result = draft.latest_results.get(clock)
        is_current = self._rig.signal_s - buffers.progress_s < STALL_TIMEOUT_S
        is_unevaluated = spectral_result and spectral_result.verdict == "unknown"
        if buffers.latest_result and is_current and is_unevaluated and self._rig.is_running:
            draft.latest_results = draft.latest_results | {clock: buffers.latest_result}
        if not self._curve and not self._context.learning and buffers.trainer.cycle_count:
            draft.notices.append(
                "crack detection by cycle is off until the baseline has a 1X curve, which is being "
                f"learned: {buffers.trainer.cycle_count} cycles so far"
            )
        channels = buffers.accumulator.channels if buffers.accumulator else ()
        if self._curve and (missing := [n for n in channels if n not in self._curve.channels]):
            draft.notices.append(
                f"crack detection by cycle is off for {summarize_names(missing)}, which the "
                "baseline's 1X curve lacks; relearn"
            )

    def _follows_clock(self, clock: str) -> bool:
        """Return whether `clock` is the evaluated one. It becomes that if there is none."""
        buffers = self._buffers
        if clock != buffers.clock and all(c.name != buffers.clock for c in self._rig.clocks):
            buffers.clock = clock
        return clock == buffers.clock

    def _add_speeds(
        self, speeds_rpm: list[float], times_s: list[float]
    ) -> Iterator[tuple[int, CompletedCycle]]:
        return self._state.counter.add_speeds(speeds_rpm, times_s, self._settings.min_speed_range)

    def _add_revolutions(self, event: RevolutionEvent) -> Iterator[AnalyzerOutput]:
        state, buffers, features = self._state, self._buffers, event.features
        channels, orders, times_s, rpm, counts, vectors = event.measured
        if abs(features.time_s - features.duration_s - state.last_running_s) > MIN_STOP_S:
            state.run_index += 1
        state.last_running_s = features.time_s
        is_valid = np.array([name not in features.faults for name in channels])
        vectors = np.where(is_valid, vectors[:, :, orders.index(1)], np.nan)
        if not event.is_phase_referenced:
            vectors = np.abs(vectors)
        rms = np.where(is_valid, features.rms, np.nan)
        is_falling = np.gradient(rpm) < 0 if len(rpm) > 1 else np.zeros(1, bool)

        def accumulate(part: slice) -> None:
            if not buffers.accumulator or buffers.accumulator.channels != channels:
                buffers.accumulator = ProfileAccumulator.create(channels)
            buffers.accumulator.add_segments(
                rpm[part], is_falling[part], counts[part], vectors[part], rms
            )
            buffers.cycle_s += features.duration_s * len(rpm[part]) / len(rpm)

        start, turning_points = 0, state.counter.turning_points
        for index, cycle in self._add_speeds(rpm.tolist(), times_s.tolist()):
            accumulate(slice(start, index))
            yield from self._process_cycle(cycle)
            start = index
        accumulate(slice(start, None))
        # A slow cycle takes longer than the stall timeout, so its ramps count as progress too.
        is_ramp = (
            features.speed.motion != "steady" and state.counter.turning_points != turning_points
        )
        if is_ramp and buffers.is_cycle_usable and is_valid.any():
            yield AnalyzerOutput(events=[self._note_progress(is_evaluated=bool(self._curve))])

    def _process_cycle(self, cycle: CompletedCycle) -> Iterator[AnalyzerOutput]:
        """Yield the cycle's record and alarm conditions, and learn from it if that is due."""
        buffers, record = self._buffers, Cycle(cycle.number, cycle.top_rpm)
        accumulator, duration_s = buffers.accumulator, buffers.cycle_s
        buffers.accumulator, buffers.cycle_s = None, 0.0
        if not accumulator:
            yield AnalyzerOutput([record], time_s=cycle.top_time_s)
            return
        profile = accumulator.make_profile(cycle.top_rpm)
        record, conditions = self._evaluate_cycle(record, profile)
        is_evaluated, trainer = record.change is not None, buffers.trainer
        if is_learned := self._may_learn:
            trainer.add_cycle(profile, cycle.top_time_s, duration_s, self._settings)
        if not self._curve and trainer.provisional_curve:
            changes = assessment.measure_usable_changes(trainer.provisional_curve, profile)
            record = assessment.add_vector_change(record, changes)
        yield AnalyzerOutput([record], conditions, time_s=cycle.top_time_s)
        if is_learned and trainer.training_change:
            self._state.is_crack_indicated = True
            warning = _make_training_condition(trainer, cycle.number, self._settings.warning_change)
            yield AnalyzerOutput(
                [], {"damage": [warning]}, is_interim=True, time_s=cycle.top_time_s
            )
        is_learned &= trainer.provisional_curve is not None
        buffers.is_cycle_usable = is_evaluated or is_learned
        if buffers.is_cycle_usable:
            progress = self._note_progress(is_evaluated=is_evaluated)
            if is_learned and self._is_trained_curve_new:
                trained_s = math.inf if trainer.training_change else trainer.duration_s
                progress = CycleProgress(is_evaluated, trainer.curve, trained_s, duration_s)
            yield AnalyzerOutput(events=[progress])

    def _evaluate_cycle(self, record: Cycle, profile: CycleProfile) -> assessment.Assessment:
        """Compare `profile` with the baseline's curve, if there is one, and update the trends."""
        if not self._curve:
            return assessment.Assessment(record, {})
        state, settings = self._state, self._settings
        changes = assessment.measure_usable_changes(self._curve, profile)
        trends = state.trends.setdefault(self._curve_key, {})
        result = assessment.assess_cycle(record, changes, trends, state.run_index, settings)
        indication, change = result.record.crack_indication, result.record.vector_change
        if indication is not None:
            state.is_crack_indicated = bool(result.conditions["damage"])
        if change is not None:
            verb = "differs from" if state.is_crack_indicated else "matches"
            self._buffers.latest_result = LatestResult(
                "damaged" if state.is_crack_indicated else "healthy",
                f"cycle {record.number}: the 1X vector {verb} its curve (a change of {change:.1%})",
                math.nan if indication is None else (indication / settings.warning_change) ** 2,
            )
        return result

    def _note_progress(self, *, is_evaluated: bool) -> CycleProgress:
        if is_evaluated:
            self._buffers.progress_s = self._rig.signal_s
            if not self._buffers.latest_result and not self._state.is_crack_indicated:
                reason = "the 1X curve is learned; each cycle is compared with it as it ends"
                self._buffers.latest_result = LatestResult("healthy", reason, math.nan)
        return CycleProgress(is_evaluated)

    @property
    def _may_learn(self) -> bool:
        """Whether the cycle that has just ended may be taken for healthy."""
        request = self._context.learning
        if self._buffers.trainer.training_change or (self._curve and not request):
            return False
        if request and request.force and not request.extend:
            return True
        alarms = [alarm for alarm in self._rig.open_alarms if alarm.kind in ROTOR_KINDS]
        if request:
            alarms = [a for a in alarms if a.is_unacknowledged_critical and not request.force]
        return not alarms and not self._state.is_crack_indicated

    @property
    def _is_trained_curve_new(self) -> bool:
        """False if an extension would only replace the curve by one over the same speeds."""
        request, trained = self._context.learning, self._buffers.trainer.curve
        if trained and self._curve and request and request.extend:
            return trained.top_rpm > MIN_EXTENSION_RATIO * self._curve.top_rpm
        return trained is not None

    def _complete_baseline(self) -> Iterator[AnalyzerOutput]:
        """Add the curve to a baseline that was frozen before the rig had cycled for long enough."""
        baseline, trainer = self._context.baseline, self._buffers.trainer
        if not self._state.is_crack_indicated:
            yield AnalyzerOutput(conditions={"damage": [], "sensor": []})
        is_long_enough = trainer.duration_s >= self._context.settings.learning_s
        is_due = trainer.training_change or (
            is_long_enough and trainer.cycle_count >= MIN_LATE_CYCLES
        )
        if baseline and trainer.curve and is_due:
            self._buffers.trainer = CurveTrainer()
            yield AnalyzerOutput(baseline=baseline.add_cycle_curve(trainer.curve))


def _make_training_condition(
    trainer: CurveTrainer, cycle: int, warning_change: float
) -> AlarmCondition:
    message = (
        f"the 1X vector changed by {trainer.training_change:.1%} while it was being learned, up to "
        f"cycle {cycle}, in a way that settling does not explain. Only the first cycles are learned"
    )
    details = {"cycle": cycle, "crack_indication": trainer.training_change}
    severities = {
        "crack_indication": trainer.training_change / warning_change,
        "vector_change": 1.0,
    }
    return AlarmCondition(
        "damage", assessment.ALARM_SUBJECT, "warning", message, details, severities
    )
