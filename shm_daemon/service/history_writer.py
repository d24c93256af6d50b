"""Allocates a rig's `raw_log_mb` to the most recent signal, and to excerpts of the rest."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from shm_daemon.common.serialization import pack, unpack
from shm_daemon.config.model import RigConfig
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.writing import save_any_recording
from shm_daemon.service.excerpts import Excerpt, ExcerptSchedule
from shm_daemon.service.health import ErrorReporter
from shm_daemon.service.raw_signal import AnyRecording, open_signal_decoder
from shm_daemon.storage.disk import MB, PRIVATE_DIRECTORY_MODE, measure_free_bytes
from shm_daemon.storage.raw_history import (
    EXCERPT_BUDGET_FRACTION,
    LOG_DIRECTORY_NAME,
    ExcerptDirectory,
    SeekIndex,
)
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal import TRIMMED_FRACTION, WriteAheadLog

MIN_FREE_BYTES = 1000 * MB
"""History is deleted below this much free space: 20 s of four rigs at 256 channels."""
_FREE_SPACE_PERIOD_S = 1.0
_MAX_BACKLOG_BYTES, _BACKLOG_POLL_S = 16 * 2**20, 0.05
"""An excerpt pauses while more is unprocessed, since it competes with the analysis for the GIL."""
_MAX_PAUSE_BUDGET_FRACTION = 0.5
"""It stops pausing once it is this far from the log's end. The log keeps 57% at least."""
_SEEK_POINTS_PER_BUDGET = 64
"""`export` decodes about two intervals between them in vain."""


class HistoryWriter:
    """The pipeline's thread calls it, and a worker thread writes its files, one at a time."""

    def __init__(
        self, directory: Path, config: RigConfig, log: WriteAheadLog, errors: ErrorReporter
    ) -> None:
        self._directory, self._config, self._log, self._errors = directory, config, log, errors
        self._seek_index, self._excerpts = SeekIndex(directory), ExcerptDirectory(directory)
        self._executor = ThreadPoolExecutor(1, "history")
        self._closing = threading.Event()
        self._next_seek_offset = 0
        self._min_offset, self._next_space_check_s = 0, 0.0
        self._is_space_low = False
        self._excerpt_write: tuple[Excerpt, Future[None]] | None = None
        self.excerpt_bytes = 0
        self._executor.submit(self._run_write, self._clean_excerpts)

    def get_oldest_offset(self) -> int:
        """Return the offset from which the log is worth keeping, for the space that it has."""
        log = self._log
        if (now_s := time.monotonic()) > self._next_space_check_s:
            self._next_space_check_s = now_s + _FREE_SPACE_PERIOD_S
            missing_bytes = MIN_FREE_BYTES - measure_free_bytes(self._directory)
            self._is_space_low = missing_bytes > 0
            self._min_offset = log.start_offset + missing_bytes
        max_bytes = int(log.budget_bytes * TRIMMED_FRACTION) - self.excerpt_bytes
        return max(self._min_offset, log.end_offset - max_bytes)

    def write_due_files(self, commit_state: CommitState, schedule: ExcerptSchedule) -> None:
        """Start to write a seek point at `commit_state` if one is due, and a finished excerpt."""
        if commit_state.offset >= self._next_seek_offset:
            interval_bytes = self._log.budget_bytes // _SEEK_POINTS_PER_BUDGET
            self._next_seek_offset = commit_state.offset + interval_bytes
            write_point = partial(self._add_seek_point, pack(commit_state))
            self._executor.submit(self._run_write, write_point)
        if self._excerpt_write and self._excerpt_write[1].done():
            schedule.finished[:] = [e for e in schedule.finished if e is not self._excerpt_write[0]]
            self._excerpt_write = None
        if schedule.finished and not self._excerpt_write:
            write_excerpt = partial(self._save_excerpt, excerpt := schedule.finished[0])
            self._excerpt_write = excerpt, self._executor.submit(self._run_write, write_excerpt)

    def close(self) -> None:
        """Wait for the writes that have started. The checkpoint keeps the other excerpts."""
        self._closing.set()
        self._executor.shutdown()

    def _run_write(self, write_files: Callable[[], None]) -> None:
        try:
            with suppress(OSError):  # the log reports a full disk
                write_files()
        except Exception as error:
            self._errors.report_exception("saving the signal's history", error)

    def _add_seek_point(self, packed_state: bytes) -> None:
        (self._directory / LOG_DIRECTORY_NAME).mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        self._seek_index.add_point(unpack(packed_state, CommitState))
        self._seek_index.trim(self._log.start_offset)

    def _clean_excerpts(self) -> None:
        """Delete the files that a crash left incomplete, and thin the others."""
        for path in self._excerpts.directory.glob("*/*.partial"):
            path.unlink()
        budget_bytes = self._log.budget_bytes * EXCERPT_BUDGET_FRACTION
        self.excerpt_bytes = self._excerpts.thin_excerpts(budget_bytes)

    def _save_excerpt(self, excerpt: Excerpt) -> None:
        get_path = partial(
            self._excerpts.get_path, excerpt.article, excerpt.start_offset, excerpt.label
        )
        if self._is_space_low or get_path(1).exists():  # saved before a restart
            return
        for directory in self._excerpts.directory, get_path(1).parent:
            directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        states = excerpt.packed_decoder_states
        with open_signal_decoder(self._config, states, self._directory) as decoder:
            frames = self._log.read_frames(excerpt.start_offset, excerpt.stop_offset)
            recordings = decoder.decode_frames(self._throttle_items(frames, excerpt))
            for number, recording in reversed(list(enumerate(recordings, 1))):
                save_any_recording(get_path(number), self._throttle_recording(recording, excerpt))
        self._clean_excerpts()

    def _throttle_recording(self, recording: AnyRecording, excerpt: Excerpt) -> AnyRecording:
        if not isinstance(recording, Recording):
            return recording
        read_chunks = recording.read_chunks
        return replace(
            recording, read_chunks=lambda n: self._throttle_items(read_chunks(n), excerpt)
        )

    def _throttle_items[T](self, items: Iterable[T], excerpt: Excerpt) -> Iterator[T]:
        """Yield `items`, and pause while the analysis has a backlog and `excerpt` can wait."""
        log = self._log
        deadline_offset = excerpt.start_offset + log.budget_bytes * _MAX_PAUSE_BUDGET_FRACTION
        for item in items:
            while log.consumed_offset + _MAX_BACKLOG_BYTES < log.end_offset < deadline_offset:
                if self._closing.wait(_BACKLOG_POLL_S):
                    break
            yield item
