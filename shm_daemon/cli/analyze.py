"""`shm-daemon analyze`"""

import sys
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shm_daemon.cli.common import (
    AsJson,
    Channels,
    ConfigFile,
    SampleRate,
    TimeColumn,
    Variable,
    print_json,
    print_table,
    read_config,
    show_progress_bar,
)

if TYPE_CHECKING:
    from shm_daemon.records.results import RigStatus

commands = typer.Typer()

_MAX_TABLE_ALARMS, _MAX_TABLE_ROWS = 200, 10
_ALARM_COLUMNS = ("time", "file", "state", "level", "kind", "message")

type _Line = dict[str, Any]


@commands.command()
def analyze(
    recordings: Annotated[list[str], typer.Argument(help="Files or directories of one test.")],
    config_file: ConfigFile = None,
    rig: Annotated[
        str | None, typer.Option(help="Which of the config's rigs; without a config, a name.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a state directory for `report`."),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="Default: an exported directory's, or else the config's or a new one."),
    ] = None,
    fs: SampleRate = None,
    variable: Variable = None,
    time_column: TimeColumn = None,
    channels: Channels = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole monitor over recordings as one test, as the daemon would, learning included."""
    from shm_daemon.analyzers.detection.baseline import Baseline
    from shm_daemon.batch.analyze import DEFAULT_RIG_NAME
    from shm_daemon.batch.analyze import analyze as analyze_recordings
    from shm_daemon.batch.export_manifest import find_manifest
    from shm_daemon.cli.offline import open_any_recordings
    from shm_daemon.settings import check_name
    from shm_daemon.storage.analysis_writer import AnalysisWriter

    config = read_config(config_file) if config_file else None
    article = None
    if found := find_manifest(recordings):
        directory, manifest = found
        article = manifest.article
        baseline = baseline or (directory / manifest.baseline if manifest.baseline else None)
        rig = rig or (manifest.rig if not config or manifest.rig in config.rigs else None)
    rig = config.resolve_rig_name(rig) if config else rig or DEFAULT_RIG_NAME
    check_name(rig, "a rig")
    named = open_any_recordings(recordings, fs, variable, time_column, channels)
    opened = [replace(recording, name=name) for name, recording in named]
    summary = _Summary()
    with ExitStack() as stack:
        sample_count = sum(recording.sample_count for recording in opened)
        progress = stack.enter_context(show_progress_bar("Analyzing", sample_count))
        settings = config.rigs[rig] if config else None
        analysis = analyze_recordings(
            opened,
            settings,
            rig=rig,
            article=article,
            baseline=Baseline.load(baseline) if baseline else None,
            progress=progress,
        )
        writer = stack.enter_context(AnalysisWriter(output, rig)) if output else None
        for warning in analysis.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        for result in analysis:
            if writer:
                writer.add_result(result)
            for fields in result.record.to_output_lines():
                file = analysis.timeline.find_recording(result.time_s).name
                line = {"type": result.measurement, "time": result.time_s, "file": file} | fields
                (print_json if as_json else summary.add_line)(line)
        assert analysis.final_status
        if writer:
            writer.save_final_state(analysis.final_status, analysis.monitor.baselines)
    if not as_json:
        summary.print_tables(analysis.final_status)
        if output:
            print(f"For a report: shm-daemon report {output} --rig {rig}")


class _Summary:
    """The last lines of each type, so that a test of any length prints a few screens."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[_Line]] = {}
        self._counts: dict[str, int] = {}

    def add_line(self, line: _Line) -> None:
        line_type = line["type"]
        max_count = _MAX_TABLE_ALARMS if line_type == "alarm" else _MAX_TABLE_ROWS
        self._lines.setdefault(line_type, deque(maxlen=max_count)).append(line)
        self._counts[line_type] = self._counts.get(line_type, 0) + 1

    def print_tables(self, status: RigStatus) -> None:
        """Print a table for each type of line, the alarms last, and then the rig's `status`."""
        for line_type in sorted(self._lines, key=lambda name: name == "alarm"):
            lines, count = self._lines[line_type], self._counts[line_type]
            keys = _ALARM_COLUMNS if line_type == "alarm" else _list_scalar_keys(lines[-1])[1:]
            rows = ([_format_cell(key, line.get(key)) for key in keys] for line in lines)
            extent = f"the last {len(lines)} of {count}" if count > len(lines) else count
            print_table(keys, rows, f"{line_type} records: {extent}")
            print()
        print(f"At the end: {status.condition}: {status.reason}")


def _list_scalar_keys(line: _Line) -> list[str]:
    """Return the keys whose values fit in a table's cell."""
    return [key for key, value in line.items() if not getattr(value, "ndim", 0)]


def _format_cell(key: str, value: Any) -> str:
    if key == "time":
        return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
