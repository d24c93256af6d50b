"""What an analysis of a rig receives, returns and must implement. See docs/architecture.md."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.cycles.curve import CycleCurve
from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.common.serialization import convert_data
from shm_daemon.config.rig import RigSettings
from shm_daemon.dsp.revolutions import Revolutions
from shm_daemon.records.alarms import AlarmCondition, AlarmEvent, AlarmKind
from shm_daemon.records.arrays import Array
from shm_daemon.records.damage import DamageState
from shm_daemon.records.detection import Verdict
from shm_daemon.records.faults import FaultCode, SensorFault
from shm_daemon.records.inputs import (
    EndOfRecording,
    EndOfTrainingData,
    JobCompleted,
    ResetDamage,
    Tick,
)
from shm_daemon.records.record import Record
from shm_daemon.records.signals import Speed, Window, WindowFeatures
from shm_daemon.records.tip_timing import ArrivalBlock
from shm_daemon.windowing.alignment import ClockDomain
from shm_daemon.windowing.events import BlockEvent, StreamEvent


@dataclass
class WindowEvent:
    """A complete window. It passes through the analyzers in the registry's order."""

    window: Window
    """In engineering units."""
    features: WindowFeatures
    angle_rev: Array | None
    """[knot]: the shaft angle, if a tach on this clock gives it."""
    faults: dict[str, SensorFault]
    """By channel: those of `features`, and those that earlier analyzers have reported."""
    records: list[Record] = field(default_factory=list)
    """What earlier analyzers have made of this window."""

    def get_record[R: Record](self, record_type: type[R]) -> R | None:
        """Return the last record of `record_type` that an earlier analyzer made of this window."""
        return next((r for r in reversed(self.records) if isinstance(r, record_type)), None)


@dataclass
class RevolutionEvent:
    """A window's whole orders by revolution. It comes before that window's `WindowEvent`."""

    features: WindowFeatures
    measured: Revolutions
    compensated: Revolutions
    """Less the slow-roll runout, where that is configured and known."""
    is_from_tach: bool
    """If not, the speed was only reported, and the entire window is one segment."""

    @property
    def is_phase_referenced(self) -> bool:
        return bool(self.features.orders and self.features.orders.phased)

    @property
    def is_amplitude_valid(self) -> Array:
        """[channel]: whether it has no fault but clipping, which can only lower an amplitude."""
        faults = map(self.features.faults.get, self.measured.channels)
        return np.array([not fault or fault.code is FaultCode.CLIPPING for fault in faults])


class CycleProgress(Struct, frozen=True):
    """The speed has advanced through a cycle whose 1X vector is evaluated or learned."""

    is_evaluated: bool
    """Whether it is compared with the baseline, so that the rig is being watched."""
    curve: CycleCurve | None = None
    """At the end of a training cycle: the curve of the learning period so far."""
    trained_s: float = 0.0
    """The running time of that curve's cycles; infinite if it will take no more."""
    cycle_s: float = 0.0
    """The running time of the last of them."""


class SignalTick(Struct, frozen=True):
    """About a second of signal has arrived, whether or not it completes a window."""

    elapsed_s: float
    """The duration of signal since the last one."""


type Event = (
    BlockEvent
    | ArrivalBlock
    | RevolutionEvent
    | WindowEvent
    | CycleProgress
    | StreamEvent
    | SignalTick
    | Tick
    | JobCompleted
    | ResetDamage
    | EndOfRecording
    | EndOfTrainingData
)


class AnalyzerOutput(Struct, frozen=True):
    records: Sequence[Record] = ()
    conditions: Mapping[AlarmKind, Sequence[AlarmCondition]] = {}
    """For each kind that is given, all that the analyzer now finds wrong. An empty list counts
    towards clearing its alarms of that kind."""
    is_interim: bool = False
    """If so, `conditions` raise and update alarms, but count towards clearing none."""
    faults: Mapping[str, SensorFault] = {}
    """By channel, in answer to a `WindowEvent`."""
    baseline: Baseline | None = None
    """Becomes the article's baseline, and ends any learning period."""
    events: Sequence[CycleProgress] = ()
    """For the other analyzers."""
    time_s: float | None = None
    """Dates the records and alarms. By default they have the event's time."""


@dataclass(frozen=True)
class Job:
    """Work that is too slow for the rig's thread. Its outcome returns as a `JobCompleted`."""

    id: str
    run: Callable[[], object]
    """Must be deterministic, since a job may run again after a crash."""
    failure_outcome: object
    """The outcome if `run` raises."""


