"""Accumulates a blisk's sweeps into jobs, and follows each blade through their outcomes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from shm_daemon.analyzers.mistuning.amplitude_limit import check_amplitude_limit
from shm_daemon.analyzers.mistuning.gauge_layout import make_gauge_layout
from shm_daemon.analyzers.mistuning.identification import run_job
from shm_daemon.analyzers.mistuning.model import MistuningModel
from shm_daemon.analyzers.mistuning.order_tracking import OrderTracker, OrderTrackerState
from shm_daemon.analyzers.mistuning.settings import MistuningSettings
from shm_daemon.analyzers.mistuning.sweeps import CrossingQueue
from shm_daemon.analyzers.mistuning.trend import ArticleTrend, ArticleTrendState
from shm_daemon.analyzers.protocol import (
    Analyzer,
    AnalyzerContext,
    AnalyzerOutput,
    Event,
    Job,
    SignalTick,
    WindowEvent,
)
from shm_daemon.common.serialization import convert_data
from shm_daemon.errors import InputError
from shm_daemon.records.alarms import AlarmCondition
from shm_daemon.records.faults import FaultCode
from shm_daemon.records.inputs import EndOfRecording, JobCompleted
from shm_daemon.records.mistuning import (
    Mistuning,
    MistuningJob,
    MistuningOutcome,
    Rejection,
    RejectionCode,
)
from shm_daemon.records.results import LogEntry
from shm_daemon.windowing.events import StreamEvent

MAX_PENDING_JOBS = 64
"""If the worker falls further behind, the oldest are dropped: the newest sweeps matter most."""
CHANNEL_TIMEOUT_S = 60.0
"""Of signal. By then the tach's and the blades' streams have started."""


class JobBuffers(Struct):
    queue: CrossingQueue = field(default_factory=CrossingQueue)
    jobs: list[MistuningJob] = []


class JobScheduler:
    """Turns the queued sweeps of one kind of sensor into jobs, and their outcomes into results."""

    def __init__(
        self,
        model: MistuningModel,
        settings: MistuningSettings,
        buffers: JobBuffers,
        trend: ArticleTrend,
    ) -> None:
        self._buffers, self._trend, self._period_s = buffers, trend, settings.period_s
        self._run_job = partial(run_job, model, settings)

    def schedule_jobs(self, time_s: float | None) -> None:
        """Make the jobs that are due at `time_s`; for None, all of them."""
        queue = self._buffers.queue
        jobs = queue.pop_jobs() if time_s is None else queue.pop_jobs(time_s, self._period_s)
        self._buffers.jobs = [*self._buffers.jobs, *jobs][-MAX_PENDING_JOBS:]

    def get_job(self) -> Job | None:
        if not self._buffers.jobs:
            return None
        job = self._buffers.jobs[0]
        failure = MistuningOutcome(job.id, job.time_s, Rejection(RejectionCode.INTERNAL_ERROR))
        return Job(job.id, partial(self._run_job, job), failure)

    def complete_job(self, event: JobCompleted, unit: str) -> Iterator[AnalyzerOutput]:
        """Yield the job's result, unless it ran twice or for an article that has been removed."""
        outcome, jobs = convert_data(event.outcome, MistuningOutcome), self._buffers.jobs
        self._buffers.jobs = [job for job in jobs if job.id != outcome.job_id]
        for job in jobs:
            if job.id == outcome.job_id:
                yield self.apply_outcome(outcome, job.engine_order, job.resonance_hz, unit)

    def apply_outcome(
        self,
        outcome: MistuningOutcome,
        engine_order: int | None,
        resonance_hz: float | None,
        unit: str = "",
    ) -> AnalyzerOutput:
        """Update the trend of the crossing at `engine_order` and `resonance_hz`, where known."""
        result = self._trend.update(outcome, engine_order, resonance_hz)
        order = f" at engine order {engine_order}" if engine_order else ""
        entry = LogEntry("mistuning", f"not identified{order}: {result}")
        return AnalyzerOutput(
            [replace(result, unit=unit) if isinstance(result, Mistuning) else entry],
            {"mistuning": self._trend.get_alarm_conditions()},
            time_s=outcome.time_s,
        )


class GaugeBuffers(JobBuffers):
    tracker: OrderTrackerState = field(default_factory=OrderTrackerState)
    without_blades_s: float = 0.0
    """The duration of signal since a clock last had both a tach and blades."""
    layout_error: str | None = None
    """The message about the last window's channels, if they could not be assigned to blades."""


