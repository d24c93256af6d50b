"""Writing a recording in the native format, npz."""

import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from shm_daemon.common.atomic_file import open_atomic
from shm_daemon.recordings.npz import FORMAT_VERSION, GAPLESS_VERSION, VERIFY_COMMENT
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording, save_arrival_recording
from shm_daemon.records.arrays import Array

_BLOCK_SAMPLES = 4000
"""With a power of two, all rows map to the same cache sets, and transposing is 7 times slower."""


def write_recording(
    path: Path | str,
    samples: ArrayLike,
    sample_rate_hz: float,
    channels: Sequence[str],
    rpm: ArrayLike | None = None,
    start_s: float | None = None,
) -> None:
    """Write `samples` [sample, channel] to `path` as npz.

    `rpm` is one value, or one per sample. `start_s` is the first sample's epoch time.
    """
    recording = Recording.from_arrays(samples, sample_rate_hz, channels, rpm)
    save_recording(path, replace(recording, start_s=start_s))


def save_recording(path: Path | str, recording: Recording, *, verify_on_read: bool = False) -> None:
    """Write `recording` to `path` as npz, atomically and in bounded memory."""
    metadata = {
        "version": FORMAT_VERSION if recording.gaps else GAPLESS_VERSION,
        "fs": recording.sample_rate_hz,
        "channels": recording.channels,
        "rpm": None if callable(recording.rpm) else recording.rpm,
        "start_s": recording.start_s,
        "gaps": recording.gaps or None,
    }
    sample_count = recording.sample_count
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = VERIFY_COMMENT if verify_on_read else b""
        for name, value in metadata.items():
            if value is not None:
                with archive.open(f"{name}.npy", "w") as member:
                    npy.write_array(member, np.asarray(value))
        blocks = replace(recording, rpm=None).read_blocks(_BLOCK_SAMPLES)
        _write_member(archive, "samples", sample_count, (block.samples.T for block in blocks))
        if callable(recording.rpm):
            _write_member(archive, "rpm", sample_count, recording.rpm(_BLOCK_SAMPLES))


def save_any_recording(path: Path, recording: Recording | ArrivalRecording) -> None:
    """Write a waveform, whose checksum is then verified when it is read, or tip timing."""
    if isinstance(recording, Recording):
        save_recording(path, recording, verify_on_read=True)
    else:
        save_arrival_recording(path, recording)


def _write_member(
    archive: zipfile.ZipFile, name: str, sample_count: int, chunks: Iterable[Array]
) -> None:
    """Stream `chunks`, which have time on the first axis, into `archive` as the array `name`."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        for index, chunk in enumerate(chunks):
            if index == 0:
                dtype, shape = chunk.dtype, (sample_count, *chunk.shape[1:])
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
            member.write(chunk.astype(dtype, casting="same_kind", copy=False).tobytes())
