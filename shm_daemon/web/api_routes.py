"""The HTTP API behind `status`, `ack` and the other commands, and behind the page's buttons."""

import time
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from shm_daemon.errors import InputError
from shm_daemon.records import inputs
from shm_daemon.records.alarms import ROTOR_KINDS
from shm_daemon.service.daemon import Daemon
from shm_daemon.service.supervisor import RigSupervisor
from shm_daemon.settings import format_suggestion
from shm_daemon.web.responses import RequestError, make_json_response

_COMMAND_TYPES: dict[str, type[inputs.AnyCommand]] = {
    "ack": inputs.Acknowledge,
    "ack-all": inputs.AcknowledgeAll,
    "article": inputs.MountArticle,
    "learn": inputs.Learn,
    "cancel-learning": inputs.CancelLearning,
    "restore-baseline": inputs.RestoreBaseline,
    "import-baseline": inputs.ImportBaseline,
    "reset": inputs.ResetDamage,
    "bypass": inputs.BypassChannel,
    "cancel-bypass": inputs.CancelBypass,
    "test-alarm": inputs.SendTestAlarm,
}
"""By the last segment of the path. A request's keys are the command's fields."""
_MAX_VALUE_LENGTH = 1000
"""In characters: ample for a comment, which the logbook keeps."""


def add_routes(app: web.Application, daemon: Daemon) -> None:
    """Add `/api/status`, `/api/reload`, and under `/api/rigs/RIG/` the baselines and commands."""

    async def get_status(_request: web.Request) -> web.Response:
        rigs = {name: _summarize_rig(rig) for name, rig in daemon.rigs.items()}
        return make_json_response(
            {"time_s": time.time(), "rigs": rigs, "rotor_alarm_kinds": ROTOR_KINDS}
        )

    async def get_baselines(request: web.Request) -> web.Response:
        return make_json_response({"baselines": _describe_baselines(find_rig(daemon, request))})

    async def post_command(request: web.Request) -> web.Response:
        rig = find_rig(daemon, request)
        command_type = _COMMAND_TYPES[request.match_info["command"]]
        await rig.execute_command(_parse_command(command_type, await request.read()))
        return make_json_response(_summarize_rig(rig))

    async def post_reload(_request: web.Request) -> web.Response:
        return make_json_response({"restarted": await daemon.reload()})

    app.router.add_get("/api/status", get_status)
    app.router.add_post("/api/reload", post_reload)
    app.router.add_get("/api/rigs/{rig}/baselines", get_baselines)
    app.router.add_post(f"/api/rigs/{{rig}}/{{command:{'|'.join(_COMMAND_TYPES)}}}", post_command)


def find_rig(daemon: Daemon, request: web.Request) -> RigSupervisor:
    """Return the rig that the request's path names. Raise `RequestError` if there is none."""
    name = request.match_info["rig"]
    if name not in daemon.rigs:
        message = f"this daemon has no rig {name!r}; {format_suggestion(name, daemon.rigs)}"
        raise RequestError(HTTPStatus.NOT_FOUND, message)
    return daemon.rigs[name]


def _summarize_rig(rig: RigSupervisor) -> dict[str, Any]:
    """Return the rig's entry in `/api/status`."""
    return {
        "status": rig.get_status(),
        "vitals": rig.collect_metrics(),
        "hooks": rig.get_hook_states(),
        "problem": rig.problem,
        "last_rejection": rig.last_rejection,
    }


def _describe_baselines(rig: RigSupervisor) -> list[dict[str, Any]]:
    """Return the mounted article's baselines, oldest first."""
    status = rig.get_status()
    return [
        {
            "name": baseline.name,
            "article": status.article,
            "time": baseline.time_s,
            "description": baseline.description,
            "active": baseline.name == status.baseline,
        }
        for baseline in rig.list_baselines()
    ]


def _parse_command(command_type: type[inputs.AnyCommand], body: bytes) -> inputs.AnyCommand:
    """Validate a request's JSON `body`, and date the command. Raise `InputError` if invalid."""
    try:
        fields = msgspec.json.decode(body or b"{}", type=dict[str, str | float | bool | None])
        valid_keys = set(command_type.__struct_fields__) - {"time_s"}
        for key, value in fields.items():
            if key not in valid_keys:
                suggestion = format_suggestion(key, valid_keys)
                raise InputError(f"this command takes no {key!r}; {suggestion}")
            if len(str(value)) > _MAX_VALUE_LENGTH:
                raise InputError(f"{key} is longer than {_MAX_VALUE_LENGTH} characters")
        if str(fields.get("by")).isspace():
            raise InputError("by contains only white space; give the operator's name")
        fields |= {"time_s": time.time(), "by": fields.get("by") or "someone on the web"}
        command: inputs.AnyCommand = msgspec.convert(fields, command_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the command cannot be read: {error}") from error
    return command
