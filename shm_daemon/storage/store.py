"""A rig's SQLite store: its results, its persistent state, and each sink's and hook's cursor."""

import sqlite3
import threading
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from shm_daemon.analyzers.registry import unpack_result
from shm_daemon.common.serialization import pack, unpack
from shm_daemon.errors import DamagedFileError, InputError
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.detection import Detection
from shm_daemon.records.results import Result, RigStatus
from shm_daemon.records.spectrum import Spectrum
from shm_daemon.storage.disk import PRIVATE_FILE_MODE
from shm_daemon.storage.migrations import SCHEMA_VERSION, migrate_schema

BUCKETS_S = (1, 30, 900)
"""The resolutions of the `trend` table."""
BODY_COLUMN_INDEX = 5
"""In the `results` table. From schema version 2 on, the checksum follows."""
_TREND_VERDICTS = ("healthy", "damaged", "unknown", "changed")
_BUSY_TIMEOUT_S = 30
"""How long a connection waits for another one's write lock."""
_HAS_WAL_RESET_BUG = sqlite3.sqlite_version_info < (3, 51, 3)
"""Whether a checkpoint that overlaps a commit can corrupt the database (sqlite.org/wal.html)."""
_SCHEMA_LOCK = threading.Lock()
"""Held while a store is created or migrated, which several threads may attempt at once."""

_SCHEMA_V1 = """
BEGIN;
CREATE TABLE results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, so cursors outlive deletions
    article TEXT NOT NULL, measurement TEXT NOT NULL, time_s REAL NOT NULL,
    channel_set INTEGER NOT NULL,  -- 0 where the record has no channels
    body BLOB NOT NULL
);
CREATE INDEX results_by_time ON results (article, measurement, time_s);
CREATE INDEX results_by_id ON results (measurement, id);
CREATE INDEX results_by_channels ON results (article, measurement, channel_set, time_s);
CREATE TABLE channel_sets (id INTEGER PRIMARY KEY, names BLOB NOT NULL UNIQUE);
CREATE TABLE trend (
    article TEXT, bucket_s INTEGER, start_s REAL,
    healthy INTEGER, damaged INTEGER, unknown INTEGER,  -- how many windows had each verdict
    lowest_evidence REAL, highest_evidence REAL, lowest_rpm REAL, highest_rpm REAL,
    PRIMARY KEY (article, bucket_s, start_s)
) WITHOUT ROWID;
CREATE TABLE speeds (  -- the latest spectrum at each speed
    article TEXT, channel_set INTEGER, rpm INTEGER, result_id INTEGER,
    PRIMARY KEY (article, channel_set, rpm)
) WITHOUT ROWID;
CREATE TABLE articles (name TEXT PRIMARY KEY, first_s REAL, last_s REAL, last_id INTEGER);
CREATE TABLE state (name TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE cursors (name TEXT PRIMARY KEY, id INTEGER NOT NULL);
PRAGMA user_version = 1;
COMMIT;
"""

_READ_ONLY_VIEWS_V1 = """
PRAGMA temp_store = MEMORY;
CREATE TEMP VIEW trend AS SELECT *, 0 AS changed FROM main.trend;
"""
"""Lets `report` read a store that no daemon has migrated."""

# SQLite's min and max of two values are NULL if either is.
_UPDATE_TREND = """
INSERT INTO trend VALUES (?1, ?2, ?3, ?7, ?8, ?9, ?4, ?4, ?5, ?6, ?10) ON CONFLICT DO UPDATE SET
    healthy = healthy + ?7, damaged = damaged + ?8, unknown = unknown + ?9, changed = changed + ?10,
    lowest_evidence = coalesce(min(lowest_evidence, ?4), lowest_evidence, ?4),
    highest_evidence = coalesce(max(highest_evidence, ?4), highest_evidence, ?4),
    lowest_rpm = coalesce(min(lowest_rpm, ?5), lowest_rpm, ?5),
    highest_rpm = coalesce(max(highest_rpm, ?6), highest_rpm, ?6)
"""
_UPDATE_ARTICLE = """
INSERT INTO articles VALUES (?1, ?2, ?2, ?3) ON CONFLICT DO UPDATE SET
    first_s = coalesce(min(first_s, ?2), first_s, ?2),
    last_s = coalesce(max(last_s, ?2), last_s, ?2),
    last_id = ?3
"""
# Counts the earlier results that would give points of the same series in the same microsecond.
_SELECT_UNDELIVERED = """
SELECT id, body, checksum, (
    SELECT count(*) FROM results AS earlier INDEXED BY results_by_channels
    WHERE earlier.article = this.article AND earlier.measurement = this.measurement
    AND earlier.channel_set = this.channel_set AND earlier.id < this.id
    AND earlier.time_s BETWEEN this.time_s - 2e-6 AND this.time_s + 2e-6
    AND round(earlier.time_s * 1e6) = round(this.time_s * 1e6)
) FROM results AS this WHERE id > ? ORDER BY id
"""


