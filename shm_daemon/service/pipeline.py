"""A rig's analysis thread: from the write-ahead log, through the monitor, to the store."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import replace

from shm_daemon.common.rate_limited_log import RateLimitedLogger, escape_for_log
from shm_daemon.config.model import RigConfig
from shm_daemon.errors import DamagedFileError, InputError
from shm_daemon.monitor.state import MonitorState, TransientState
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import AnyCommand, Command, Message
from shm_daemon.records.results import LogEntry, Result, ServiceMetrics
from shm_daemon.service import models
from shm_daemon.service.captures import CaptureRecorder, CaptureState
from shm_daemon.service.dispatch.group import DispatcherGroup
from shm_daemon.service.faults import ServiceFault, ServiceFaultCode, describe_error
from shm_daemon.service.frames import AnalysisSetup, FrameProcessor, InputFailure
from shm_daemon.service.health import ErrorReporter, Subject, quarantine_and_report
from shm_daemon.service.history_writer import HistoryWriter
from shm_daemon.service.jobs import JobRunner
from shm_daemon.service.recovery import (
    Checkpoint,
    ConfigFingerprint,
    RecoveryOutcome,
    recover_transient_state,
)
from shm_daemon.service.standby_protection import StandbyProtection
from shm_daemon.storage.checkpoint import Checkpointer
from shm_daemon.storage.commits import Committer
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal import WriteAheadLog
from shm_daemon.storage.wal_segments import Frame

logger = logging.getLogger(__name__)

# All are empirical.
_CHECKPOINT_INTERVAL_CPU_S = 3.0
"""About the longest replay after a crash, unless checkpoints are so large that they cost more."""
_MAX_CHECKPOINT_CPU_FRACTION = 0.02
_MAX_CHECKPOINT_LOG_FRACTION = 0.2
"""Of the log's budget: the most data between checkpoints, since it cannot be trimmed."""
_CHECKPOINT_RETRY_S = 2.0
_STATUS_PERIOD_S = 0.25


