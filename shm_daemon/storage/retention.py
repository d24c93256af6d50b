"""Keeps the store and the captures within their disk budgets."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from shm_daemon.analyzers.registry import get_record_types
from shm_daemon.config.service import StorageSettings
from shm_daemon.records.detection import Detection
from shm_daemon.records.record import RetentionPriority
from shm_daemon.records.spectrum import Spectrum
from shm_daemon.storage.disk import MB
from shm_daemon.storage.raw_history import CAPTURE_DIRECTORY_NAME
from shm_daemon.storage.store import BUCKETS_S, Store, is_corruption
from shm_daemon.storage.thinning import Thinner

_MAX_BATCH_ROWS, _MAX_BATCH_BYTES = 500, 4 * MB
"""Of one deletion. Small, because an alarm's commit may be waiting for the write lock."""
_THINNING_FRACTION = 0.9
"""Of the store's budget: the size above which old results are thinned."""
_MAX_THINNING_BATCHES = 16
"""In one call while the store is within its budget: 64 MB, far more than arrives between calls."""
_HEADROOM_FRACTION = 0.05
"""Of the store's budget: freed by deletion, when thinning cannot keep it."""
_RECENT_FRACTION = 0.1
"""Of the results: the newest, which are deleted last."""


@dataclass
class RetentionLosses:
    """The deleted data of which there is no other copy."""

    result_counts: Counter[str] = field(default_factory=Counter)
    """By measurement: the results that a sink had not received, or with no sink those that were
    deleted and not just thinned."""
    capture_alarm_ids: list[str] = field(default_factory=list)


