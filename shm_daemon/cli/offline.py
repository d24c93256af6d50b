"""What the commands on recordings share: a rig's settings, and the opened files."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shm_daemon.cli.common import read_config, show_progress_bar
from shm_daemon.config.rig import RigSettings
from shm_daemon.errors import InputError
from shm_daemon.recordings.reading import find_recordings, open_any_recording, open_recording
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording
from shm_daemon.records.inputs import IMPORT_SUFFIX
from shm_daemon.storage.baselines import BASELINE_DIRECTORY_NAME, BaselineDirectory

if TYPE_CHECKING:
    from shm_daemon.config.model import Config


def load_rig_settings(config_file: Path | None, rig: str | None) -> RigSettings | None:
    """Return the settings of `rig`, or of the only rig, in `config_file`; None without a file."""
    if config_file is None:
        if rig:
            raise InputError("--rig names a rig of a config; give that with --config")
        return None
    return read_config(config_file).get_rig(rig)


def write_baseline_import(
    config: Config, rig: str, baseline_name: str, recordings: Sequence[Recording]
) -> str:
    """Add `recordings` to `rig`'s stored baseline, as a new file beside it; return that name."""
    from shm_daemon.batch.learn import learn  # imports Numba

    archive = BaselineDirectory(config.state_dir / rig / BASELINE_DIRECTORY_NAME)
    extended, name = archive[baseline_name], uuid.uuid4().hex + IMPORT_SUFFIX
    with show_progress_bar("Learning", sum(r.sample_count for r in recordings)) as progress:
        archive[name] = learn(
            recordings, config.get_rig(rig), extending=extended, accept=True, progress=progress
        )
    archive.flush()
    return name


def open_recordings(
    paths: Sequence[str],
    sample_rate_hz: float | None,
    variable: str | None,
    time_column: str | None = None,
    channels: str | None = None,
) -> Iterator[tuple[str, Recording]]:
    """Yield the name and recording of each file in `paths`."""
    return _open_files(open_recording, paths, sample_rate_hz, variable, time_column, channels)


def open_any_recordings(
    paths: Sequence[str],
    sample_rate_hz: float | None,
    variable: str | None,
    time_column: str | None = None,
    channels: str | None = None,
) -> Iterator[tuple[str, Recording | ArrivalRecording]]:
    """Like `open_recordings`, for a command that also takes tip timing."""
    return _open_files(open_any_recording, paths, sample_rate_hz, variable, time_column, channels)


def _open_files[R](
    open_file: Callable[..., R],
    paths: Sequence[str],
    sample_rate_hz: float | None,
    variable: str | None,
    time_column: str | None,
    channels: str | None,
) -> Iterator[tuple[str, R]]:
    """Yield each file's name, and the file as opened. A file argument keeps its spelling."""
    for argument in paths:
        for path in find_recordings([argument]):
            recording = open_file(
                path,
                sample_rate_hz=sample_rate_hz,
                variable=variable,
                time_column=time_column,
                channels=channels,
            )
            yield argument if path == Path(argument) else str(path), recording