class StateRow(StrEnum):
    """The names of the rows of the `state` table."""

    PERSISTENT = "durable"
    REMOVED_ARTICLES = "removed_articles"
    COMMIT = "progress"
    STATUS = "status"
    CLIENT_ID = "client_id"
    """A copy of that in the `session` file."""


class Article(NamedTuple):
    """An article that has results."""

    name: str
    first_s: float | None
    """Of its detections and identifications, by the data's clock. None before the first."""
    last_s: float | None


class CommitState(Struct):
    """The pipeline's offset in the write-ahead log, with the decoders' state and counters there."""

    offset: int = field(default=0, name="position")
    decoder_states: dict[str, dict[str, Any]] = field(default_factory=dict, name="memories")
    """By stream."""
    message_count: int = field(default=0, name="messages")
    rejected_count: int = field(default=0, name="rejected")
    failure_count: int = field(default=0, name="failures")
    """Of unexpected exceptions in the monitor."""
    source_times_s: dict[str, tuple[float, float]] = {}
    """By each source's first channel: its last block's time stamp, and its time of arrival."""


def get_store_path(state_dir: Path, rig: str) -> Path:
    return state_dir / rig / "store.sqlite"


def list_stored_rigs(state_dir: Path) -> list[str]:
    """Return the names of the rigs that have a store in `state_dir`."""
    return sorted(d.name for d in state_dir.iterdir() if get_store_path(state_dir, d.name).exists())


def compute_checksum(body: bytes) -> int:
    """Return the checksum of a row's `body`, within the range of SQLite's signed integers."""
    return xxh3_64_intdigest(body) >> 1


def is_intact(body: object, checksum: int | None = None) -> bool:
    """Return whether a row's `body` matches its `checksum`, which schema 1 did not have."""
    return isinstance(body, bytes) and checksum in (None, compute_checksum(body))


def unpack_intact_result(body: bytes, checksum: int | None = None) -> Result:
    """Decode a stored result. Raises `CorruptRowError` if its checksum or encoding is wrong."""
    if is_intact(body, checksum):
        with suppress(ValueError, TypeError):
            return unpack_result(body)
        if checksum is not None:  # not damage, but the record of an uninstalled analyzer
            return unpack_result(body)
    raise CorruptRowError("a result is damaged")


