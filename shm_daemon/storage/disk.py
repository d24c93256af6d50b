"""File operations in a rig's directory: fsync, free space, permissions and quarantine."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

MB = 10**6
PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE = 0o700, 0o600


def sync_path(path: Path) -> None:
    """Block until the file or directory at `path` is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def evict_page_cache(path: Path) -> None:
    """Free the cached pages of a synced file that will seldom be read.

    The next write reuses them. In a virtual machine, a page that was never used costs far more.
    """
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_free_bytes(directory: Path) -> int:
    try:
        return shutil.disk_usage(directory).free
    except OSError:  # the disk was too full to create it
        return 0


def restrict_to_owner(directory: Path) -> None:
    """Remove the permissions of group and others from `directory` and its content."""
    for path in directory, *directory.rglob("*"):
        with suppress(OSError):  # such as a file system that has no permissions
            if (mode := path.lstat().st_mode) & 0o077 and (
                path == directory or not path.is_symlink()
            ):
                path.chmod(mode & 0o700)


def find_unused_path(path: Path, label: str) -> Path:
    """Return the first `PATH.LABEL-N` that does not exist."""
    candidates = (path.with_name(f"{path.name}.{label}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def quarantine_file(path: Path) -> Path:
    """Rename a damaged file to `PATH.damaged-N`; return its path, which is `path` on failure."""
    try:
        return path.rename(find_unused_path(path, "damaged"))
    except OSError:
        return path
