"""Commits results with the persistent state and log offset, and buffers them on a full disk."""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from shm_daemon.common.serialization import convert_data, pack, unpack
from shm_daemon.errors import InputError
from shm_daemon.records.results import Result, RigStatus
from shm_daemon.storage.baselines import BASELINE_DIRECTORY_NAME, BaselineDirectory
from shm_daemon.storage.disk import MB
from shm_daemon.storage.migrations import migrate_state_rows
from shm_daemon.storage.store import CommitState, StateRow, Store

if TYPE_CHECKING:
    from shm_daemon.monitor.state import ArticleState, MonitorState

MAX_BUFFERED_BYTES = 32 * MB
"""Of the results that wait in memory for the store (empirical)."""
_TRIMMED_FRACTION = 0.75
"""Of that limit: the buffer's size after an overflow, so that not every commit overflows it."""


class Committer:
    """The pipeline's connection to the store."""

    def __init__(
        self,
        store_path: Path,
        retry_interval_s: float = 1.0,
        initial_rows: dict[str, bytes] | None = None,
    ) -> None:
        """After a disk error, no commit is attempted for `retry_interval_s`.

        `initial_rows` stand for the store's state rows until the first commit succeeds.
        """
        self._retry_interval_s, self._initial_rows = retry_interval_s, initial_rows
        self._store = Store(store_path, for_daemon=True)
        self.baselines = BaselineDirectory(store_path.with_name(BASELINE_DIRECTORY_NAME))
        self._stored_removed_articles: dict[str, ArticleState] | None = None
        self._buffer: list[tuple[Result, int]] = []
        """Each uncommitted result, with its packed size in bytes."""
        self._buffered_bytes = 0
        self._next_attempt_s = 0.0
        self.error: Exception | None = None
        """Of the last attempt to commit."""

    def load_last_commit(self) -> tuple[CommitState, MonitorState | None]:
        """Return `unpack_state_rows` of the last commit."""
        rows = self._initial_rows or self._store.read_state_rows()
        return unpack_state_rows(rows, self.baselines)

    def commit(
        self,
        results: Sequence[Result],
        monitor_state: MonitorState,
        commit_state: CommitState,
        status: RigStatus | None = None,
    ) -> bool:
        """Store the arguments in one transaction, after any new baseline; return whether it worked.

        If the disk refuses it, `error` says why, and `results` are buffered for the next commit.
        """
        if time.monotonic() >= self._next_attempt_s:
            rows: dict[str, bytes] = {
                StateRow.PERSISTENT: pack(monitor_state.persistent),
                StateRow.COMMIT: pack(commit_state),
            }
            if monitor_state.removed_articles is not self._stored_removed_articles:
                rows[StateRow.REMOVED_ARTICLES] = pack(monitor_state.removed_articles)
            if status:
                rows[StateRow.STATUS] = pack(status)
            try:
                self.baselines.flush()
                self._store.commit([*(result for result, _ in self._buffer), *results], rows)
            except sqlite3.IntegrityError:  # not the disk's fault, so a retry would fail too
                self._buffer, self._buffered_bytes = [], 0
                raise
            except (OSError, sqlite3.DatabaseError) as error:
                self.error = error.with_traceback(None)
                self._next_attempt_s = time.monotonic() + self._retry_interval_s
            else:
                self._buffer, self._buffered_bytes, self.error = [], 0, None
                self._stored_removed_articles = monitor_state.removed_articles
                self._initial_rows = None
                return True
        for result in results:
            self._buffer.append((result, size_bytes := len(pack(result))))
            self._buffered_bytes += size_bytes
        return False

    def trim_buffer(self, max_bytes: int = MAX_BUFFERED_BYTES) -> int:
        """If the buffer exceeds `max_bytes`, drop results by retention priority; count them."""
        if self._buffered_bytes <= max_bytes:
            return 0
        dropped_ids = set()
        for result, size_bytes in sorted(self._buffer, key=_get_retention_priority):
            if self._buffered_bytes > max_bytes * _TRIMMED_FRACTION:
                self._buffered_bytes -= size_bytes
                dropped_ids.add(id(result))
        self._buffer = [entry for entry in self._buffer if id(entry[0]) not in dropped_ids]
        return len(dropped_ids)

    def close(self) -> None:
        self._store.close()


def _get_retention_priority(entry: tuple[Result, int]) -> int:
    return entry[0].record.retention_priority


def unpack_state_rows(
    state_rows: Mapping[str, bytes], baselines: BaselineDirectory
) -> tuple[CommitState, MonitorState | None]:
    """Return the commit in `state_rows`, migrated; the monitor's state is None if there is none.

    Raises `InputError` if it cannot be read.
    """
    from shm_daemon.monitor import state  # imports Numba

    bodies = dict(state_rows)
    bodies.pop(StateRow.CLIENT_ID, None)
    if StateRow.PERSISTENT not in bodies:
        return CommitState(), None
    try:
        rows = {name: unpack(body, object) for name, body in bodies.items()}
        rows = migrate_state_rows(rows, baselines)
        return convert_data(rows[StateRow.COMMIT], CommitState), state.MonitorState(
            convert_data(rows[StateRow.PERSISTENT], state.PersistentState),
            unpack(pack(rows[StateRow.REMOVED_ARTICLES]), dict[str, state.ArticleState]),
        )
    except msgspec.DecodeError as error:
        directory = baselines.directory.parent
        raise InputError(f"the state in {directory} cannot be read: {error}") from error
