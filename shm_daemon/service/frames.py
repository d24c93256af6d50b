"""Feeds the frames of the write-ahead log through the decoders and the monitor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.config.model import StreamEntry
from shm_daemon.config.rig import RigSettings
from shm_daemon.errors import InputError
from shm_daemon.monitor.articles import BaselineArchive
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.monitor.state import MonitorState, TransientState
from shm_daemon.records.inputs import (
    Block,
    LoggedInput,
    Message,
    ServiceConditionChanged,
    SpeedReading,
)
from shm_daemon.records.results import Result
from shm_daemon.service import routing
from shm_daemon.service.captures import CaptureRecorder
from shm_daemon.service.source_clocks import detect_clock_jump
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal_segments import Frame

_RESET_FAILURE_COUNTS = frozenset(10**power for power in range(1, 12))
"""After so many exceptions in the monitor, its buffers are discarded: they may be the cause."""


class AnalysisSetup(NamedTuple):
    """All that a rig's decoders and monitor are built from, apart from their state."""

    rig: str
    settings: RigSettings
    streams: Sequence[StreamEntry]
    artifacts: ModelArtifacts
    baselines: BaselineArchive


class InputFailure(NamedTuple):
    """An input that was skipped: rejected with an `InputError`, or else by a bug."""

    entry: LoggedInput
    error: Exception
    stream_name: str = ""


class FrameProcessor:
    """The deterministic part of the pipeline, which a replay runs too. It writes and logs nothing.

    No exception ends it, since each restart would only meet the same input again.
    """

    def __init__(
        self,
        setup: AnalysisSetup,
        monitor_state: MonitorState | None,
        commit_state: CommitState,
        captures: CaptureRecorder,
    ) -> None:
        self.setup, self._captures = setup, captures
        self._find_streams = routing.make_router(setup.streams)
        self.commit_state = commit_state
        self.monitor = self._make_monitor(monitor_state)

    def process_frame(self, frame: Frame) -> Iterator[Result | InputFailure]:
        """Yield each result and failure of `frame` as soon as it is known, and advance past it."""
        results = []
        for entry in frame.batch.inputs if frame.batch else ():
            for outcome in self._process_input(entry):
                if isinstance(outcome, Result):
                    results.append(outcome)
                yield outcome
        self.commit_state.offset = frame.stop
        self._captures.finish_frame(results, self.commit_state, self.monitor.clocks)

    def _make_monitor(self, state: MonitorState | None) -> RigMonitor:
        setup = self.setup
        return RigMonitor(setup.rig, setup.settings, setup.artifacts, state, setup.baselines)

    def _process_input(self, entry: LoggedInput) -> Iterator[Result | InputFailure]:
        if isinstance(entry, Message):
            self.commit_state.message_count += 1
            for stream in self._find_streams(entry.topic):
                yield from self._process_message(stream, entry)
            return
        try:
            yield from self.monitor.process(entry)
        except Exception as error:
            self._count_monitor_failure(error)
            yield InputFailure(entry, error)

    def _process_message(
        self, stream: StreamEntry, message: Message
    ) -> Iterator[Result | InputFailure]:
        items = None
        try:
            items = list(routing.decode_message(stream, message, self.commit_state.decoder_states))
            for item in items:
                yield from self.monitor.process(item)
                if not isinstance(item, SpeedReading):
                    self._captures.count_block(item)
                if isinstance(item, Block):
                    times_s, received_s = self.commit_state.source_times_s, message.received_s
                    if jump := detect_clock_jump(times_s, item, received_s):
                        yield from self.monitor.process(ServiceConditionChanged(received_s, jump))
        except Exception as error:
            self.commit_state.rejected_count += 1
            if items is not None:
                self._count_monitor_failure(error)
            yield InputFailure(message, error, stream.name)

    def _count_monitor_failure(self, error: Exception) -> None:
        if isinstance(error, InputError):  # it has changed nothing
            return
        self.commit_state.failure_count += 1
        if self.commit_state.failure_count in _RESET_FAILURE_COUNTS:
            state = replace(self.monitor.state, transient=TransientState())
            self.monitor = self._make_monitor(state)