class Retention:
    """Thins a rig's old results, and deletes the least valuable results and captures."""

    def __init__(self, store_path: Path, settings: StorageSettings, sink_names: Sequence[str]):
        self._store = Store(store_path, for_daemon=True)
        self._capture_directory = store_path.with_name(CAPTURE_DIRECTORY_NAME)
        self._settings, self._sink_names = settings, sink_names
        self._thinner = Thinner(self._store, settings.store_mb * MB)
        self._captures_mtime_ns = 0
        self.store_bytes = self.captures_bytes = self.pruned_count = 0
        self.corruption_error: Exception | None = None
        """Set once the store has proved to be damaged."""

    def enforce_budgets(self) -> RetentionLosses:
        """Prune the store and the captures, and run SQLite's checkpoint."""
        losses = RetentionLosses()
        for step in self._prune_store, self._checkpoint_store, self._prune_changed_captures:
            try:
                step(losses)
            except (OSError, sqlite3.DatabaseError) as error:  # the pipeline reports a full disk
                if is_corruption(error):
                    self.corruption_error = error
        return losses

    def close(self) -> None:
        self._store.close()

    def _checkpoint_store(self, _losses: RetentionLosses) -> None:
        self._store.checkpoint_wal()

    def _prune_changed_captures(self, losses: RetentionLosses) -> None:
        if (mtime_ns := self._capture_directory.stat().st_mtime_ns) != self._captures_mtime_ns:
            self._prune_captures(losses)
            self._captures_mtime_ns = mtime_ns

    def _thin_store(self, losses: RetentionLosses, delivered_id: float) -> None:
        """Thin old results. Those above `delivered_id` go only over the budget, and are losses."""
        budget_bytes = self._settings.store_mb * MB
        for batch_count in count():
            self.store_bytes = self._store.get_used_bytes()
            is_urgent = self.store_bytes > budget_bytes
            if self.store_bytes <= budget_bytes * _THINNING_FRACTION:
                return
            if batch_count >= _MAX_THINNING_BATCHES and not is_urgent:
                return
            if (deleted := self._thinner.thin_batch(delivered_id, is_urgent=is_urgent)) is None:
                return
            self.pruned_count += len(deleted)
            losses.result_counts.update(m for id_, m in deleted.items() if id_ > delivered_id)

    def _prune_store(self, losses: RetentionLosses) -> None:
        store, budget_bytes = self._store, self._settings.store_mb * MB
        delivered_id = min((store.get_cursor(name) or 0 for name in self._sink_names), default=0)
        self._thin_store(losses, delivered_id if self._sink_names else math.inf)
        if self.store_bytes <= budget_bytes:
            return
        for measurement, max_id, keep_speed_index in self._plan_deletions(delivered_id):
            while deleted_ids := self._delete_oldest(measurement, max_id, keep_speed_index):
                self.pruned_count += len(deleted_ids)
                if lost_count := sum(result_id > delivered_id for result_id in deleted_ids):
                    losses.result_counts[measurement] += lost_count
                self.store_bytes = store.get_used_bytes()
                if self.store_bytes <= budget_bytes * (1 - _HEADROOM_FRACTION):
                    return

    def _plan_deletions(self, delivered_id: int) -> Iterator[tuple[str, int, bool]]:
        """Yield the arguments of `_delete_oldest`, for the least valuable results first.

        Those up to `delivered_id` go first, then other old ones. Recent results, the logbook and
        alarms go last. Within each pass, the order is that of retention priority.
        """
        last_id = self._store.get_last_id()
        (row_count,) = self._store.db.execute("SELECT count(*) FROM results").fetchone()
        old_id = last_id - int(row_count * _RECENT_FRACTION)
        all_types = sorted(get_record_types().values(), key=lambda t: t.retention_priority)
        bulk_types = [t for t in all_types if t.retention_priority < RetentionPriority.LOGBOOK]
        for max_id, record_types in (
            (min(old_id, delivered_id), bulk_types),
            (old_id, bulk_types),
            (last_id, all_types),
        ):
            for record_type in record_types:
                if record_type is Spectrum:
                    yield record_type.get_measurement(), max_id, True
                yield record_type.get_measurement(), max_id, False

    def _delete_oldest(self, measurement: str, max_id: int, keep_speed_index: bool) -> list[int]:
        """Delete one batch of `measurement` with ids up to `max_id`; return those ids.

        `keep_speed_index` excludes the latest spectrum at each speed.
        """
        condition = "AND id NOT IN (SELECT result_id FROM speeds)" if keep_speed_index else ""
        db = self._store.db
        rows = db.execute(
            f"""SELECT id, article, time_s, length(body) FROM results
                WHERE measurement = ? AND id <= ? {condition} ORDER BY id LIMIT ?""",
            (measurement, max_id, _MAX_BATCH_ROWS),
        ).fetchall()
        if not rows:
            return []
        max_bytes = min(_MAX_BATCH_BYTES, self._settings.store_mb * MB * _HEADROOM_FRACTION)
        rows = rows[: max(int(max_bytes / max(size_bytes for *_, size_bytes in rows)), 1)]
        ids = [result_id for result_id, *_ in rows]
        with db:
            db.executemany("DELETE FROM results WHERE id = ?", zip(ids, strict=True))
            if measurement == Spectrum.get_measurement() and not keep_speed_index:
                db.execute("DELETE FROM speeds WHERE result_id <= ?", ids[-1:])
            if measurement == Detection.get_measurement():  # the coarsest trend is never deleted
                last_times_s = {article: time_s for _, article, time_s, _ in rows}
                db.executemany(
                    "DELETE FROM trend WHERE article = ? AND bucket_s = ? AND start_s <= ?",
                    [
                        (article, bucket_s, time_s - bucket_s)
                        for article, time_s in last_times_s.items()
                        for bucket_s in BUCKETS_S[:-1]
                    ],
                )
        return ids

    def _prune_captures(self, losses: RetentionLosses) -> None:
        """Delete the oldest captures, those of sensor and test alarms first, but never the last.

        Simultaneous alarms have hard links to one file, which counts once.
        """
        budget_bytes = self._settings.captures_mb * MB
        stats = {path: path.stat() for path in self._capture_directory.glob("*.npz")}
        self.captures_bytes = sum({stat.st_ino: stat.st_size for stat in stats.values()}.values())
        if self.captures_bytes <= budget_bytes:
            return
        paths_by_alarm: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
            paths_by_alarm[path.name.partition(".")[0]].append(path)
        events = self._store.read_alarm_events(0)
        low_priority_ids = {event.id for _, event in events if event.kind in ("sensor", "test")}
        eviction_candidates = sorted(paths_by_alarm, key=lambda id_: id_ not in low_priority_ids)
        for alarm_id in eviction_candidates[:-1]:
            for path in paths_by_alarm[alarm_id]:
                stat = path.stat()
                path.unlink()
                self.captures_bytes -= stat.st_size if stat.st_nlink == 1 else 0
            losses.capture_alarm_ids.append(alarm_id)
            if self.captures_bytes <= budget_bytes:
                return
