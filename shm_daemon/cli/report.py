"""`shm-daemon report`: one HTML file about an article, and its results as CSV."""

import time
from pathlib import Path
from typing import Annotated

import typer

from shm_daemon.cli.common import (
    AsJson,
    ConfigFile,
    RigName,
    print_json,
    print_table,
    read_config,
    track_progress,
)
from shm_daemon.cli.stored_results import EndTime, StartTime, parse_time_range, select_article
from shm_daemon.errors import InputError

commands = typer.Typer()


@commands.command()
def report(
    state_dir: Annotated[
        Path | None, typer.Argument(help="From `analyze -o`. Default: the config's `state_dir`.")
    ] = None,
    config_file: ConfigFile = None,
    rig: RigName = None,
    article: Annotated[
        str | None, typer.Option(help="Which rotor. Default: the last with data in the range.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The HTML file. Default: RIG.ARTICLE.html."),
    ] = None,
    csv_directory: Annotated[
        Path | None, typer.Option("--csv", help="Also export every result to this directory.")
    ] = None,
    channels: Annotated[
        list[str] | None,
        typer.Option(
            "--channel",
            help="Draw this channel's spectra; may be repeated. Default: four, the changed first.",
        ),
    ] = None,
    start: StartTime = None,
    end: EndTime = None,
    measurements: Annotated[
        list[str] | None,
        typer.Option(
            "--measurement", help="Export only this one with --csv; may be repeated. Default: all."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML file about an article. The daemon need not be running."""
    from shm_daemon.storage.queries import History, TimeRange
    from shm_daemon.storage.store import Store, get_store_path
    from shm_daemon.web.export import export_csv
    from shm_daemon.web.formatting import TimeZone
    from shm_daemon.web.report import render_report

    if output and output.is_file() and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} exists and is not an HTML file; choose another --output")
    start_s, end_s = parse_time_range(start, end)
    if measurements:
        _require_measurements(measurements, csv_directory)
    if state_dir and not config_file:
        rig = rig or _find_only_rig(state_dir)
    else:
        config = read_config(config_file)
        rig, state_dir = config.resolve_rig_name(rig), state_dir or config.state_dir
    with Store(get_store_path(state_dir, rig), read_only=True) as store:
        article = select_article(store, rig, article, start_s, end_s)
        history, status = History(store).limit_to(end_s), store.get_last_status()
        time_zone = TimeZone(time.localtime().tm_gmtoff)
        html = render_report(
            history, rig, article, status, time_zone, time.time(), channels or (), start_s
        )
        if output is None or output.is_dir():
            output = (output or Path()) / f"{rig}.{article}.html"
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, "utf-8")
        csv_paths = []
        if csv_directory:
            time_range = TimeRange(article, start_s, end_s)
            export = export_csv(history, rig, time_range, csv_directory, measurements or ())
            csv_paths = list(track_progress(export, "Writing CSV"))
    if as_json:
        files = {"report": str(output), "csv": [str(path) for path in csv_paths]}
        print_json({"rig": rig, "article": article} | files)
    else:
        sizes = ((path, f"{path.stat().st_size / 1e6:.2f} MB") for path in (output, *csv_paths))
        print_table(["written", "size"], sizes)


def _require_measurements(measurements: list[str], csv_directory: Path | None) -> None:
    """Raise `InputError` unless `measurements` exist, and there is a `csv_directory` for them."""
    from shm_daemon.analyzers.registry import get_record_types
    from shm_daemon.settings import format_suggestion

    if csv_directory is None:
        raise InputError("--measurement selects CSV files, so it needs --csv DIRECTORY")
    for name in measurements:
        if name not in (names := get_record_types()):
            raise InputError(f"there is no measurement {name!r}; {format_suggestion(name, names)}")


def _find_only_rig(state_dir: Path) -> str:
    """Return the name of the rig in `state_dir`. Raises `InputError` unless it has exactly one."""
    from shm_daemon.storage.store import list_stored_rigs

    if not (rigs := list_stored_rigs(state_dir)):
        raise InputError(f"{state_dir} holds no results; `analyze -o` writes a state directory")
    if len(rigs) > 1:
        raise InputError(f"{state_dir} has several rigs; choose with --rig: {', '.join(rigs)}")
    return rigs[0]
