"""`shm-daemon baseline`: the baselines of a running daemon's mounted article."""

from typing import TYPE_CHECKING, Annotated

import typer

from shm_daemon.cli.common import (
    AsJson,
    Channels,
    ConfigFile,
    RigName,
    SampleRate,
    TimeColumn,
    Variable,
    format_local_time,
    print_json,
    print_table,
    read_config,
)
from shm_daemon.cli.daemon_commands import By, Comment, connect_client, print_confirmation
from shm_daemon.common.channel_names import summarize_names
from shm_daemon.errors import InputError

if TYPE_CHECKING:
    from shm_daemon.cli.http_client import Json

commands = typer.Typer()
baseline_commands = typer.Typer(
    help="List, restore and add to an article's baselines.", no_args_is_help=True
)
commands.add_typer(baseline_commands, name="baseline")


@baseline_commands.command("list")
def list_baselines(
    config_file: ConfigFile = None, rig: RigName = None, as_json: AsJson = False
) -> None:
    """List the mounted article's baselines, oldest first."""
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    baselines = client.fetch_baselines(rig)
    if as_json:
        for baseline in baselines:
            print_json(baseline)
    elif baselines:
        header = ["name", "article", "frozen", "active", "description"]
        print_table(header, map(_format_baseline_row, baselines))
    else:
        print(f"{rig}: the mounted article has no baseline yet")


def _format_baseline_row(baseline: Json) -> list[str]:
    time_s = baseline["time"]
    return [
        baseline["name"],
        baseline["article"],
        "from the config" if time_s is None else format_local_time(time_s),
        "yes" if baseline["active"] else "",
        baseline["description"],
    ]


@baseline_commands.command("restore")
def restore_baseline(
    name: Annotated[str, typer.Argument(help="As `baseline list` shows it.")],
    config_file: ConfigFile = None,
    rig: RigName = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Return to another baseline of the mounted article. Any learning ends."""
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    entry = client.send_command(rig, "restore-baseline", by, comment, name=name)
    print_confirmation(entry, f"{entry['status']['baseline']} is in use", as_json)


@baseline_commands.command("add")
def add_to_baseline(
    recordings: Annotated[
        list[str] | None, typer.Argument(help="Files or directories. Default: the coming data.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="How much of the coming data. Default: learning_s.")
    ] = None,
    config_file: ConfigFile = None,
    rig: RigName = None,
    fs: SampleRate = None,
    variable: Variable = None,
    time_column: TimeColumn = None,
    channels: Channels = None,
    by: By = None,
    comment: Comment = "",
    as_json: AsJson = False,
) -> None:
    """Accept the present running, or recordings, as also healthy, as after a `change` warning.

    It is refused while there is damage, and `baseline restore` undoes it.
    """
    if recordings and seconds is not None:
        raise InputError("give either recordings or --seconds")
    client = connect_client(config_file, rig)
    rig = client.require_single_rig()
    previous = client.rigs[rig]["status"]["baseline"]
    if not previous:
        raise InputError(f"{rig} is still learning: it has no baseline to add to")
    if recordings:
        from shm_daemon.cli.offline import open_recordings, write_baseline_import

        opened = dict(open_recordings(recordings, fs, variable, time_column, channels))
        name = write_baseline_import(read_config(config_file), rig, previous, [*opened.values()])
        comment = "; ".join(filter(None, (summarize_names(list(opened)), comment)))
        entry = client.send_command(
            rig, "import-baseline", by, comment, name=name, replaces=previous
        )
        message = f"the recordings are added, and {entry['status']['baseline']} is in use"
    else:
        entry = client.send_command(
            rig, "learn", by, comment, extend=True, accept=True, duration_s=seconds
        )
        message = "adding the present running to the baseline"
    print_confirmation(entry, f"{message}; `baseline restore {previous}` undoes this", as_json)