class LatestResult(Struct, frozen=True):
    """The classification of one clock's last window."""

    verdict: Verdict
    reason: str
    evidence: float


@dataclass
class StatusDraft:
    """The parts of the rig's status that analyzers supply."""

    latest_results: dict[str, LatestResult] = field(default_factory=dict)
    """By clock."""
    arrival_result: LatestResult | None = None
    """Of tip timing. It is the verdict of a rig that has no other stream."""
    damage: DamageState | None = None
    learned_fraction: float | None = None
    learning_description: str = ""
    notices: list[str] = field(default_factory=list)


class LearningRequest(Struct, frozen=True):
    """A learning period. Its fields are those of the `Learn` command that started it, if any."""

    time_s: float = 0.0
    extend: bool = False
    duration_s: float | None = None
    force: bool = False
    accept: bool = False


class RigView(Protocol):
    """The rig's live state, which analyzers read and never change."""

    @property
    def open_alarms(self) -> Sequence[AlarmEvent]: ...

    @property
    def clocks(self) -> Sequence[ClockDomain]: ...

    @property
    def signal_s(self) -> float:
        """The duration of all signal so far: a time scale without jumps or pauses."""

    @property
    def is_running(self) -> bool:
        """False if the last speed or vibration level shows that the rig is stopped."""

    @property
    def bypassed_channels(self) -> frozenset[str]:
        """In a window they have the fault `BYPASSED`. An analyzer of blocks must skip them."""

    @property
    def has_tip_timing(self) -> bool:
        """Whether arrival times have been received."""

    def measure_speed(self, duration_s: float) -> Speed:
        """Return the speed over the last `duration_s` of signal, up to the newest block."""

    def select_live_clocks[T](self, by_clock: dict[str, T]) -> dict[str, T]:
        """Return the entries of `by_clock` whose clock still exists, to keep state bounded."""


@dataclass(frozen=True)
class AnalyzerContext:
    """What an analyzer is built from. Analyzers are built again whenever any of it changes."""

    settings: RigSettings
    artifacts: ModelArtifacts
    baseline: Baseline | None
    baseline_name: str
    learning: LearningRequest | None
    rig: RigView
    persistent_states: dict[str, Any]
    transient_states: dict[str, Any]

    def get_persistent_state[S: Struct](self, name: str, state_type: type[S]) -> S:
        """Return analyzer `name`'s state that belongs to the article, to be changed in place.

        It is committed with every result, so keep it small. It survives a changed config and a
        remount, and its keys are a stored format.
        """
        return _get_state(self.persistent_states, name, state_type)

    def get_transient_state[S: Struct](self, name: str, state_type: type[S]) -> S:
        """Return analyzer `name`'s buffers and running sums, to be changed in place.

        They are checkpointed, so they survive a restart with the same config.
        """
        return _get_state(self.transient_states, name, state_type)


def _get_state[S: Struct](states: dict[str, Any], name: str, state_type: type[S]) -> S:
    state = states[name] = convert_data(states.get(name, {}), state_type)
    return state


class Analyzer(Protocol):
    """One analysis of a rig. It performs no I/O and reads no clock."""

    name: ClassVar[str]
    """Its config section, if it has one, and the key of its stored state."""
    record_types: ClassVar[tuple[type[Record], ...]] = ()
    event_types: ClassVar[tuple[type, ...]] = (WindowEvent,)
    """The events that `process` receives."""
    survives_config_change: ClassVar[bool] = False
    """Whether its transient state stays valid for as long as windows are measured alike."""

    def __init__(self, context: AnalyzerContext) -> None: ...

    @classmethod
    def is_enabled(cls, context: AnalyzerContext) -> bool:
        return True

    def process(self, event: Event) -> Iterable[AnalyzerOutput]:
        """Return the records, alarm conditions and faults that follow from `event`."""

    def needs_next_block(self) -> bool:
        """Return whether the next block may decide a stop, so that a window should wait for it."""
        return False

    def get_job(self) -> Job | None:
        """Return the job to run next. It is returned until its `JobCompleted` arrives."""
        return None

    def complete_baseline(self, baseline: Baseline) -> Baseline:
        """Return a `baseline` that is about to be frozen, with what this analyzer has learned."""
        return baseline

    def update_status(self, draft: StatusDraft) -> None:
        """Add to `draft` what this analyzer contributes to the rig's status."""
        return
