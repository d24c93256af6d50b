"""What `export` leaves beside its recordings, so that `analyze` judges them as the daemon did."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from shm_daemon.errors import InputError
from shm_daemon.settings import check_name

MANIFEST_NAME = "export.json"


class ExportManifest(Struct, frozen=True):
    rig: str
    article: str
    baseline: str | None = None
    """The name of a file in the same directory. None if the recordings include the learning."""

    def save(self, directory: Path) -> None:
        (directory / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def find_manifest(arguments: Iterable[str]) -> tuple[Path, ExportManifest] | None:
    """Return the first of `arguments` that is an export's directory, and its manifest."""
    for directory in map(Path, arguments):
        if (path := directory / MANIFEST_NAME).is_file():
            try:
                text = path.read_text("utf-8-sig")
                manifest = msgspec.json.decode(text, type=ExportManifest)
            except ValueError as error:
                raise InputError(f"{path} is not what `export` writes: {error}") from error
            check_name(manifest.article, "an article")
            return directory, manifest
    return None
