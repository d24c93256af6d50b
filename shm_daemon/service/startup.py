"""Opens a rig's files. What is damaged or lost is quarantined, rebuilt if possible, and alarmed."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shm_daemon.common.serialization import pack, unpack
from shm_daemon.config.model import Config, RigConfig
from shm_daemon.errors import InputError
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.results import BaselineInfo, Result
from shm_daemon.service import routing
from shm_daemon.service.faults import ServiceFault, ServiceFaultCode
from shm_daemon.service.health import Subject, report_file_damage
from shm_daemon.service.session import Session
from shm_daemon.storage import repair
from shm_daemon.storage.baselines import BASELINE_DIRECTORY_NAME, BaselineDirectory
from shm_daemon.storage.checkpoint import Checkpointer
from shm_daemon.storage.disk import MB
from shm_daemon.storage.raw_history import LOG_DIRECTORY_NAME
from shm_daemon.storage.store import CommitState, StateRow, Store, get_store_path, is_corruption
from shm_daemon.storage.wal import WriteAheadLog

if TYPE_CHECKING:
    from shm_daemon.monitor.state import MonitorState

UNKNOWN_DIGEST = "unknown"
"""Stands for that of the config's baseline in a rebuilt state, which must not adopt it again."""


class RigFiles(NamedTuple):
    log: WriteAheadLog
    session: Session
    state_rows: dict[str, bytes]
    """Of the last commit, whether or not the disk could take them."""


def open_rig_files(config: Config, rig: str, *, is_store_damaged: bool = False) -> RigFiles:
    """Open the files of `rig`, also on a full disk. `is_store_damaged` forces a new store."""
    store_path = get_store_path(config.state_dir, rig)
    rows, damaged_path = _load_or_salvage_rows(store_path, is_store_damaged)
    commit_state = CommitState()
    if StateRow.COMMIT in rows:
        commit_state = unpack(rows[StateRow.COMMIT], CommitState)
    budget_bytes = int(config.storage.raw_log_mb * MB)
    log = WriteAheadLog(store_path.with_name(LOG_DIRECTORY_NAME), budget_bytes, commit_state.offset)
    code = ServiceFaultCode.STORE_REPLACED if damaged_path else None
    new_rows = {}
    events: tuple[AlarmEvent, ...] = ()
    if StateRow.COMMIT not in rows:  # a new store gets this row, so that a lost one differs
        new_rows[StateRow.COMMIT.value] = pack(commit_state)
        if rebuilt := _rebuild_state(store_path, rig, log):
            code, commit_state, state = rebuilt
            log.advance_to(commit_state.offset)
            events = state.persistent.alarm_manager.events
            new_rows[StateRow.COMMIT] = pack(commit_state)
            new_rows[StateRow.PERSISTENT] = pack(state.persistent)
            new_rows[StateRow.REMOVED_ARTICLES] = pack(state.removed_articles)
    if code:
        defect = f"is damaged, and kept as {damaged_path.name}" if damaged_path else "was lost"
        parameters = {"path": store_path, "defect": defect}
        report_file_damage(log, Subject.STORE, ServiceFault(code, parameters))
    stored_client_id = rows.get(StateRow.CLIENT_ID, b"").decode()
    session = _open_session(
        store_path.with_name("session"), config.rigs[rig], log, stored_client_id
    )
    if session.client_id != stored_client_id:
        new_rows[StateRow.CLIENT_ID] = session.client_id.encode()
    with suppress(sqlite3.Error), Store(store_path, for_daemon=True) as store:
        stored_ids = {event.id for _, event in store.read_alarm_events(0)} if events else set()
        alarms = [Result(e.article, e.time, e) for e in events if e.id not in stored_ids]
        store.commit(alarms, new_rows)
    return RigFiles(log, session, rows | new_rows)


def _load_or_salvage_rows(path: Path, is_damaged: bool) -> tuple[dict[str, bytes], Path | None]:
    """Return the state rows of the store at `path`, and where it is quarantined if damaged."""
    if not is_damaged:
        try:
            repair.check_store_pages(path)
            return repair.load_state_rows(path), None
        except sqlite3.DatabaseError as error:
            if not is_corruption(error):
                raise InputError(f"{path} cannot be opened as a store: {error}") from error
    damaged_path, rows = repair.replace_damaged_store(path)
    return rows, damaged_path


def _rebuild_state(
    store_path: Path, rig: str, log: WriteAheadLog
) -> tuple[ServiceFaultCode, CommitState, MonitorState] | None:
    """Return the state that the other files give, and its source; None if the rig is new."""
    files = BaselineDirectory(store_path.with_name(BASELINE_DIRECTORY_NAME)).list_numbered_files()
    with closing(Checkpointer(store_path)) as checkpointer:
        if not files and not checkpointer.path.exists():
            return None
        from shm_daemon.monitor.state import ArticleState, MonitorState  # imports Numba
        from shm_daemon.service.recovery import Checkpoint

        with suppress(InputError):  # the pipeline reports a damaged checkpoint
            if checkpoint := checkpointer.load(Checkpoint):
                code = ServiceFaultCode.STATE_FROM_CHECKPOINT
                return code, checkpoint.commit_state, checkpoint.monitor
    if not files:
        return None
    articles: dict[str, ArticleState] = {}
    for _, article_name, file_name in files:
        article = articles.setdefault(article_name, ArticleState(article_name, learning=None))
        article.baseline_name = file_name
        article.baselines.append(BaselineInfo(file_name, None, "recovered from its file"))
    last_number, last_article, _ = files[-1]
    state = MonitorState.create(rig, last_article)
    state.persistent.article, state.removed_articles = articles.pop(last_article), articles
    state.persistent.baseline_count = last_number
    state.persistent.config_baseline_digest = UNKNOWN_DIGEST
    # The log's commands and data may belong to another article, so it is not replayed.
    return ServiceFaultCode.STATE_FROM_BASELINES, CommitState(log.end_offset), state


def _open_session(path: Path, config: RigConfig, log: WriteAheadLog, client_id: str) -> Session:
    """Open the session. `client_id` is the store's copy, which replaces a lost one."""
    filters = [topic for stream in config.streams for topic in stream.plugin.topics()]
    decoders = " ".join(routing.describe_decoders(config.streams).values())
    return Session(path, filters, decoders, log, client_id)
