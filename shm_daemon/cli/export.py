"""`shm-daemon export`: a range of a rig's raw signal as recordings."""

import math
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shm_daemon.cli.common import (
    AsJson,
    ConfigFile,
    RigName,
    format_local_time,
    print_json,
    print_table,
    read_config,
    track_progress,
)
from shm_daemon.cli.stored_results import EndTime, StartTime, parse_time_range, select_article
from shm_daemon.common.channel_names import summarize_names
from shm_daemon.errors import InputError

if TYPE_CHECKING:
    from shm_daemon.service.export import SignalCollector, SignalRange

commands = typer.Typer()

_MAX_TABLE_ROWS = 20


@commands.command()
def export(
    config_file: ConfigFile = None,
    rig: RigName = None,
    article: Annotated[
        str | None, typer.Option(help="Which rotor. Default: the last with data in the range.")
    ] = None,
    start: StartTime = None,
    end: EndTime = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new or empty directory. Default: RIG.ARTICLE."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the raw signal that is kept as recordings, for `analyze` or another program.

    The most recent signal is complete. Before it there are captures, dwells and some cycles. The
    daemon need not be running.
    """
    from shm_daemon.batch.export_manifest import ExportManifest
    from shm_daemon.service import export_range
    from shm_daemon.service.export import SignalCollector
    from shm_daemon.storage.baselines import BASELINE_DIRECTORY_NAME
    from shm_daemon.storage.store import Store, get_store_path

    start_s, end_s = parse_time_range(start, end)
    config = read_config(config_file)
    rig = config.resolve_rig_name(rig)
    store_path = get_store_path(config.state_dir, rig)
    collector = SignalCollector(store_path.parent, config.rigs[rig])
    with Store(store_path, read_only=True) as store:
        periods = export_range.read_periods(store)
        names = [period.article for period in export_range.select_periods(periods, start_s, end_s)]
        if article or not names:
            article = select_article(store, rig, article, start_s, end_s)
        else:
            article = names[-1]
            if (start or end) and (others := sorted(set(names) - {article})):
                collector.warnings.append(f"left out {summarize_names(others)}; see --article")
        output = output or Path(f"{rig}.{article}")
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise InputError(f"{output} exists and is not empty; choose another --output")
        ranges = list(export_range.make_signal_ranges(store, periods, article, start_s, end_s))
        if not (files := _write_recordings(collector, ranges, output)):
            output.rmdir()
            raise InputError(
                f"{rig} has kept no signal of {article} in this range; without --from and --to, "
                "all that is kept is exported"
            )
        first_s = files[0]["start"]
        is_relearned = not collector.is_thinned and export_range.includes_learning(
            store, periods, article, first_s
        )
    baselines = export_range.list_baseline_names(periods, article, max(first_s, start_s), end_s)
    for name in baselines[is_relearned:]:
        shutil.copy(store_path.with_name(BASELINE_DIRECTORY_NAME) / name, output)
    if len(baselines) > 1:
        collector.warnings.append(
            f"the baseline changed within this range, to {summarize_names(baselines[1:])}; "
            "`analyze` uses the first, unless it is given another with --baseline"
        )
    ExportManifest(rig, article, None if is_relearned else next(iter(baselines), None)).save(output)
    for warning in collector.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        for file in files:
            print_json(file)
        return
    _print_files(files, f"{rig}, {article}")
    if collector.is_thinned:
        print("\nThe older part is thinned: it holds only captures, dwells and some cycles.")
    options = f"-c {config_file or 'config.yaml'} --rig {rig}"
    print(f"\nTo analyze it: shm-daemon analyze {output} {options}")


def _write_recordings(
    collector: SignalCollector, ranges: list[SignalRange], directory: Path
) -> list[dict[str, Any]]:
    """Write the recordings to `directory`; return each one's file, start and end, by time."""
    from tempfile import TemporaryFile

    from shm_daemon.recordings.writing import save_any_recording

    directory.mkdir(parents=True, exist_ok=True)
    files: list[dict[str, Any]] = []
    with TemporaryFile(dir=directory) as spool:
        recordings = (r for part in ranges for r in collector.collect_recordings(part, spool))
        for recording in track_progress(recordings, "Exporting"):
            start_s = recording.start_s or 0.0
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(math.floor(start_s)))
            path = directory / f"{stamp}-{len(files) + 1}.npz"
            try:
                save_any_recording(path, recording)
            except InputError as error:  # a damaged excerpt, or one that was thinned meanwhile
                collector.warnings.append(f"left out {error}")
                continue
            files.append(
                {"file": str(path), "start": start_s, "end": start_s + recording.duration_s}
            )
    return sorted(files, key=lambda file: file["start"])


def _print_files(files: list[dict[str, Any]], subject: str) -> None:
    total_s = sum(file["end"] - file["start"] for file in files)
    total_mb = sum(Path(file["file"]).stat().st_size for file in files) / 1e6
    title = f"{subject}: {total_s:,.0f} s, {total_mb:,.1f} MB"
    if len(files) > _MAX_TABLE_ROWS:
        title += f"; the last {_MAX_TABLE_ROWS} of {len(files)} files"
    rows = (
        (file["file"], format_local_time(file["start"]), f"{file['end'] - file['start']:,.1f} s")
        for file in files[-_MAX_TABLE_ROWS:]
    )
    print_table(["written", "from", "duration"], rows, title)