class Pipeline:
    """`run` is its thread. Other threads may use whatever else is public."""

    def __init__(
        self,
        rig: str,
        config: RigConfig,
        store_path: Path,
        log: WriteAheadLog,
        captures: CaptureRecorder,
        dispatchers: DispatcherGroup,
        errors: ErrorReporter,
        notices: Sequence[str] = (),
        state_rows: dict[str, bytes] | None = None,
    ) -> None:
        """Load the artifacts and the last commit. `notices` are added to every status.

        `state_rows` are those of the last commit, for a store that cannot be opened yet.
        """
        self._rig, self._log, self._captures = rig, log, captures
        self._dispatchers, self._errors, self._notices = dispatchers, errors, notices
        self._committer = Committer(store_path, initial_rows=state_rows)
        self._checkpointer = Checkpointer(store_path)
        self._history = HistoryWriter(store_path.parent, config, log, errors)
        self._usable = models.load_usable_artifacts(config, self._committer.load_last_commit()[1])
        config, artifacts, _ = self._usable
        self.artifact_digests = artifacts.digests
        self._setup = AnalysisSetup(
            rig, config, config.streams, artifacts, self._committer.baselines
        )
        self.baseline_fault: ServiceFault | None = None
        """Why the mounted article has neither its baseline nor a learning period."""
        self._checkpoint_baseline_key = ("", "")
        self._fingerprint = ConfigFingerprint.from_setup(self._setup)
        self._jobs = JobRunner(log, errors)
        self._rejection_loggers: dict[str, RateLimitedLogger] = defaultdict(
            lambda: RateLimitedLogger(logger)
        )
        self._gap_logger = RateLimitedLogger(logger)
        self._command_logger = RateLimitedLogger(logger)
        self._command_futures: dict[int, Future[None]] = {}
        """By the end offset of each command's frame."""
        self._command_lock = threading.Lock()
        self._metrics_queue: SimpleQueue[ServiceMetrics] = SimpleQueue()
        self._initial_end_offset = log.end_offset
        self._stop_deadline_s = math.inf
        self._checkpoint_offset, self._checkpoint_due_cpu_s = 0, 0.0
        self._checkpoint_retry_s = math.inf
        self.last_rejection = ""
        self.is_recovered = False
        self.last_progress_s = time.monotonic()
        self.frame_written_s: float | None = None
        """When the frame that is being processed was logged, in epoch seconds."""
        self._load_last_commit(TransientState())
        self.standby = StandbyProtection(self._processor, log, dispatchers.send_unstored)

    @property
    def commit_state(self) -> CommitState:
        return self._processor.commit_state

    @property
    def has_caught_up(self) -> bool:
        """Whether all that was in the log at the start has been processed."""
        return self.is_recovered and self._log.consumed_offset >= self._initial_end_offset

    @property
    def disk_error(self) -> Exception | None:
        return self._log.error or self._committer.error or self._checkpointer.error

    @property
    def excerpt_bytes(self) -> int:
        return self._history.excerpt_bytes

    @property
    def commit_error(self) -> Exception | None:
        return self._committer.error

    @property
    def model_fault(self) -> ServiceFault | None:
        """Why a file that the config names is not in use."""
        return self._usable.fault

    def is_capture_pending(self, alarm_id: str) -> bool:
        """Return whether a capture that is not yet saved includes `alarm_id`. Thread-safe."""
        return any(alarm_id in capture.alarms for capture in list(self._captures.state.captures))

    def submit_command(self, command: AnyCommand) -> Future[None]:
        """Append `command` to the log, and fsync it.

        The future is done once the command is committed, or has the error that rejected it.
        """
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # a logged command cannot be withdrawn
        with self._command_lock:
            self._command_futures[self._log.append([command])] = future
        self._log.sync()
        return future

    def submit_metrics(self, metrics: ServiceMetrics) -> None:
        """Queue `metrics` for the next commit, which then stores the status too."""
        self._metrics_queue.put(metrics)

    def stop(self, drain_timeout_s: float) -> None:
        """Make `run` return, after it has worked on any backlog for up to `drain_timeout_s`."""
        self._stop_deadline_s = time.monotonic() + drain_timeout_s
        self._log.appended.set()

    def run(self) -> None:
        """Recover the state, process frames until `stop`, and write a last checkpoint."""
        self._recover()
        self.is_recovered = True
        self._history.write_due_files(self.commit_state, self._captures.state.excerpts)
        while True:
            self._log.appended.clear()
            is_stopping = self._stop_deadline_s < math.inf
            for frame in self._log.read_frames(self.commit_state.offset):
                self.frame_written_s = frame.batch.written_s if frame.batch else None
                self._run_step(frame)
                if time.monotonic() > self._stop_deadline_s:
                    break
            self.frame_written_s = None
            if is_stopping:
                break
            if not self._log.appended.wait(_STATUS_PERIOD_S):
                self._run_step(None)
        self._captures.close(self.commit_state.offset)
        self._history.close()
        self._checkpointer.wait_for_write()
        self._start_checkpoint()
        self._checkpointer.close()
        self._committer.close()

    def _load_last_commit(self, transient: TransientState) -> None:
        """Build the monitor from the committed persistent state and `transient`."""
        commit_state, state = self._committer.load_last_commit()
        state = state or MonitorState.create(self._rig, self._setup.settings.article)
        state.transient = transient
        models.adapt_state(state, self._usable)
        self._processor = FrameProcessor(self._setup, state, commit_state, self._captures)
        name, original = state.persistent.article.baseline_name, self._setup.artifacts.baseline
        if (
            original
            and not self._processor.monitor.baseline
            and models.is_config_baseline(state, name)
        ):
            baselines, effect = self._committer.baselines, "it is copied from the config's again"
            quarantine_and_report(
                self._log, Subject.BASELINE_COPY, baselines.directory / name, effect
            )
            baselines[name] = original
            self._processor = FrameProcessor(self._setup, state, commit_state, self._captures)
        self._update_status()

    def _load_checkpoint(self) -> Checkpoint | None:
        try:
            return self._checkpointer.load(Checkpoint)
        except DamagedFileError:
            effect = "windows and any unfinished learning restart"
            quarantine_and_report(self._log, Subject.CHECKPOINT, self._checkpointer.path, effect)
            return None

    def _recover(self) -> None:
        """Add to the last commit as much transient state as the checkpoint can give."""
        if checkpoint := self._load_checkpoint():
            checkpoint_offset = checkpoint.commit_state.offset
            try:
                outcome, transient = recover_transient_state(
                    checkpoint, self._setup, self._log, self.commit_state.offset, self._captures
                )
                self._load_last_commit(transient)
            except Exception as error:
                self._errors.report_exception("replaying the write-ahead log", error)
                outcome = RecoveryOutcome.REPLAY_FAILED
            logger.info("%s: %s", self._rig, outcome.template)
            if outcome is RecoveryOutcome.COMPLETE:
                self._checkpointer.synced_offset = self._checkpoint_offset = checkpoint_offset
                self._checkpoint_baseline_key = self.status.article, self.status.baseline
                self._checkpoint_due_cpu_s = time.thread_time() + _CHECKPOINT_INTERVAL_CPU_S
                return
            if outcome is RecoveryOutcome.REPLAY_FAILED:
                self._captures.state = CaptureState()
        self._write_initial_checkpoint()

    def _write_initial_checkpoint(self) -> None:
        """Checkpoint a state that no replay could reach, before any frame is processed from it."""
        self._captures.reset_seek_points(self.commit_state)
        self._start_checkpoint()
        self._checkpointer.wait_for_write()

    def _run_step(self, frame: Frame | None) -> None:
        """Process `frame`, if any, commit its results, and then do the less urgent work."""
        end_offset = frame.stop if frame else self.commit_state.offset
        command_error: Exception | None = None
        try:
            results, command_error = self._process_frame(frame) if frame else ([], None)
            self._commit_results(results)
            self._log.consumed_offset = end_offset
            self._run_maintenance()
        except Exception as error:  # such as a state that cannot be stored: return to one that was
            self._errors.report_exception("storing results", error)
            command_error = error
            self._checkpointer.wait_for_write()
            self._load_last_commit(TransientState())
            self.commit_state.offset = self._log.consumed_offset = end_offset
            self._write_initial_checkpoint()
        if frame and frame.batch and isinstance(frame.batch.inputs[0], Command):
            self._resolve_command(end_offset, command_error)

    def _process_frame(self, frame: Frame) -> tuple[list[Result], Exception | None]:
        """Return the results of `frame`, and the error of its command if that failed."""
        if frame.batch is None:
            fault = ServiceFault(ServiceFaultCode.LOG_DAMAGED)
            self._errors.report_loss(Subject.LOST_RAW_BYTES, frame.stop - frame.start, fault)
        results, command_error = [], None
        for outcome in self._processor.process_frame(frame):
            if isinstance(outcome, InputFailure):
                self._report_failure(outcome)
                command_error = outcome.error if isinstance(outcome.entry, Command) else None
                continue
            results.append(outcome)
            if isinstance(outcome.record, AlarmEvent):
                self._publish_critical_alarm(outcome.record)
        return results, command_error

    def _publish_critical_alarm(self, event: AlarmEvent) -> None:
        """Send the status hooks a new critical alarm now: a stop request cannot wait for a window.

        The event itself is sent only after its commit.
        """
        if event.is_unacknowledged_critical and all(a.id != event.id for a in self.status.alarms):
            self._update_status()
            self._dispatchers.request_status_report()

    def _report_failure(self, failure: InputFailure) -> None:
        entry, error, stream_name = failure
        name = f"message on {entry.topic}" if isinstance(entry, Message) else type(entry).__name__
        if not isinstance(error, InputError):
            self._errors.report_exception(f"processing a {name}", error)
        elif isinstance(entry, Message):
            self.last_rejection = f"skipped a {name}: {error}"
            self._rejection_loggers[stream_name].warn(f"{self._rig}: {self.last_rejection}")
        else:  # its client may have timed out, or have sent it before a restart
            self._command_logger.warn(f"{self._rig}: rejected a {name} command: {error}")

    def _resolve_command(self, end_offset: int, error: Exception | None) -> None:
        with self._command_lock:
            future = self._command_futures.pop(end_offset, None)
        if future and error:
            future.set_exception(error)
        elif future:
            future.set_result(None)

    def _update_status(self) -> None:
        """Replace the snapshots that other threads read."""
        monitor = self._processor.monitor
        status = monitor.get_status()
        self.baselines = monitor.list_baselines()
        if monitor.baseline or monitor.state.persistent.article.learning:
            self.baseline_fault = None
        elif not status.baseline:
            self.baseline_fault = self.model_fault
        elif (
            not self.baseline_fault or self.baseline_fault.parameters.get("name") != status.baseline
        ):
            baselines = self._committer.baselines
            self.baseline_fault = models.quarantine_baseline(baselines, status.baseline)
        self.status = replace(status, notices=(*status.notices, *self._notices))
        self._status_updated_s = time.monotonic()

    def _commit_results(self, results: list[Result]) -> None:
        """Update the status, and commit and log `results` with any queued metrics."""
        self.last_progress_s = time.monotonic()
        if results or self.last_progress_s > self._status_updated_s + _STATUS_PERIOD_S:
            self._update_status()
        if has_metrics := not self._metrics_queue.empty():
            results.append(Result(self.status.article, time.time(), self._metrics_queue.get()))
        if results:
            self._commit(results, with_status=has_metrics)
            self._log_results(results)

    def _commit(self, results: list[Result], *, with_status: bool) -> None:
        """Commit `results` and wake the dispatchers; on a disk error, send alarms from memory."""
        committer, status = self._committer, self.status if with_status else None
        if committer.commit(results, self._processor.monitor.state, self.commit_state, status):
            self._dispatchers.notify_commit()
            return
        for result in results:
            if isinstance(result.record, AlarmEvent):
                self._dispatchers.send_unstored(result.record)
        if dropped_count := committer.trim_buffer():
            error = describe_error(committer.error)
            fault = ServiceFault(ServiceFaultCode.RESULTS_DROPPED, {"error": error})
            self._errors.report_loss(Subject.LOST_RESULTS, dropped_count, fault)

    def _log_results(self, results: list[Result]) -> None:
        """Write a line to the daemon's log for each alarm event and logbook entry."""
        for record in (result.record for result in results):
            if isinstance(record, AlarmEvent):
                title = f"{record.level} {record.kind} alarm {record.id} {record.state}"
                logger.warning("%s: %s: %s", self._rig, title, escape_for_log(record.message))
            elif isinstance(record, LogEntry) and record.subject == "gap":
                self._gap_logger.warn(f"{self._rig}: {record.message}")
            elif isinstance(record, LogEntry):
                text = f"{record.by} {record.message}".strip()
                logger.info("%s: %s", self._rig, escape_for_log(text))

    def _run_maintenance(self) -> None:
        """Start the captures, excerpts, jobs and checkpoint that are due, and trim the log."""
        log, offset, now_s = self._log, self.commit_state.offset, self.last_progress_s
        if self.disk_error:  # the log may lose frames, and captures can wait for space
            self._checkpoint_retry_s = min(self._checkpoint_retry_s, now_s + _CHECKPOINT_RETRY_S)
        else:
            self._captures.save_due_captures(offset, is_idle=offset == log.end_offset)
            self._history.write_due_files(self.commit_state, self._captures.state.excerpts)
        if self.has_caught_up:  # until then, the log may hold a job's outcome
            self._jobs.start_next_job(self._processor.monitor.get_jobs())
        if not self._checkpointer.is_writing and (
            offset - self._checkpoint_offset > log.budget_bytes * _MAX_CHECKPOINT_LOG_FRACTION
            or time.thread_time() > self._checkpoint_due_cpu_s
            or now_s > self._checkpoint_retry_s
            # The checkpoint replaces a lost store, so it must name the baseline in use.
            or self._checkpoint_baseline_key != (self.status.article, self.status.baseline)
        ):
            self._start_checkpoint()
        synced_offset = self._checkpointer.synced_offset
        history_offset = offset if self.disk_error else self._history.get_oldest_offset()
        log.trim(
            required_offset=offset if self.disk_error else synced_offset,
            preferred_offset=min(synced_offset, self._captures.oldest_offset, history_offset),
        )

    def _start_checkpoint(self) -> None:
        """Commit, start to write a checkpoint at the same offset, and schedule the next."""
        start_cpu_s, commit_state = time.thread_time(), self.commit_state
        self._update_status()
        self._checkpoint_baseline_key = self.status.article, self.status.baseline
        self._commit([], with_status=True)
        if not self._committer.error:
            state = self._processor.monitor.state
            checkpoint = Checkpoint(self._fingerprint, commit_state, self._captures.state, state)
            self._checkpointer.start_write(checkpoint, commit_state.offset)
        min_interval_cpu_s = (time.thread_time() - start_cpu_s) / _MAX_CHECKPOINT_CPU_FRACTION
        interval_cpu_s = max(_CHECKPOINT_INTERVAL_CPU_S, min_interval_cpu_s)
        self._checkpoint_due_cpu_s = start_cpu_s + interval_cpu_s
        self._checkpoint_offset, self._checkpoint_retry_s = commit_state.offset, math.inf
