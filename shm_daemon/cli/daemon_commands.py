"""What the commands to a running daemon share."""

from typing import TYPE_CHECKING, Annotated

import typer

from shm_daemon.cli.common import (
    ConfigFile,
    print_json,
    read_optional_config,
)

if TYPE_CHECKING:
    from shm_daemon.cli.http_client import DaemonClient, Json

By = Annotated[str | None, typer.Option(help="Your name, for the logbook. Default: your login.")]
Comment = Annotated[str, typer.Option("--comment", "-m", help="For the logbook.")]


def connect_client(config_file: ConfigFile, rig: str | None) -> DaemonClient:
    from shm_daemon.cli.http_client import DaemonClient

    return DaemonClient(read_optional_config(config_file), rig)


def print_confirmation(entry: Json, message: str, as_json: bool) -> None:
    """Print `message` after the rig's name, or with `as_json` the status in its `entry`."""
    if as_json:
        print_json(entry["status"])
    else:
        print(f"{entry['status']['rig']}: {message}")
