"""The files that a rig's config names, loaded for a monitor that reads none itself."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.config.rig import RigSettings

if TYPE_CHECKING:
    from shm_daemon.analyzers.damage.library import Library
    from shm_daemon.analyzers.mistuning.model import MistuningModel


@dataclass(frozen=True)
class ModelArtifacts:
    baseline: Baseline | None = None
    library: Library | None = None
    blisk_model: MistuningModel | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """Of the files above, by field name."""
    record_samples: Mapping[str, int] = field(default_factory=dict)
    """By channel: the length of a gapless run, where it is known in advance."""


def load_artifacts(config: RigSettings) -> ModelArtifacts:
    """Load the baseline, damage library and mistuning model. Raises `InputError` for a bad one."""
    from shm_daemon.analyzers.damage.library import Library
    from shm_daemon.analyzers.mistuning.model import load_model
    from shm_daemon.config.model import RigConfig

    baseline_path = config.baseline if isinstance(config, RigConfig) else None
    paths = {
        "baseline": baseline_path,
        "library": config.damage.library,
        "blisk_model": config.mistuning.model if config.mistuning else None,
    }
    library = None
    if config.damage.library:
        library = Library.load(config.damage.library).map_channels(config.damage.channels)
    if library and config.damage.critical:
        library.match_labels(config.damage.critical)  # rejects a mistyped class now, not mid-test
    return ModelArtifacts(
        Baseline.load(baseline_path) if baseline_path else None,
        library,
        load_model(config.mistuning) if config.mistuning else None,
        {name: _compute_digest(path) for name, path in paths.items() if path},
    )


def _compute_digest(path: Path) -> str:
    """Return the hash of a file, or of the files in a directory."""
    digest = hashlib.blake2s()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()
