"""The commands that query or control a running daemon."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from shm_daemon.cli.common import (
    AsJson,
    ConfigFile,
    RigName,
    format_local_time,
    print_json,
    print_table,
)
from shm_daemon.cli.daemon_commands import By, Comment, connect_client, print_confirmation
from shm_daemon.common.rate_limited_log import escape_for_log
from shm_daemon.errors import InputError

if TYPE_CHECKING:
    from shm_daemon.cli.http_client import DaemonClient, Json

commands = typer.Typer()

_HOOK_TIMEOUT_S = 10.0
"""How long `test-alarm` waits for the hooks. Empirical."""
_HOOK_POLL_INTERVAL_S = 0.1
_ALARM_SUMMARY_KEYS = ("id", "kind", "level", "message")


@commands.command()
def status(config_file: ConfigFile = None, rig: RigName = None, as_json: AsJson = False) -> None:
    """Show each rig's condition, open alarms and notices."""
    client = connect_client(config_file, rig)
    entries = client.rigs.values()
    if as_json:
        for entry in entries:
            print_json(entry.pop("status") | entry)
        return
    print_table(
        ["rig", "article", "condition", "rpm", "last data", "lag", "gaps", "rejected", "reason"],
        (_format_rig_row(entry["status"], entry["vitals"], client.time_s) for entry in entries),
    )
    if alarms := [alarm for entry in entries for alarm in entry["status"]["alarms"]]:
        print()
        header = ["alarm", "rig", "kind", "level", "state", "since", "message"]
        print_table(header, map(_format_alarm_row, alarms))
    for name, entry in client.rigs.items():
        lines = [f"{name}: {escape_for_log(notice)}" for notice in entry["status"]["notices"]]
        if entry["last_rejection"]:
            lines.append(f"{name} last {entry['last_rejection']}")
        if lines:
            print("", *lines, sep="\n")


def _format_rig_row(rig_status: Json, metrics: dict[str, float], now_s: float) -> list[str]:
    rpm, last_received_s = rig_status["speed"]["rpm"], rig_status["heard_s"]
    return [
        *(rig_status[key] for key in ("rig", "article", "condition")),
        "-" if rpm is None else f"{rpm:.0f}",
        "-" if last_received_s is None else f"{max(now_s - last_received_s, 0):.0f} s ago",
        f"{metrics['lag_s']:.1f} s",
        *(f"{metrics[key]:.0f}" for key in ("gaps", "rejected")),
        escape_for_log(rig_status["reason"]),
    ]


def _format_alarm_row(alarm: Json) -> list[str]:
    return [
        *(alarm[key] for key in ("id", "rig", "kind", "level")),
        escape_for_log(f"{alarm['state']} by {alarm['by']}" if alarm["by"] else alarm["state"]),
        format_local_time(alarm["time"]),
        escape_for_log(alarm["message"]),
    ]


@commands.command()
def ack(
    alarm_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="As `status` shows it.")
    ] = None,
    all_alarms: Annotated[
        bool, typer.Option("--all", help="Every open alarm, of all rigs unless --rig is given.")
    ] = False,
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Acknowledge an alarm, or all. That releases its stop request.

    The alarm clears once its cause has gone too. It is raised again if its cause worsens.
    """
    if all_alarms == (alarm_id is not None):
        raise InputError("give either an alarm's ID or --all")
    client = connect_client(config_file, rig)
    if alarm_id is None:
        _acknowledge_all(client, by, comment, as_json)
    else:
        rig = _find_alarm_rig(client, alarm_id)
        entry = client.send_command(rig, "ack", by, comment, alarm_id=alarm_id)
        print_confirmation(entry, f"alarm {alarm_id} is acknowledged", as_json)


def _acknowledge_all(client: DaemonClient, by: str | None, comment: str, as_json: bool) -> None:
    """Acknowledge the alarms of every selected rig that has unacknowledged ones, and list them."""
    for name, entry in client.rigs.items():
        alarms = [alarm for alarm in entry["status"]["alarms"] if alarm["state"] == "raised"]
        if not alarms:
            print_confirmation(entry, "there is no alarm to acknowledge", as_json)
            continue
        new_entry = client.send_command(name, "ack-all", by, comment)
        print_confirmation(new_entry, "all alarms are acknowledged", as_json)
        if not as_json:
            _print_alarms("Acknowledged:", alarms)


def _find_alarm_rig(client: DaemonClient, alarm_id: str) -> str:
    """Return the rig on which `alarm_id` is open. Raise `InputError` if there is none."""
    rig_by_id = {
        alarm["id"]: name
        for name, entry in client.rigs.items()
        for alarm in entry["status"]["alarms"]
    }
    if alarm_id not in rig_by_id:
        open_ids = ", ".join(rig_by_id) or "none"
        raise InputError(f"there is no open alarm {alarm_id!r}; open: {open_ids}")
    return rig_by_id[alarm_id]


@commands.command()
def article(
    name: Annotated[str, typer.Argument(help="Of a new rotor, or of one that was mounted before.")],
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Mount a rotor, and list the alarms of the removed one that this closes.

    A new rotor learns its baseline. One that was mounted before resumes its baseline, damage state
    and unresolved alarms.
    """
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    new_status = client.send_command(rig, "article", by, comment, article=name)["status"]
    old_status = client.rigs[rig]["status"]
    closed_alarms = _subtract_alarms(old_status["alarms"], new_status["alarms"])
    resumed_alarms = _subtract_alarms(new_status["alarms"], old_status["alarms"])
    baseline = new_status["baseline"]
    if as_json:
        print_json(new_status | {"closed_alarms": closed_alarms, "resumed_alarms": resumed_alarms})
        return
    outcome = f"resumes its baseline {baseline}" if baseline else "learns its baseline"
    print(f"{rig}: {new_status['article']} is mounted, and {outcome}")
    _print_alarms(f"Closed alarms of {old_status['article']}:", closed_alarms)
    _print_alarms(f"Resumed unresolved alarms of {new_status['article']}:", resumed_alarms)


