"""One rig's pipeline. The daemon, the batch commands and the tests all run this one object."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.analyzers.protocol import (
    Analyzer,
    AnalyzerContext,
    AnalyzerOutput,
    Event,
    Job,
    SignalTick,
    WindowEvent,
)
from shm_daemon.analyzers.registry import get_analyzer_types
from shm_daemon.config.rig import RigSettings
from shm_daemon.monitor.articles import ArticleManager, BaselineArchive
from shm_daemon.monitor.state import MonitorState, TransientState
from shm_daemon.monitor.status import make_status
from shm_daemon.monitor.streams import InputEvent, RigStreams
from shm_daemon.records import inputs
from shm_daemon.records.alarms import AlarmCondition, AlarmEvent
from shm_daemon.records.faults import FaultCode, describe_faults
from shm_daemon.records.record import Record
from shm_daemon.records.results import BaselineInfo, LogEntry, Result, RigStatus
from shm_daemon.records.signals import Window
from shm_daemon.records.tip_timing import ArrivalBlock
from shm_daemon.windowing.alignment import ClockDomain
from shm_daemon.windowing.events import BlockEvent, StreamEvent

SENSORS_SOURCE, SERVICE_SOURCE = "sensors", "service"
"""The sources of the alarms that belong to no analyzer."""


class RigMonitor:
    """Takes one ordered stream of inputs, and returns results. It has no socket, file or clock."""

    def __init__(
        self,
        name: str,
        settings: RigSettings,
        artifacts: ModelArtifacts,
        state: MonitorState | None = None,
        baselines: BaselineArchive | None = None,
        analyzer_types: Sequence[type[Analyzer]] | None = None,
    ) -> None:
        """`baselines` holds those that `state` names. By default, all registered analyzers run."""
        self._settings, self._artifacts = settings, artifacts
        self._analyzer_types = analyzer_types or get_analyzer_types()
        self.state = state or MonitorState.create(name, settings.article)
        self._alarms = self.state.persistent.alarm_manager
        self.baselines = {} if baselines is None else baselines
        self._articles = ArticleManager(self.state, self.baselines, artifacts)
        self._build_pipeline()
        if self._articles.has_adopted_baseline:
            # Now, before another article can be mounted. The next window reviews the alarms.
            for analyzer in self._subscribers[inputs.ResetDamage]:
                list(analyzer.process(inputs.ResetDamage(time_s=0.0, by="")))

    @property
    def baseline(self) -> Baseline | None:
        """The one in use."""
        return self._articles.baseline

    @property
    def clocks(self) -> Sequence[ClockDomain]:
        return self._streams.clocks

    def get_status(self) -> RigStatus:
        return make_status(self.state, self._streams, self._analyzers)

    def list_baselines(self) -> list[BaselineInfo]:
        """Return the mounted article's baselines, oldest first."""
        return list(self._articles.article.baselines)

    def get_jobs(self) -> dict[str, Job]:
        """Return each analyzer's next job, by its name. Feed the outcome as a `JobCompleted`."""
        return {analyzer.name: job for analyzer in self._analyzers if (job := analyzer.get_job())}

    def feed(self, entry: inputs.Input) -> list[Result]:
        """Return all results of `process`."""
        return list(self.process(entry))

    def process(self, entry: inputs.Input) -> Iterator[Result]:
        """Yield each result as soon as it is known: a block's alarm before its window's analysis.

        Raises `InputError`, and changes nothing, if a block or a command must be rejected.
        """
        match entry:
            case inputs.Block():
                self._articles.record_period_start(entry.time_s)
                end_s = entry.time_s + (entry.samples.shape[-1] - 1) / (entry.sample_rate_hz or 1)
                yield from self._handle_events(self._streams.process_block(entry), end_s)
            case ArrivalBlock():
                self._articles.record_period_start(entry.time_s)
                conditions = self._streams.process_arrivals(entry)
                yield from self._dispatch(entry, entry.time_s)
                yield from self._review_sensors(conditions, entry.time_s)
            case inputs.SpeedReading():
                self._streams.report_speed(entry.rpm)
            case inputs.Tick():
                yield from self._end_bypasses(entry.time_s, entry.time_s, "its time is up")
                yield from self._dispatch(entry, entry.time_s)
                events = self._streams.process_tick(entry.time_s)
                yield from self._handle_events(events, entry.time_s)
            case inputs.EndOfRecording():
                yield from self._process_deferred_window()
                yield from self._dispatch(entry, entry.time_s)
                if not entry.is_last:
                    self._streams.reset()
            case inputs.EndOfTrainingData():
                yield from self._process_deferred_window()
                yield from self._dispatch(entry, entry.time_s)
            case inputs.JobCompleted():
                for analyzer in self._subscribers[inputs.JobCompleted]:
                    for output in (
                        analyzer.process(entry) if analyzer.name == entry.analyzer else ()
                    ):
                        yield from self._apply_output(analyzer.name, output, 0.0)
            case inputs.ServiceConditionChanged(time_s, condition, is_active=True):
                alarms = self._alarms.report_conditions(SERVICE_SOURCE, [condition], time_s)
                yield from self._wrap_records(alarms, time_s)
            case inputs.ServiceConditionChanged(time_s, condition):
                yield from self._wrap_records(
                    self._alarms.clear_condition(condition, time_s), time_s
                )
            case _:
                yield from self._execute_command(entry)

    def _build_pipeline(self) -> None:
        """Build the streams and analyzers around the present article, baseline and learning."""
        state, article, baseline = self.state, self._articles.article, self._articles.baseline
        self._streams = RigStreams(self._settings, self._artifacts, baseline, state)
        context = AnalyzerContext(
            self._settings,
            self._artifacts,
            baseline,
            article.baseline_name,
            article.learning,
            self._streams,
            article.analyzers,
            state.transient.analyzers,
        )
        self._analyzers = [
            kind(context) for kind in self._analyzer_types if kind.is_enabled(context)
        ]
        for name in state.transient.analyzers.keys() - {a.name for a in self._analyzers}:
            del state.transient.analyzers[name]
        self._subscribers: dict[type, list[Analyzer]] = defaultdict(list)
        for analyzer in self._analyzers:
            for event_type in analyzer.event_types:
                self._subscribers[event_type].append(analyzer)

    def _handle_events(self, events: Iterable[InputEvent], time_s: float) -> Iterator[Result]:
        """`time_s` dates the results of the events that have no time of their own.

        A window that ends at the onset of an overload is the slowest to analyse, since every
        channel looks faulty. So it waits while an analyzer needs the next block.
        """
        transient = self.state.transient
        for event in events:
            match event:
                case BlockEvent():
                    yield from self._dispatch(event, time_s)
                case Window():
                    yield from self._process_deferred_window()
                    transient.deferred_window = event
                    yield from self._process_window_unless_deferred()
                case StreamEvent():
                    yield from self._process_deferred_window()
                    yield from self._process_stream_event(event)
                case SignalTick():
                    yield from self._dispatch(event, time_s)
                    yield from self._review_orphaned_alarms(time_s)
        if transient.deferred_window:
            yield from self._process_window_unless_deferred()

    def _process_window_unless_deferred(self) -> Iterator[Result]:
        if not any(analyzer.needs_next_block() for analyzer in self._analyzers):
            yield from self._process_deferred_window()

    def _process_deferred_window(self) -> Iterator[Result]:
        transient = self.state.transient
        window, transient.deferred_window = transient.deferred_window, None
        if window:
            yield from self._process_window(window)

    def _process_window(self, window: Window) -> Iterator[Result]:
        time_s = window.time_s
        if self.state.persistent.baseline_change_pending:
            self.state.persistent.baseline_change_pending = False
            entry = LogEntry("baseline", "the config has a new baseline; the damage state is reset")
            yield from self._wrap_records([entry], time_s)
        event = self._streams.preprocessor.process_window(window)
        self._streams.update_run(event)
        if revolution_event := self._streams.preprocessor.track_revolutions(event):
            yield from self._dispatch(revolution_event, time_s)
        yield from self._dispatch(event, time_s)
        yield from self._review_sensors(self._streams.review_window(event), time_s)

    def _process_stream_event(self, event: StreamEvent) -> Iterator[Result]:
        code = event.fault.code
        if code in (
            FaultCode.GAP,
            FaultCode.PAUSE,
            FaultCode.RATE_CHANGED,
            FaultCode.CHANNELS_CHANGED,
        ):
            entry = LogEntry("gap", describe_faults(dict.fromkeys(event.channels, event.fault)))
            yield from self._wrap_records([entry], event.time_s)
        yield from self._dispatch(event, event.time_s)
        if code is not FaultCode.PAUSE:  # a source that paused may have lost nothing
            yield from self._review_sensors(self._streams.review_stream_event(event), event.time_s)

    def _review_sensors(self, conditions: list[AlarmCondition], time_s: float) -> list[Result]:
        alarms = self._alarms.review_conditions(SENSORS_SOURCE, "sensor", conditions, time_s)
        return self._wrap_records(alarms, time_s)

    def _review_orphaned_alarms(self, time_s: float) -> Iterator[Result]:
        """Treat the alarms of analyzers that no longer run as inactive, so that they can clear."""
        sources = {SENSORS_SOURCE, SERVICE_SOURCE, *(analyzer.name for analyzer in self._analyzers)}
        keys = dict.fromkeys((a.source, a.event.kind) for a in self._alarms.alarms.values())
        for source, kind in keys:
            if source not in sources:
                alarms = self._alarms.review_conditions(source, kind, [], time_s)
                yield from self._wrap_records(alarms, time_s)

    def _dispatch(self, event: Event, time_s: float) -> Iterator[Result]:
        """Pass `event` through the analyzers that take its type."""
        for analyzer in self._subscribers[type(event)]:
            for output in analyzer.process(event):
                if isinstance(event, WindowEvent):
                    event.records += output.records
                    event.faults |= output.faults
                yield from self._apply_output(analyzer.name, output, time_s)

    def _apply_output(self, source: str, output: AnalyzerOutput, time_s: float) -> Iterator[Result]:
        time_s = time_s if output.time_s is None else output.time_s
        yield from self._wrap_records(output.records, time_s)
        if output.baseline:
            yield from self._freeze_baseline(output.baseline, time_s)
        for kind, conditions in output.conditions.items():
            if output.is_interim:
                alarms = self._alarms.report_conditions(source, conditions, time_s)
            else:
                alarms = self._alarms.review_conditions(source, kind, conditions, time_s)
            yield from self._wrap_records(alarms, time_s)
        for event in output.events:
            yield from self._dispatch(event, time_s)

    def _freeze_baseline(self, baseline: Baseline, time_s: float) -> Iterator[Result]:
        learning = self._articles.article.learning
        for analyzer in self._analyzers if learning else ():  # else it only gains a 1X curve
            baseline = analyzer.complete_baseline(baseline)
        self._articles.add_baseline(baseline, time_s)
        self._build_pipeline()
        if learning and not learning.extend:
            yield from self._reset_damage(time_s)
        summary = "; ".join(f"{heading}: {text}" for heading, text in baseline.describe())
        entry = LogEntry("baseline", f"the baseline is frozen. {summary}")
        yield from self._wrap_records([entry], time_s)

    def _reset_damage(self, time_s: float) -> Iterator[Result]:
        return self._dispatch(inputs.ResetDamage(time_s=time_s, by=""), time_s)

    def _execute_command(self, command: inputs.AnyCommand) -> Iterator[Result]:
        """Yield the command's alarm events, and then its logbook entry."""
        alarms: list[AlarmEvent] = []
        time_s = command.time_s
        match command:
            case inputs.Acknowledge():
                alarms = self._alarms.acknowledge(command.alarm_id, command)
                action = f"acknowledged alarm {command.alarm_id}"
            case inputs.AcknowledgeAll():
                ids = [alarm.id for alarm in self._alarms.events if alarm.state == "raised"]
                alarms = [event for id_ in ids for event in self._alarms.acknowledge(id_, command)]
                action = f"acknowledged all alarms ({', '.join(ids) or 'there were none'})"
            case inputs.SendTestAlarm():
                message = f"a test alarm, sent by {command.by}"
                test = AlarmCondition("test", "hooks", "critical", message)
                alarms = self._alarms.report_conditions(SERVICE_SOURCE, [test], time_s)
                alarms += self._alarms.clear_condition(test, time_s)
                action = "sent a test alarm"
            case inputs.ResetDamage():
                yield from self._reset_damage(time_s)
                action = "reset the damage state"
            case inputs.Learn():
                self._articles.start_learning(command)
                self._restart_pipeline(reset_streams=not command.extend)
                if command.force and not self.baseline:
                    yield from self._reset_damage(time_s)
                action = "began to extend the baseline" if command.extend else "began to relearn"
                action = "began to add a healthy state" if command.accept else action
                action += ", by force" if command.force else ""
            case inputs.CancelLearning():
                self._articles.cancel_learning()
                self._restart_pipeline(reset_streams=True)
                action = "cancelled learning"
            case inputs.RestoreBaseline():
                self._articles.restore_baseline(command.name)
                self._restart_pipeline(reset_streams=True)
                action = f"restored the baseline {self._articles.article.baseline_name}"
            case inputs.ImportBaseline():
                self._articles.import_baseline(command)
                self._restart_pipeline(reset_streams=False)
                name = self._articles.article.baseline_name
                action = f"added recordings to {command.replaces} as healthy, which gave {name}"
            case inputs.BypassChannel():
                name = self._streams.bypass_channel(command)
                self._build_pipeline()
                action = f"bypassed {name} for {command.duration_s / 60:g} min"
            case inputs.CancelBypass():
                name = self.state.persistent.bypasses.cancel_bypass(command.channel)
                self._resume_channels([name])
                action = f"ended the bypass of {name}"
            case inputs.MountArticle():
                alarms = self._articles.mount_article(command)
                yield from self._end_bypasses(math.inf, time_s, "another article is mounted")
                self.state.transient = TransientState()
                self._build_pipeline()
                action = f"mounted {self._articles.article.name}"
                action += ", which resumes its baseline" if self.baseline else ""
        message = f"{action}: {command.comment}" if command.comment else action
        yield from self._wrap_records([*alarms, LogEntry("command", message, command.by)], time_s)

    def _end_bypasses(self, expiry_s: float, time_s: float, reason: str) -> list[Result]:
        """End the bypasses that expire up to `expiry_s`; return their logbook entries."""
        if names := self.state.persistent.bypasses.pop_expired_channels(expiry_s):
            self._resume_channels(names)
        entries = (LogEntry("bypass", f"the bypass of {n} has ended: {reason}") for n in names)
        return self._wrap_records(entries, time_s)

    def _resume_channels(self, names: list[str]) -> None:
        self.state.transient.ended_bypasses += names
        self._build_pipeline()

    def _restart_pipeline(self, *, reset_streams: bool) -> None:
        """Rebuild after a command. With another baseline, the streams' windows may differ too."""
        if reset_streams:
            self._streams.reset()
        self._build_pipeline()

    def _wrap_records(self, records: Iterable[Record], time_s: float) -> list[Result]:
        return [
            Result(record.article, record.time, record)
            if isinstance(record, AlarmEvent)
            else Result(self._alarms.article, time_s, record)
            for record in records
        ]
