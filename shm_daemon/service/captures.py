"""The raw signal around each alarm, read back from the write-ahead log and saved as recordings."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct, field

from shm_daemon.common.serialization import pack
from shm_daemon.config.model import RigConfig
from shm_daemon.config.service import StorageSettings
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import Block
from shm_daemon.records.results import Result
from shm_daemon.records.tip_timing import ARRIVAL_CHANNEL, ArrivalBlock
from shm_daemon.service.capture_writer import AlarmLocation, save_capture
from shm_daemon.service.excerpts import ExcerptSchedule
from shm_daemon.service.faults import ServiceFault, ServiceFaultCode, describe_error
from shm_daemon.service.health import ErrorReporter, Subject
from shm_daemon.service.raw_signal import open_signal_decoder
from shm_daemon.storage.disk import PRIVATE_DIRECTORY_MODE
from shm_daemon.storage.raw_history import EXCERPT_BUDGET_FRACTION
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal import WriteAheadLog
from shm_daemon.windowing.alignment import ClockDomain

# All are empirical.
_SEEK_POINT_COUNT = 10
"""Within `capture_before_s`."""
_MIN_SEEK_POINT_INTERVAL_S = 0.1
_MAX_SAVE_ATTEMPTS = 3
_MERGE_PERIOD_S = 20.0
"""For so long, further alarms extend an open capture, so that many do not fill the disk."""
_GRACE_PERIOD_S = 3.0
"""Beyond `capture_after_s`, by the daemon's clock: the timeout for a stream that has stopped."""


class SeekPoint(Struct, frozen=True):
    """An offset in the log from which messages can be decoded."""

    offset: int
    signal_s: float
    packed_decoder_states: bytes


class Capture(Struct):
    """A range of the log that is to be saved. Its times are in seconds of signal."""

    start: SeekPoint
    first_alarm_s: float
    last_alarm_s: float
    alarms: dict[str, AlarmLocation]
    """By id. They share the capture's files."""
    stop_offset: int | None = None
    """None while the capture is open."""
    failure_count: int = 0

    @property
    def name(self) -> str:
        """The id of its first alarm."""
        return next(iter(self.alarms))


class CaptureState(Struct):
    """Time is counted in seconds of signal, so that bursts and fast replays are treated alike."""

    seek_points: list[SeekPoint] = []
    since_seek_point_s: dict[str, float] = {}
    """By each source's first channel."""
    signal_s: float = 0.0
    captures: list[Capture] = []
    excerpts: ExcerptSchedule = field(default_factory=ExcerptSchedule)