def _subtract_alarms(alarms: list[Json], excluded: list[Json]) -> list[Json]:
    """Return the `_ALARM_SUMMARY_KEYS` of the `alarms` whose id is not in `excluded`."""
    excluded_ids = {alarm["id"] for alarm in excluded}
    return [
        {key: alarm[key] for key in _ALARM_SUMMARY_KEYS}
        for alarm in alarms
        if alarm["id"] not in excluded_ids
    ]


def _print_alarms(heading: str, alarms: list[Json]) -> None:
    """Print `heading` and a table of `alarms`, unless there are none."""
    if alarms:
        print(f"\n{heading}")
        rows = ([escape_for_log(alarm[key]) for key in _ALARM_SUMMARY_KEYS] for alarm in alarms)
        print_table(_ALARM_SUMMARY_KEYS, rows)


@commands.command()
def relearn(
    extend: Annotated[
        bool, typer.Option("--extend", help="Keep the baseline, and add new speeds to it.")
    ] = False,
    seconds: Annotated[
        float | None, typer.Option(help="How much running to learn from. Default: learning_s.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Learn although an alarm about the rotor is open, or the present baseline shows "
            "damage. Only for a rotor that has been inspected.",
        ),
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Stop learning, and keep the present baseline.")
    ] = False,
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Learn a baseline from the coming data. Do so only if the rotor is known to be undamaged.

    The present baseline protects the rotor until the new one is frozen, and `baseline restore`
    returns to it afterwards.
    """
    if cancel and (extend or force or seconds is not None):
        raise InputError("--cancel cannot be combined with --extend, --seconds or --force")
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    if cancel:
        entry = client.send_command(rig, "cancel-learning", by, comment)
        message = f"learning is cancelled; {entry['status']['baseline']} stays in use"
    else:
        entry = client.send_command(
            rig, "learn", by, comment, extend=extend, duration_s=seconds, force=force
        )
        message = "extending the baseline" if extend else "learning a new baseline"
        if baseline := entry["status"]["baseline"]:
            message += f"; {baseline} protects the rotor until the new one is frozen"
    print_confirmation(entry, message, as_json)


@commands.command()
def reset(
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Reset the damage state and the accumulated evidence, as after a repair.

    The baseline is kept. An alarm about the rotor stays open until it is acknowledged and inactive.
    """
    client = connect_client(config_file, rig)
    entry = client.send_command(client.require_single_rig(), "reset", by, comment)
    print_confirmation(entry, "the damage state is reset; the baseline is kept", as_json)


@commands.command()
def bypass(
    channel: Annotated[str, typer.Argument(help="As the page's Sensors table names it.")],
    minutes: Annotated[float | None, typer.Option(help="For how long; at most a week.")] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the bypass now.")] = False,
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Leave a channel out of all analyses and alarms for a time, as while its cable is changed.

    It is still recorded. Open alarms stay until they are acknowledged.
    """
    if cancel == (minutes is not None):
        raise InputError("give either --minutes or --cancel: a bypass always has an end")
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    if minutes is None:
        entry = client.send_command(rig, "cancel-bypass", by, comment, channel=channel)
        message = f"{channel} is monitored again"
    else:
        entry = client.send_command(
            rig, "bypass", by, comment, channel=channel, duration_s=60 * minutes
        )
        end = format_local_time(client.time_s + 60 * minutes)
        message = f"{channel} is bypassed until {end}, and raises no alarm until then"
    print_confirmation(entry, message, as_json)


@commands.command()
def reload(config_file: ConfigFile = None, rig: RigName = None) -> None:
    """Apply the changed config file to the running daemon, as SIGHUP does.

    An invalid config is refused, and the daemon continues with the old one.
    """
    rigs = connect_client(config_file, rig).reload_config()
    print(f"the new config applies to {', '.join(rigs)}" if rigs else "the config has not changed")


@commands.command("test-alarm")
def test_alarm(
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Send a test alarm through every hook. Fails unless each one accepts it."""
    client, has_failed = connect_client(config_file, rig), False
    for name in client.rigs:
        entry = _wait_for_hooks(client, name, client.send_command(name, "test-alarm", by, comment))
        hooks = entry["hooks"]
        has_failed |= not hooks or any(
            hook["waiting"] or hook["problem"] for hook in hooks.values()
        )
        if as_json:
            print_json(entry["status"] | {"hooks": hooks})
        else:
            outcomes = [f"{title} {_describe_hook_outcome(hook)}" for title, hook in hooks.items()]
            for outcome in outcomes or ["it has no hook, so its alarms show only on the page"]:
                print(f"{name}: {outcome}")
    raise typer.Exit(int(has_failed))


def _wait_for_hooks(client: DaemonClient, rig: str, entry: Json) -> Json:
    """Poll `rig`'s `entry` until no hook has a queued event, or the timeout; return the last."""
    deadline_s = time.monotonic() + _HOOK_TIMEOUT_S
    while time.monotonic() < deadline_s and any(
        hook["waiting"] for hook in entry["hooks"].values()
    ):
        time.sleep(_HOOK_POLL_INTERVAL_S)
        entry = client.fetch_rig(rig)
    return entry


def _describe_hook_outcome(hook: Json) -> str:
    problem = escape_for_log(hook["problem"])
    if hook["waiting"]:
        return f"has not taken the test alarm ({problem or 'no answer yet'}); the daemon retries"
    return f"rejected the test alarm: {problem}" if problem else "took the test alarm"