class CorruptRowError(sqlite3.DatabaseError):
    """A row whose content is damaged, which SQLite itself does not detect."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_corruption(error: BaseException | None) -> bool:
    """Return whether `error` shows that the store is damaged, and not just full or busy."""
    code = getattr(error, "sqlite_errorcode", 0)
    is_unreadable = code in (sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_CORRUPTFS)
    return is_unreadable or code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def read_state_rows(db: sqlite3.Connection) -> dict[str, bytes]:
    """Return the `state` table of any schema version, by name. Raises `CorruptRowError`."""
    rows = db.execute("SELECT * FROM state").fetchall()
    if not all(is_intact(*row[1:]) for row in rows):
        raise CorruptRowError("the stored state fails its checksum")
    return {name: body for name, body, *_ in rows}


class Store:
    """One connection, for one thread at a time. Any number may be open on the same file."""

    def __init__(self, path: Path, *, read_only: bool = False, for_daemon: bool = False) -> None:
        """Open `path`, and create or migrate it unless `read_only`. Raises `InputError`.

        A connection `for_daemon` leaves SQLite's checkpoints to `checkpoint_wal`. It is opened at
        its first use, so on a full disk each use raises `sqlite3.Error` until there is space.
        """
        self.path, self._is_read_only, self._is_for_daemon = path, read_only, for_daemon
        self._db: sqlite3.Connection | None = None
        if read_only:
            try:
                path.stat()  # `exists` would also return False for a lack of permission
            except FileNotFoundError:
                hint = "has the daemon run on this rig?"
                raise InputError(f"there are no results at {path}; {hint}") from None
        try:
            self._db = None if for_daemon else self._connect()
        except sqlite3.DatabaseError as error:
            error_type = DamagedFileError if is_corruption(error) else InputError
            raise error_type(f"{path} cannot be opened as a store: {error}") from error

    @property
    def db(self) -> sqlite3.Connection:
        self._db = self._db or self._connect()
        return self._db

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._db:
            self._db.close()

    def checkpoint_wal(self, *, excludes_commits: bool = _HAS_WAL_RESET_BUG) -> bool:
        """Copy SQLite's WAL into the database; return whether no reader prevented a part of that.

        With `excludes_commits`, a second connection holds the write lock meanwhile.
        """
        db = self.db
        with ExitStack() as stack:
            if excludes_commits:
                stack.enter_context(closing(self._connect())).execute("BEGIN IMMEDIATE")
            is_busy, frame_count, copied_count = db.execute("PRAGMA wal_checkpoint").fetchone()
        return bool(not is_busy and copied_count == frame_count)

    def commit(self, results: Iterable[Result], state: Mapping[str, bytes] | None = None) -> None:
        """Insert `results` and replace the rows of `state`, by name, in one transaction."""
        with self.db:
            for result in results:
                self._insert_result(result)
            rows = [(k, body, body and compute_checksum(body)) for k, body in (state or {}).items()]
            self.db.executemany("REPLACE INTO state VALUES (?, ?, ?)", rows)

    def restore_results(self, results: Mapping[int, Result], last_id: int) -> None:
        """Insert `results` under their ids. Later results get ids above `last_id`."""
        with self.db:
            self.db.execute("INSERT INTO sqlite_sequence VALUES ('results', ?)", (last_id,))
            for result_id in sorted(results):
                self._insert_result(results[result_id], result_id)

    def read_state_rows(self) -> dict[str, bytes]:
        """Return every row of the `state` table, by name. Raises `CorruptRowError`."""
        return read_state_rows(self.db)

    def get_last_status(self) -> RigStatus | None:
        """Return the status that the daemon stored last, which it does every few seconds."""
        return self._read_state_row(StateRow.STATUS, RigStatus)

    def get_commit_state(self) -> CommitState:
        return self._read_state_row(StateRow.COMMIT, CommitState) or CommitState()

    def get_cursor(self, name: str) -> int | None:
        """Return the id of the last result delivered to a sink or hook; None if it is new."""
        row = self.db.execute("SELECT id FROM cursors WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set_cursor(self, name: str, result_id: int) -> None:
        """Store a cursor. Raises `sqlite3.OperationalError` if the disk is full."""
        with self.db:
            self.db.execute("REPLACE INTO cursors VALUES (?, ?)", (name, result_id))

    def delete_cursors_except(self, names: Collection[str]) -> None:
        placeholders = ", ".join("?" * len(names))
        with self.db:
            self.db.execute(f"DELETE FROM cursors WHERE name NOT IN ({placeholders})", [*names])

    def get_last_id(self) -> int:
        """Return the id of the newest result, or 0."""
        return int(self.db.execute("SELECT coalesce(max(id), 0) FROM results").fetchone()[0])

    def read_results(
        self, after_id: int, measurement: str | None = None, limit: int = 1000
    ) -> list[tuple[int, Result]]:
        """Return the ids and results after `after_id`, oldest first. A `limit` of -1 is none."""
        condition = "AND measurement = :measurement" if measurement else ""
        rows = self.db.execute(
            f"SELECT * FROM results WHERE id > :id {condition} ORDER BY id LIMIT :limit",
            {"id": after_id, "measurement": measurement, "limit": limit},
        )
        return [(row[0], unpack_intact_result(*row[BODY_COLUMN_INDEX:])) for row in rows]

    def read_alarm_events(self, after_id: int, limit: int = -1) -> list[tuple[int, AlarmEvent]]:
        """Return the result ids and alarm events after `after_id`, oldest first."""
        return [
            (result_id, result.record)
            for result_id, result in self.read_results(after_id, "alarm", limit)
            if isinstance(result.record, AlarmEvent)
        ]

    def count_alarm_events(self, after_id: int) -> int:
        query = "SELECT count(*) FROM results WHERE measurement = 'alarm' AND id > ?"
        return int(self.db.execute(query, (after_id,)).fetchone()[0])

    def iterate_undelivered(self, cursor: int) -> Generator[tuple[int, Result, int]]:
        """Yield each result after `cursor`: its id, itself, and its duplicate timestamp count.

        Close the generator promptly, since it holds a read transaction.
        """
        with closing(self.db.execute(_SELECT_UNDELIVERED, (cursor,))) as rows:
            for result_id, body, checksum, duplicate_timestamp_count in rows:
                yield result_id, unpack_intact_result(body, checksum), duplicate_timestamp_count

    def has_earlier_result(self, result_id: int, since_s: float) -> bool:
        """Return whether a result's series has an older one from `since_s` to the result's time."""
        query = """
            SELECT 1 FROM results AS this, results AS earlier INDEXED BY results_by_channels
            WHERE this.id = ? AND earlier.article = this.article
            AND earlier.measurement = this.measurement AND earlier.channel_set = this.channel_set
            AND earlier.time_s BETWEEN ? AND this.time_s AND earlier.id < this.id LIMIT 1"""
        return self.db.execute(query, (result_id, since_s)).fetchone() is not None

    def list_articles(self) -> list[Article]:
        """Return the articles, the one with the newest result last."""
        rows = self.db.execute("SELECT name, first_s, last_s FROM articles ORDER BY last_id")
        return [Article(*row) for row in rows]

    def get_used_bytes(self) -> int:
        """Return the size of the database without its free pages."""
        page_count = self._read_pragma("page_count") - self._read_pragma("freelist_count")
        return page_count * self._read_pragma("page_size")

    def _connect(self) -> sqlite3.Connection:
        path, mode = self.path, "ro" if self._is_read_only else "rwc"
        with _SCHEMA_LOCK, ExitStack() as stack:
            # Closing any descriptor of an existing store would release SQLite's locks.
            if not self._is_read_only and not path.exists():
                with suppress(OSError):  # SQLite reports it
                    path.touch(PRIVATE_FILE_MODE)
            uri = f"{path.resolve().as_uri()}?mode={mode}"
            db = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
            stack.callback(db.close)
            if not self._is_read_only:
                if not db.execute("PRAGMA user_version").fetchone()[0]:
                    db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA_V1}")
                migrate_schema(db)
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 1 and self._is_read_only:
                db.executescript(_READ_ONLY_VIEWS_V1)
            elif version != SCHEMA_VERSION:
                raise InputError(
                    f"{path} has format {version}, but this release reads {SCHEMA_VERSION}"
                )
            # Commits do not wait for fsync: the write-ahead log rebuilds what a power cut loses.
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA cache_size = -512")  # KiB; the kernel caches the file anyway
            db.execute("PRAGMA secure_delete = OFF")
            db.execute("PRAGMA journal_size_limit = 4194304")
            if self._is_for_daemon:
                db.execute("PRAGMA wal_autocheckpoint = 0")
            stack.pop_all()
        return db

    def _read_pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchone()[0])

    def _read_state_row[T](self, name: StateRow, as_type: type[T]) -> T | None:
        row = self.db.execute("SELECT body FROM state WHERE name = ?", (name,)).fetchone()
        return unpack(row[0], as_type) if row else None

    def _insert_result(self, result: Result, result_id: int | None = None) -> None:
        """Insert `result`, and update the tables that summarise or index the results."""
        db, article, time_s, record = self.db, result.article, result.time_s, result.record
        channel_set_id = self._intern_channel_set(getattr(record, "channels", ()))
        body = pack(result)
        row = (result_id, article, result.measurement, time_s, channel_set_id, body)
        result_id = db.execute(
            "INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, compute_checksum(body))
        ).lastrowid
        range_time_s = time_s if record.extends_article_range else None
        db.execute(_UPDATE_ARTICLE, (article, range_time_s, result_id))
        if isinstance(record, Detection):
            values = (record.evidence, record.speed.lowest_rpm, record.speed.highest_rpm)
            floats = [None if value is None else float(value) for value in values]
            counts = [record.verdict == verdict for verdict in _TREND_VERDICTS]
            rows = [(article, s, time_s // s * s, *floats, *counts) for s in BUCKETS_S]
            db.executemany(_UPDATE_TREND, rows)
        elif isinstance(record, Spectrum) and record.speed.rpm is not None:
            speed_row = (article, channel_set_id, round(record.speed.rpm), result_id)
            db.execute("REPLACE INTO speeds VALUES (?, ?, ?, ?)", speed_row)

    def _intern_channel_set(self, channels: tuple[str, ...]) -> int:
        """Return the id of `channels` in `channel_sets`, inserting it if it is new; 0 for none."""
        if not channels:
            return 0
        names = (pack(channels),)
        self.db.execute("INSERT OR IGNORE INTO channel_sets VALUES (NULL, ?)", names)
        row = self.db.execute("SELECT id FROM channel_sets WHERE names = ?", names).fetchone()
        return int(row[0])
