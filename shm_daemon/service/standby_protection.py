"""Protects a rig while its pipeline is starting: replaying its log, or waiting for the compiler."""

import logging
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import cast

import numpy as np
from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.protection.standby import StandbyAnalyzer
from shm_daemon.common.jit import avoid_compilation
from shm_daemon.common.rate_limited_log import escape_for_log
from shm_daemon.common.serialization import pack, unpack
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.monitor.state import MonitorState
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import Block, Input, LoggedInput, Message
from shm_daemon.records.results import Result, RigStatus
from shm_daemon.records.signals import Window
from shm_daemon.service import routing
from shm_daemon.service.frames import FrameProcessor
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal import WriteAheadLog

logger = logging.getLogger(__name__)

_POLL_PERIOD_S = 0.02
_MIN_STALL_S = 0.1
"""For which the pipeline must have left the log unread. A quicker start needs no standby."""


class BlockMonitor(RigMonitor):
    """Analyses no window, so that it needs no compiled kernel."""

    def _process_window(self, window: Window) -> Iterator[Result]:
        (analyzer,) = self._analyzers
        cast(StandbyAnalyzer, analyzer).update_running_level(window)
        yield from ()


class StandbyProtection:
    """Applies the limits on RMS and peak, and the overload rules, ahead of the pipeline.

    It works on a copy of the last commit, and stores nothing. The pipeline then reads the same
    frames and raises the same alarms, which the hooks are not sent again.
    """

    def __init__(
        self,
        processor: FrameProcessor,
        log: WriteAheadLog,
        send_event: Callable[[AlarmEvent], None],
    ) -> None:
        """Copy the state of the pipeline's `processor`, which must not have started yet."""
        self._setup, self._log, self._send_event = processor.setup, log, send_event
        self._packed_states = pack((processor.commit_state, processor.monitor.state))
        baseline, status = processor.monitor.baseline, processor.monitor.get_status()
        self._baselines = {status.baseline: baseline} if baseline else {}
        self._find_streams = routing.make_router(self._setup.streams)
        self._offset = processor.commit_state.offset
        self._alarms: tuple[AlarmEvent, ...] = ()
        self._closed = threading.Event()

    def add_alarms(self, status: RigStatus) -> RigStatus:
        """Return the pipeline's `status` with the alarms that it has yet to raise. Thread-safe."""
        if not (alarms := self._select_missing_alarms(status)):
            return status
        return replace(
            status, condition="alarmed", reason=alarms[-1].message, alarms=(*status.alarms, *alarms)
        )

    def run(
        self, is_pipeline_ready: Callable[[], bool], get_status: Callable[[], RigStatus]
    ) -> None:
        """Run until the pipeline is ready and has caught up; then clear the alarms it lacks."""
        log = self._log

        def is_done() -> bool:
            has_caught_up = is_pipeline_ready() and log.consumed_offset >= self._offset
            return has_caught_up or self._closed.is_set()

        if self._wait_for_stall(is_done):
            with avoid_compilation(), np.errstate(all="ignore"):
                self._protect_until(is_done)
        missing, self._alarms = self._select_missing_alarms(get_status()), ()
        for alarm in () if self._closed.is_set() else missing:
            self._send_event(replace(alarm, state="cleared", comment="raised while starting"))

    def close(self) -> None:
        self._closed.set()

    def _select_missing_alarms(self, status: RigStatus) -> list[AlarmEvent]:
        return [alarm for alarm in self._alarms if all(alarm.id != a.id for a in status.alarms)]

    def _wait_for_stall(self, is_done: Callable[[], bool]) -> bool:
        """Return True once the pipeline has stalled, or False once it `is_done`."""
        offset, progress_s = self._log.consumed_offset, time.monotonic()
        while not is_done():
            if self._log.consumed_offset != offset or offset == self._log.end_offset:
                offset, progress_s = self._log.consumed_offset, time.monotonic()
            elif time.monotonic() - progress_s > _MIN_STALL_S:
                return True
            self._closed.wait(_POLL_PERIOD_S)
        return False

    def _protect_until(self, is_done: Callable[[], bool]) -> None:
        setup = self._setup
        commit_state, state = unpack(self._packed_states, tuple[CommitState, MonitorState])
        limits = tuple(limit for limit in setup.settings.limits if not limit.band_hz)  # no FFT yet
        monitor = BlockMonitor(
            setup.rig,
            setup.settings.model_copy(update={"limits": limits}),
            ModelArtifacts(),
            state,
            ChainMap(self._baselines, setup.baselines),
            [StandbyAnalyzer],
        )
        while not is_done():
            for frame in self._log.read_frames(self._offset):
                for entry in frame.batch.inputs if frame.batch else ():
                    with suppress(Exception):  # the pipeline reports it
                        for item in self._decode_input(entry, commit_state):
                            self._publish_alarms(monitor.feed(item), frame.stop)
                self._offset = frame.stop
                if is_done():
                    return
            self._closed.wait(_POLL_PERIOD_S)

    def _decode_input(self, entry: LoggedInput, commit_state: CommitState) -> Iterator[Input]:
        if not isinstance(entry, Message):
            yield entry
            return
        for stream in self._find_streams(entry.topic):
            for item in routing.decode_message(stream, entry, commit_state.decoder_states):
                if isinstance(item, Block):  # interleaved samples would need a kernel
                    item = replace(item, samples=np.ascontiguousarray(item.samples))
                yield item

    def _publish_alarms(self, results: list[Result], offset: int) -> None:
        """Send the new limit alarms of the frame that ends at `offset`, unless the pipeline has."""
        for event in (result.record for result in results if offset > self._log.consumed_offset):
            if isinstance(event, AlarmEvent) and (event.kind, event.state) == ("limit", "raised"):
                self._alarms += (event,)
                self._send_event(event)
                logger.warning("%s: while starting: %s", event.rig, escape_for_log(event.message))
