"""The live page's routes: its static files, and a rig's panels, report and captures."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import IO
from urllib.parse import quote
from zipfile import ZipFile

import msgspec
from aiohttp import web

from shm_daemon.errors import InputError
from shm_daemon.service.daemon import Daemon
from shm_daemon.storage.queries import History
from shm_daemon.storage.raw_history import CAPTURE_DIRECTORY_NAME
from shm_daemon.storage.store import Store, get_store_path
from shm_daemon.web.api_routes import find_rig
from shm_daemon.web.assets import PLOTLY_JS, STATIC_DIRECTORY
from shm_daemon.web.formatting import TimeZone
from shm_daemon.web.responses import RequestError, make_json_response
from shm_daemon.web.selection import Selection

_STATIC_FILES = {path.name: path for path in (*STATIC_DIRECTORY.iterdir(), PLOTLY_JS)}


def add_routes(app: web.Application, daemon: Daemon) -> None:
    """Add the page's files, and each rig's `view`, `report` and `captures/ALARM`."""
    handlers = _HistoryHandlers(daemon)
    app.router.add_get("/", _get_static_file)
    app.router.add_get("/static/{name}", _get_static_file)
    app.router.add_get("/api/rigs/{rig}/view", handlers.get_view)
    app.router.add_get("/api/rigs/{rig}/report", handlers.get_report)
    app.router.add_get("/api/rigs/{rig}/captures/{alarm}", handlers.get_capture)
    app.on_cleanup.append(handlers.close)


async def _get_static_file(request: web.Request) -> web.FileResponse:
    path = _STATIC_FILES.get(request.match_info.get("name", "index.html"))
    if path is None:
        raise web.HTTPNotFound
    # The browser revalidates its cached copy, which an upgrade may have replaced.
    return web.FileResponse(path, headers={"Cache-Control": "no-cache"})


class _HistoryHandlers:
    """Answers the requests that read a rig's store or captures."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        # With one thread for all clients, they delay each other and not the rigs.
        self._executor = ThreadPoolExecutor(1, "page")
        self._supervisors: dict[str, object] = {}
        self._histories: dict[str, History] = {}

    async def get_view(self, request: web.Request) -> web.Response:
        """Return the selected article's panels as JSON."""
        rig, selection = find_rig(self._daemon, request), _parse_query(request)
        status = rig.get_status()

        def encode_view(history: History) -> bytes:
            from shm_daemon.web.view import make_live_view  # deferred for a quicker start

            time_zone, captures = TimeZone(selection.utc_offset_s), _list_captures(rig.directory)
            view = make_live_view(history, status, selection, time_zone, captures)
            return msgspec.json.encode(view)

        body = await self._run_with_history(rig.name, encode_view)
        return web.Response(body=body, content_type="application/json")

    async def get_report(self, request: web.Request) -> web.Response:
        """Return the report on the selected article and range as an HTML attachment."""
        status, selection = find_rig(self._daemon, request).get_status(), _parse_query(request)
        rig, article = status.rig, selection.article or status.article
        time_zone = TimeZone(selection.utc_offset_s)

        def encode_report(history: History) -> bytes:
            from shm_daemon.web.report import render_report  # deferred for a quicker start

            selection.resolve_article(history, status)
            limited = history.limit_to(selection.end_s)
            return render_report(
                limited, rig, article, status, time_zone, time.time(), start_s=selection.start_s
            ).encode()

        return web.Response(
            body=await self._run_with_history(rig, encode_report),
            content_type="text/html",
            headers=_make_attachment_headers(f"{rig}.{article}.html"),
        )

    async def get_capture(self, request: web.Request) -> web.StreamResponse:
        """Return an alarm's recording, or a zip archive if it has several.

        While the capture is still being recorded, answer 202 (Accepted), so that a client retries.
        """
        rig, alarm_id = find_rig(self._daemon, request), request.match_info["alarm"]
        if rig.is_capture_pending(alarm_id):
            body = {"error": "the capture is not saved yet"}
            return make_json_response(body, HTTPStatus.ACCEPTED)
        paths = (await asyncio.to_thread(_list_captures, rig.directory)).get(alarm_id)
        if not paths:
            raise RequestError(
                HTTPStatus.NOT_FOUND,
                f"there is no capture of alarm {alarm_id!r}: one is saved some seconds after its "
                "alarm, and deleted when storage.captures_mb is exceeded",
            )
        if len(paths) == 1:
            return web.FileResponse(paths[0], headers=_make_attachment_headers(paths[0].name))
        archive = await asyncio.to_thread(_write_temporary_zip, paths, rig.directory)
        return web.Response(body=archive, headers=_make_attachment_headers(f"{alarm_id}.zip"))

    async def close(self, _app: web.Application) -> None:
        await asyncio.to_thread(self._executor.shutdown, cancel_futures=True)
        for history in self._histories.values():
            history.store.close()

    async def _run_with_history(self, rig: str, make_body: Callable[[History], bytes]) -> bytes:
        """Call `make_body` with `rig`'s history, on the only thread that uses it."""

        def open_and_call() -> bytes:
            supervisor = self._daemon.rigs[rig]  # it is replaced together with a damaged store
            if self._supervisors.get(rig) is not supervisor:
                path = get_store_path(self._daemon.config.state_dir, rig)
                if previous := self._histories.get(rig):
                    previous.store.close()
                self._histories[rig] = History(Store(path, read_only=True))
                self._supervisors[rig] = supervisor
            return make_body(self._histories[rig])

        return await asyncio.get_running_loop().run_in_executor(self._executor, open_and_call)


def _parse_query(request: web.Request) -> Selection:
    try:
        return msgspec.convert(dict(request.query), Selection, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the query is invalid: {error}") from error


def _make_attachment_headers(filename: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename)}"}


def _list_captures(rig_directory: Path) -> dict[str, list[Path]]:
    """Return each alarm's recordings by its id: one for each clock and gapless segment."""
    captures: dict[str, list[Path]] = {}
    for path in (rig_directory / CAPTURE_DIRECTORY_NAME).glob("*.npz"):
        captures.setdefault(path.name.partition(".")[0], []).append(path)
    return captures


def _write_temporary_zip(paths: list[Path], directory: Path) -> IO[bytes]:
    """Archive `paths`, which can be gigabytes, in `directory`. aiohttp closes the file."""
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    with ZipFile(file, "w") as archive:
        for path in sorted(paths):
            archive.write(path, path.name)
    file.seek(0)
    return file