class CaptureRecorder:
    """The pipeline's thread decides what to save, and a worker thread saves it."""

    def __init__(
        self,
        directory: Path,
        config: RigConfig,
        settings: StorageSettings,
        log: WriteAheadLog,
        errors: ErrorReporter,
    ) -> None:
        self._directory, self._config, self._settings = directory, config, settings
        self._log, self._errors = log, errors
        self._executor = ThreadPoolExecutor(1, "capture")
        self._pending_saves: dict[str, Future[None]] = {}
        self._deadlines_s: dict[str, float] = {}
        """Both by the capture's name."""
        self.state = CaptureState()
        for partial_path in directory.glob("*.partial"):
            partial_path.unlink()

    @property
    def oldest_offset(self) -> int:
        """From which the log is needed for captures, present or future."""
        state = self.state
        return (state.captures[0].start if state.captures else state.seek_points[0]).offset

    def reset_seek_points(self, commit_state: CommitState) -> None:
        """Let no later capture start before `commit_state`."""
        self.state.seek_points.clear()
        self._add_seek_point(commit_state)

    def count_block(self, block: Block | ArrivalBlock) -> None:
        """Advance the signal time of the source of `block`."""
        elapsed_s = self.state.since_seek_point_s
        if isinstance(block, ArrivalBlock):
            first_s, last_s = block.span_s or (0.0, 0.0)
            source, duration_s = ARRIVAL_CHANNEL, last_s - first_s
        else:
            source = block.channels[0] if block.channels else ""
            duration_s = block.samples.shape[-1] / block.sample_rate_hz
        elapsed_s[source] = elapsed_s.get(source, 0.0) + duration_s

    def finish_frame(
        self, results: Sequence[Result], commit_state: CommitState, clocks: Sequence[ClockDomain]
    ) -> None:
        """Open captures for the alarms in a frame's `results`, and end those that are complete.

        The excerpts are scheduled here too, since they share the signal's time scale.
        """
        state, settings = self.state, self._settings
        elapsed_s = max(state.since_seek_point_s.values(), default=0.0)
        state.signal_s = state.seek_points[-1].signal_s + elapsed_s
        last_channel = ""
        for record in (result.record for result in results):
            if channels := getattr(record, "channels", ()):
                last_channel = channels[0]
            # A `daemon` alarm is not about the signal, and may be about a lack of disk space.
            elif (
                isinstance(record, AlarmEvent)
                and record.state == "raised"
                and record.kind != "daemon"
            ):
                self._add_alarm(record, last_channel, clocks)
        if results:
            window_s = max((c.window_samples / c.sample_rate_hz for c in clocks), default=0.0)
            budget_bytes = self._log.budget_bytes * EXCERPT_BUDGET_FRACTION
            state.excerpts.update(results, commit_state, state.signal_s, window_s, budget_bytes)
        for capture in state.captures:
            if state.signal_s >= capture.last_alarm_s + settings.capture_after_s:
                capture.stop_offset = capture.stop_offset or commit_state.offset
        interval_s = settings.capture_before_s / _SEEK_POINT_COUNT
        if elapsed_s >= max(interval_s, _MIN_SEEK_POINT_INTERVAL_S):
            self._add_seek_point(commit_state)
        earliest_s = state.signal_s - settings.capture_before_s
        while len(state.seek_points) > 1 and state.seek_points[1].signal_s <= earliest_s:
            del state.seek_points[0]

    def save_due_captures(self, offset: int, *, is_idle: bool) -> None:
        """Start to save the captures that have ended, and remove those that are saved.

        If the pipeline `is_idle`, a capture whose signal has not come in time ends at `offset`.
        """
        for capture in list(self.state.captures):
            name, now_s = capture.name, time.monotonic()
            timeout_s = self._settings.capture_after_s + _GRACE_PERIOD_S
            is_overdue = now_s > self._deadlines_s.setdefault(name, now_s + timeout_s)
            if is_overdue and is_idle:
                capture.stop_offset = capture.stop_offset or offset
            if name not in self._pending_saves:
                if capture.stop_offset and (is_overdue or not capture.failure_count):
                    self._pending_saves[name] = self._executor.submit(self._save_capture, capture)
            elif self._pending_saves[name].done():
                self._finish_save(capture)

    def close(self, offset: int) -> None:
        """Save the open captures up to `offset`. One that fails is retried at the next start."""
        for capture in self.state.captures:
            capture.stop_offset = capture.stop_offset or offset
        self.save_due_captures(offset, is_idle=True)
        self._executor.shutdown()

    def _add_seek_point(self, commit_state: CommitState) -> None:
        state, packed_states = self.state, pack(commit_state.decoder_states)
        state.seek_points.append(SeekPoint(commit_state.offset, state.signal_s, packed_states))
        state.since_seek_point_s.clear()

    def _add_alarm(
        self, alarm: AlarmEvent, default_channel: str, clocks: Sequence[ClockDomain]
    ) -> None:
        """Add `alarm` to the open capture, or to a new one."""
        state, now_s = self.state, self.state.signal_s
        capture = state.captures[-1] if state.captures else None
        if not capture or capture.stop_offset or now_s > capture.first_alarm_s + _MERGE_PERIOD_S:
            capture = Capture(state.seek_points[0], now_s, now_s, {})
            state.captures.append(capture)
        capture.last_alarm_s = now_s
        channel = alarm.details.get("channel", alarm.subject)
        if not any(channel in clock.channels for clock in clocks):
            channel = default_channel
        capture.alarms[alarm.id] = AlarmLocation(alarm.time, channel)
        self._deadlines_s.pop(capture.name, None)

    def _finish_save(self, capture: Capture) -> None:
        """Remove `capture`, whose save has ended, unless that failed and may be retried."""
        name = capture.name
        del self._deadlines_s[name]
        try:
            self._pending_saves.pop(name).result()
        except OSError as error:
            capture.failure_count += 1
            if capture.failure_count < _MAX_SAVE_ATTEMPTS:
                return
            code, reason = ServiceFaultCode.CAPTURE_NOT_SAVED, describe_error(error)
            fault = ServiceFault(code, {"alarm_id": name, "error": reason})
            self._errors.report_loss(Subject.LOST_CAPTURES, 1, fault)
        except Exception as error:
            self._errors.report_exception(f"saving the capture of alarm {name}", error)
        self.state.captures.remove(capture)

    def _save_capture(self, capture: Capture) -> None:
        if (self._directory / f"{capture.name}.npz").exists():  # saved before a restart
            return
        self._directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        states = capture.start.packed_decoder_states
        frames = self._log.read_frames(capture.start.offset, capture.stop_offset or 0)
        with open_signal_decoder(self._config, states, self._directory) as decoder:
            save_capture(decoder.decode_frames(frames), capture.alarms, self._directory)
        if not decoder.is_complete:
            fault = ServiceFault(ServiceFaultCode.CAPTURE_INCOMPLETE)
            self._errors.report_loss(Subject.LOST_CAPTURES, 1, fault)
