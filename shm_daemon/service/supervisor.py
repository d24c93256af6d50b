"""One rig's service: its threads from start to stop, its commands, and its health."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from shm_daemon.common.rate_limited_log import escape_for_log
from shm_daemon.config.model import Config
from shm_daemon.errors import InputError
from shm_daemon.monitor.alarms import AlarmManager
from shm_daemon.records.alarms import AlarmCondition, AlarmKind
from shm_daemon.records.inputs import AnyCommand
from shm_daemon.records.results import BaselineInfo, Condition, RigStatus, ServiceMetrics
from shm_daemon.records.signals import Speed
from shm_daemon.service.concurrency import start_thread, wait_for_futures
from shm_daemon.service.dispatch.group import DispatcherGroup, select_hooks
from shm_daemon.service.faults import ServiceFault, ServiceFaultCode, describe_error
from shm_daemon.service.health import ConditionDebouncer, ErrorReporter, Subject
from shm_daemon.service.startup import open_rig_files
from shm_daemon.service.subscriber import Subscriber
from shm_daemon.service.timeouts import ServiceTimeouts
from shm_daemon.storage.disk import measure_free_bytes
from shm_daemon.storage.raw_history import CAPTURE_DIRECTORY_NAME
from shm_daemon.storage.retention import Retention
from shm_daemon.storage.store import CommitState, get_store_path, is_corruption

if TYPE_CHECKING:
    from shm_daemon.service.pipeline import Pipeline

logger = logging.getLogger(__name__)

NO_HOOK_NOTICE = (
    "no hook applies to this rig, so an alarm notifies nobody and requests no stop; add one "
    "under `hooks`"
)
_CONDITIONS: tuple[Condition, ...] = get_args(Condition)
_STARTING = ServiceFault(ServiceFaultCode.STARTING)


@cache
def _start_kernel_compilation() -> Future[None]:
    """Compile all kernels, once for all rigs. A pipeline itself compiles those it needs sooner."""
    from shm_daemon.monitor.warm_up import compile_kernels

    def compile_and_freeze() -> None:
        compile_kernels()
        gc.freeze()  # or a full collection traverses all the libraries, and delays an alarm 0.2 s

    return start_thread(compile_and_freeze, "compile kernels")


class RigSupervisor:
    """Runs one rig. Its public methods are for the event loop; `get_status` is thread-safe."""

    def __init__(
        self,
        name: str,
        config: Config,
        timeouts: ServiceTimeouts,
        *,
        is_store_damaged: bool = False,
    ) -> None:
        """Open the rig's files, in its locked directory. `is_store_damaged` forces a new store."""
        self.name = name
        self.directory = config.state_dir / name
        self._config, self._rig_config, self._timeouts = config, config.rigs[name], timeouts
        self._notices = () if select_hooks(config.hooks, name) else (NO_HOOK_NOTICE,)
        self._store_path = get_store_path(config.state_dir, name)
        self._log, self._session, self._state_rows = open_rig_files(
            config, name, is_store_damaged=is_store_damaged
        )
        self._subscriber = Subscriber(name, config.mqtt, self._session, self._log)
        self._next_repair_s = time.monotonic() + timeouts.store_repair_s * is_store_damaged
        sink_names = [sink.name for sink in config.sinks]
        self._retention = Retention(self._store_path, config.storage, sink_names)
        self._errors = ErrorReporter(name)
        self._debouncer = ConditionDebouncer(timeouts)
        self._pipeline: Pipeline | None = None
        self._dispatchers: DispatcherGroup | None = None
        self._compilation: Future[None] | None = None

    @property
    def fault(self) -> ServiceFault | None:
        """Why the rig is not being monitored, if it is not."""
        if self._pipeline is None:
            return _STARTING
        return self._detect_stall(self._pipeline) or self._subscriber.fault

    @property
    def problem(self) -> str:
        """The text of `fault`, for `/healthz` and the HTTP API; empty if there is none."""
        return str(self.fault or "")

    @property
    def last_rejection(self) -> str:
        """The error of the last message that was skipped, escaped for display."""
        return escape_for_log(self._pipeline.last_rejection) if self._pipeline else ""

    @property
    def artifact_digests(self) -> Mapping[str, str]:
        """Of the baseline, library and model files in use; none while the rig is starting."""
        return self._pipeline.artifact_digests if self._pipeline else {}

    def get_status(self) -> RigStatus:
        """Return the monitor's status, but never healthy or learning while that is out of date."""
        if (pipeline := self._pipeline) is None:
            return self._make_initial_status()
        status = pipeline.standby.add_alarms(pipeline.status)
        fault = self.fault or self._detect_lag() or (None if pipeline.is_recovered else _STARTING)
        fault = fault or pipeline.baseline_fault
        if fault and status.condition != "alarmed":
            return replace(status, condition="unknown", reason=str(fault))
        if status.data_time_s is None and self.last_rejection:
            return replace(status, reason=f"{status.reason}; {self.last_rejection}")
        return status

    def list_baselines(self) -> list[BaselineInfo]:
        """Return the mounted article's baselines, oldest first; none while the rig is starting."""
        return list(self._pipeline.baselines) if self._pipeline else []

    def is_capture_pending(self, alarm_id: str) -> bool:
        """Return whether the capture of `alarm_id` is still being recorded or saved."""
        return self._pipeline is not None and self._pipeline.is_capture_pending(alarm_id)

    def get_hook_states(self) -> dict[str, dict[str, int | str]]:
        """Return each hook's count of `waiting` events, and the `problem` with its last one."""
        return self._dispatchers.get_hook_states() if self._dispatchers else {}

    def collect_metrics(self) -> dict[str, float]:
        """Return the service's counters and gauges, by their names in docs/operating.md."""
        status, subscriber, log = self.get_status(), self._subscriber, self._log
        commit_state = self._pipeline.commit_state if self._pipeline else CommitState()
        values = {
            "condition": _CONDITIONS.index(status.condition),
            "connected": subscriber.fault is None,
            "disk_full": bool(self._pipeline and self._pipeline.disk_error),
            "lag_s": self._lag_s,
            "backlog_bytes": log.end_offset - log.consumed_offset,
            "messages": commit_state.message_count + subscriber.rejected_count,
            "rejected": commit_state.rejected_count + subscriber.rejected_count,
            "repeats": status.repeats + subscriber.redelivered_count,
            "gaps": status.gaps,
            "raw_log_bytes": log.used_bytes
            + (self._pipeline.excerpt_bytes if self._pipeline else 0),
            "store_bytes": self._retention.store_bytes,
            "captures_bytes": self._retention.captures_bytes,
            "disk_free_bytes": measure_free_bytes(self.directory),
            "pruned_results": self._retention.pruned_count,
            **self._errors.counts,
            **(self._dispatchers.collect_metrics() if self._dispatchers else {}),
        }
        for kind in get_args(AlarmKind):
            values[f"alarms_{kind}"] = sum(alarm.kind == kind for alarm in status.alarms)
        return {name: float(value) for name, value in values.items()}

    async def execute_command(self, command: AnyCommand) -> None:
        """Return once `command` is executed and on disk. Raises `InputError` if it is rejected."""
        if (pipeline := self._pipeline) is None:
            raise InputError(f"{self.name} is still starting; try again in a moment")
        execution = await asyncio.to_thread(pipeline.submit_command, command)
        try:
            await asyncio.wait_for(asyncio.wrap_future(execution), self._timeouts.command_s)
        except TimeoutError:
            raise InputError(
                f"{self.name} is behind with its data: the command is logged, and will be "
                "executed after the data that came before it"
            ) from None

    async def run(self, stop: asyncio.Event) -> None:
        """Run until `stop` is set. If a thread fails, shut down cleanly and raise its error.

        The same holds for an error that shows the store to be damaged.
        """
        for notice in self._notices:
            logger.warning("%s: %s", self.name, notice)
        with closing(self._log), closing(self._retention), closing(self._subscriber):
            # Subscribe first: the log accepts messages while the libraries are imported.
            syncing = self._start_thread(self._subscriber.run_sync_loop)
            receiving = self._start_thread(self._subscriber.run_receive_loop)
            pipeline, dispatchers = await asyncio.to_thread(self._load_pipeline)
            self._pipeline, self._dispatchers = pipeline, dispatchers
            async with dispatchers:
                analysis = self._start_thread(pipeline.run)
                self._compilation = _start_kernel_compilation()
                self._compilation.add_done_callback(self._report_compilation)
                start_thread(partial(self._run_standby_protection, pipeline), "standby protection")
                try:
                    await self._supervise(stop, pipeline, dispatchers, syncing, receiving, analysis)
                finally:
                    pipeline.standby.close()
                    self._subscriber.close()
                    await wait_for_futures(receiving, timeout_s=self._timeouts.disconnect_s)
                    await self._stop_pipeline(pipeline, analysis)
                    await dispatchers.drain(self._timeouts.delivery_drain_s)

    def _start_thread(self, function: Callable[[], None]) -> Future[None]:
        return start_thread(function, f"{self.name}: {function.__name__}")

    def _load_pipeline(self) -> tuple[Pipeline, DispatcherGroup]:
        """Import the analyzers, and load the rig's artifacts and state. It takes seconds."""
        from shm_daemon.service.captures import CaptureRecorder
        from shm_daemon.service.pipeline import Pipeline

        config, rig, log, errors = self._config, self._rig_config, self._log, self._errors
        dispatchers = DispatcherGroup(
            self.name, self._store_path, config.sinks, config.hooks, self.get_status, self._timeouts
        )
        captures = CaptureRecorder(
            self.directory / CAPTURE_DIRECTORY_NAME, rig, config.storage, log, errors
        )
        pipeline = Pipeline(
            self.name,
            rig,
            self._store_path,
            log,
            captures,
            dispatchers,
            errors,
            self._notices,
            self._state_rows,
        )
        return pipeline, dispatchers

    def _run_standby_protection(self, pipeline: Pipeline) -> None:
        try:
            pipeline.standby.run(
                lambda: self._are_kernels_compiled and pipeline.is_recovered,
                lambda: pipeline.status,
            )
        except Exception as error:
            self._errors.report_exception("protecting the rig while it starts", error)

    def _report_compilation(self, compilation: Future[None]) -> None:
        if isinstance(error := compilation.exception(), Exception):
            self._errors.report_exception("compiling the kernels", error)

    async def _supervise(
        self,
        stop: asyncio.Event,
        pipeline: Pipeline,
        dispatchers: DispatcherGroup,
        *threads: Future[None],
    ) -> None:
        """Run the periodic tasks until `stop` is set, or one of them or of `threads` fails."""

        async def join_thread(thread: Future[None]) -> None:
            await asyncio.wrap_future(thread)

        async with asyncio.TaskGroup() as group:
            tasks = [
                *(group.create_task(join_thread(thread)) for thread in threads),
                group.create_task(self._run_health_checks(pipeline, dispatchers)),
                group.create_task(self._run_maintenance(pipeline)),
            ]
            await stop.wait()
            for task in tasks:
                task.cancel()

    async def _stop_pipeline(self, pipeline: Pipeline, analysis: Future[None]) -> None:
        """Wait for the pipeline's last checkpoint, unless it is still replaying or has stalled."""
        pipeline.stop(self._timeouts.pipeline_drain_s)
        while pipeline.is_recovered and not analysis.done() and not self._detect_stall(pipeline):
            await wait_for_futures(analysis, timeout_s=self._timeouts.health_check_period_s)

    async def _run_maintenance(self, pipeline: Pipeline) -> None:
        """Periodically enforce the disk budgets and store the metrics."""
        await asyncio.sleep(self._timeouts.health_check_period_s)
        # On cancellation, leaving the executor waits for a deletion that is under way.
        with ThreadPoolExecutor(1, "retention") as executor:
            while True:
                await asyncio.wrap_future(executor.submit(self._enforce_retention))
                if not self._detect_stall(pipeline):  # or the queue would grow without bound
                    pipeline.submit_metrics(ServiceMetrics(self.collect_metrics()))
                await asyncio.sleep(self._timeouts.maintenance_period_s)

    def _enforce_retention(self) -> None:
        self._session.save_if_needed()
        losses = self._retention.enforce_budgets()
        for measurement, count in losses.result_counts.items():
            fault = ServiceFault(ServiceFaultCode.RESULTS_PRUNED, {"measurement": measurement})
            self._errors.report_loss(Subject.LOST_RESULTS, count, fault)
        for alarm_id in losses.capture_alarm_ids:
            fault = ServiceFault(ServiceFaultCode.CAPTURE_PRUNED, {"alarm_id": alarm_id})
            self._errors.report_loss(Subject.LOST_CAPTURES, 1, fault)

    async def _run_health_checks(self, pipeline: Pipeline, dispatchers: DispatcherGroup) -> None:
        """Periodically log the conditions that begin or end. The monitor makes alarms of them."""
        has_adopted_alarms = False
        while True:
            await asyncio.sleep(self._timeouts.health_check_period_s)
            if not has_adopted_alarms and (has_adopted_alarms := pipeline.has_caught_up):
                self._debouncer.adopt_alarms(pipeline.status.alarms)
            self._raise_store_corruption(pipeline, dispatchers)
            self._debouncer.hold_latched_alarms(pipeline.status.alarms)
            conditions = [
                *self._detect_critical_conditions(pipeline),
                *self._errors.get_conditions(),
                *dispatchers.get_conditions(),
            ]
            if not (changes := self._debouncer.update(conditions)):
                continue
            await asyncio.to_thread(self._log.append, changes)
            if any(c.subject in (Subject.LAG, Subject.PIPELINE) for c in conditions):
                # The monitor will make the same events, but the hooks cannot wait for that.
                alarms = AlarmManager(self.name, pipeline.status.article)
                for change in (change for change in changes if change.is_active):
                    (event,) = alarms.report_conditions("", [change.condition], change.time_s)
                    dispatchers.send_unstored(event)

    def _raise_store_corruption(self, pipeline: Pipeline, dispatchers: DispatcherGroup) -> None:
        """Raise any error that shows the store to be damaged, unless it has just been replaced."""
        errors = (
            pipeline.commit_error,
            dispatchers.corruption_error,
            self._retention.corruption_error,
        )
        for error in errors:
            if error and is_corruption(error) and time.monotonic() >= self._next_repair_s:
                raise error

    def _detect_critical_conditions(self, pipeline: Pipeline) -> list[AlarmCondition]:
        """Return the conditions of the faults that endanger the monitoring itself."""
        messages = {}
        lag = self._detect_lag() if self._are_kernels_compiled else None
        for subject, fault in (Subject.BROKER, self._subscriber.fault), (Subject.LAG, lag):
            if self._debouncer.has_outlasted_grace_period(subject, is_present=fault is not None):
                messages[subject] = f"the rig is not being monitored: {fault}"
        if stall := self._detect_stall(pipeline):
            messages[Subject.PIPELINE] = str(stall)
        if pipeline.model_fault:
            messages[Subject.MODEL_FILES] = str(pipeline.model_fault)
        if (fault := pipeline.baseline_fault) and fault != pipeline.model_fault:
            messages[Subject.BASELINE] = str(fault)
        if error := pipeline.disk_error:
            parameters = {"directory": self.directory, "error": describe_error(error)}
            messages[Subject.DISK] = str(ServiceFault(ServiceFaultCode.DISK_ERROR, parameters))
        return [
            AlarmCondition("daemon", subject.value, "critical", message)
            for subject, message in messages.items()
        ]

    @property
    def _are_kernels_compiled(self) -> bool:
        return self._compilation is not None and self._compilation.done()

    @property
    def _lag_s(self) -> float:
        """How long the oldest unprocessed message has waited, at the broker and in the log."""
        written_s = self._pipeline.frame_written_s if self._pipeline else None
        return self._subscriber.lag_s + (max(time.time() - written_s, 0) if written_s else 0)

    def _detect_lag(self) -> ServiceFault | None:
        if (lag_s := self._lag_s) > self._timeouts.max_lag_s:
            return ServiceFault(ServiceFaultCode.LAG, {"lag_s": lag_s})
        return None

    def _detect_stall(self, pipeline: Pipeline) -> ServiceFault | None:
        timeouts = self._timeouts
        timeout_s = timeouts.stall_s if self._are_kernels_compiled else timeouts.compiling_stall_s
        if (stalled_s := time.monotonic() - pipeline.last_progress_s) > timeout_s:
            return ServiceFault(ServiceFaultCode.PIPELINE_STALLED, {"stalled_s": stalled_s})
        return None

    def _make_initial_status(self) -> RigStatus:
        return RigStatus(
            rig=self.name,
            article=self._rig_config.article,
            condition="unknown",
            reason=str(_STARTING),
            speed=Speed("unmeasured"),
            data_time_s=None,
            heard_s=None,
            evidence=None,
            learned_fraction=None,
            channels={},
            units={},
            alarms=(),
            damage=None,
            gaps=0,
            repeats=0,
            notices=self._notices,
        )