class MistuningAnalyzer(Analyzer):
    """Follows the blades through their gauges."""

    name = "mistuning"
    record_types = (Mistuning,)
    event_types = (WindowEvent, StreamEvent, SignalTick, EndOfRecording, JobCompleted)

    def __init__(self, context: AnalyzerContext) -> None:
        settings, model = context.settings.mistuning, context.artifacts.blisk_model
        assert settings
        assert model
        self._context, self._settings, self._model = context, settings, model
        self._buffers = buffers = context.get_transient_state(self.name, GaugeBuffers)
        self._tracker = OrderTracker(model, settings, buffers.queue, buffers.tracker)
        trend_state = context.get_persistent_state(self.name, ArticleTrendState)
        trend = ArticleTrend(settings, model.list_engine_orders(settings), trend_state)
        self._scheduler = JobScheduler(model, settings, buffers, trend)

    @classmethod
    def is_enabled(cls, context: AnalyzerContext) -> bool:
        return bool(context.settings.mistuning and context.artifacts.blisk_model)

    def process(self, event: Event) -> Iterator[AnalyzerOutput]:
        match event:
            case WindowEvent() if blades := self._get_blades(event.window.clock):
                yield from self._process_window(event, blades)
            case StreamEvent() if event.fault.code is FaultCode.TIMEOUT:
                if self._context.settings.find_tach(event.channels):
                    self._end_sweeps()
            case EndOfRecording():
                self._end_sweeps()
            case SignalTick():
                self._buffers.without_blades_s += event.elapsed_s
                yield AnalyzerOutput(conditions={"sensor": self._check_channels()})
            case JobCompleted():
                for output in self._scheduler.complete_job(event, self._unit):
                    conditions = [self._name_gauge(c) for c in output.conditions["mistuning"]]
                    yield replace(output, conditions={"mistuning": conditions})

    def get_job(self) -> Job | None:
        return self._scheduler.get_job()

    @property
    def _unit(self) -> str:
        """The engineering unit of the gauges, if they have one in common."""
        channels = self._buffers.tracker.layout.channels
        units = {self._context.settings.get_channel(name).unit for name in channels}
        return units.pop() if len(units) == 1 else ""

    def _name_gauge(self, condition: AlarmCondition) -> AlarmCondition:
        """Add to the details of `condition` the `channel` of its blade, if that has a gauge."""
        layout, blade = self._buffers.tracker.layout, condition.details.get("blade")
        if blade not in layout.blades:
            return condition
        channel = layout.channels[layout.blades.index(blade)]
        return replace(condition, details=condition.details | {"channel": channel})

    def _process_window(self, event: WindowEvent, blades: list[str]) -> Iterator[AnalyzerOutput]:
        rig, settings = self._context.settings, self._settings
        self._buffers.without_blades_s, self._buffers.layout_error = 0.0, None
        try:
            numbers = rig.get_blade_numbers(blades)
            layout = make_gauge_layout(blades, self._model, settings.blade_count, numbers)
        except InputError as error:
            self._buffers.layout_error = str(error)
            return
        amplitudes = self._tracker.add_window(event.window, layout, event.angle_rev, event.faults)
        self._scheduler.schedule_jobs(event.window.time_s)
        is_bypassed = [
            name in event.faults and event.faults[name].code is FaultCode.BYPASSED
            for name in self._buffers.tracker.layout.channels
        ]
        amplitudes = [a._replace(peaks=np.where(is_bypassed, np.nan, a.peaks)) for a in amplitudes]
        limits = check_amplitude_limit(amplitudes, settings, "blade amplitude", self._unit)
        yield AnalyzerOutput(conditions={"limit": limits})

    def _end_sweeps(self) -> None:
        self._tracker.end_sweeps()
        self._scheduler.schedule_jobs(None)

    def _get_blades(self, clock_name: str) -> list[str]:
        """Return the clock's blade channels if it has the tach: a phase holds on one clock only."""
        settings = self._context.settings
        for clock in self._context.rig.clocks:
            if clock.name == clock_name and settings.find_tach(clock.channels):
                return settings.select_blades(clock.channels)
        return []

    def _check_channels(self) -> list[AlarmCondition]:
        rig, cause = self._context.rig, self._buffers.layout_error
        if self._buffers.without_blades_s >= CHANNEL_TIMEOUT_S and not (
            rig.has_tip_timing or any(self._get_blades(clock.name) for clock in rig.clocks)
        ):
            cause = (
                "no sample clock has both a tach and blade channels; set their `role` under "
                "`channels`, and give their streams one `clock`"
            )
        if cause is None:
            return []
        message = f"mistuning is not being identified: {cause}"
        return [AlarmCondition("sensor", "mistuning", "warning", message)]
