"""Conversion of interleaved samples, [sample, channel] in memory, to one row per channel."""

import numpy as np

from shm_daemon.common.jit import jit_no_alloc
from shm_daemon.dsp.fft.simd import LANES, transpose_tile
from shm_daemon.records.arrays import Array

_BLOCK_SAMPLES = 64
"""Cache blocking: all channels of this many samples are copied before the next samples."""
_MIN_DEINTERLEAVED_SAMPLES = 1024
_SIMD_DTYPES = np.dtype(np.float32), np.dtype(np.int16)


def deinterleave_samples(samples: Array) -> Array:
    """Return a large block [channel, sample] in C order, so that its readers need not transpose it.

    A small one is returned as it is, since joining several first is quicker.
    """
    if samples.shape[1] < _MIN_DEINTERLEAVED_SAMPLES:
        return samples
    out = np.empty(samples.shape, np.result_type(np.float32, samples.dtype))
    concatenate_samples([samples], out)
    return out


def concatenate_samples(chunks: list[Array], out: Array) -> None:
    """Concatenate `chunks` [channel, sample] along the sample axis into `out`.

    NumPy is slow for interleaved (Fortran-order) chunks, so those use a SIMD transpose if they are
    float32 or int16 with at least 8 channels, and `out` is C-contiguous float32.
    """
    can_use_simd = out.dtype == np.float32 and out.flags.c_contiguous and len(out) >= LANES
    if not (can_use_simd and all(c.flags.f_contiguous and c.dtype in _SIMD_DTYPES for c in chunks)):
        np.concatenate(chunks, axis=1, out=out, casting="unsafe")
        return
    assert {len(chunk) for chunk in chunks} == {len(out)}
    assert sum(chunk.shape[1] for chunk in chunks) == out.shape[1]
    start = 0
    for frames in (chunk.T for chunk in chunks):
        if len(frames) < LANES:
            out[:, start : start + len(frames)] = frames.T
        else:
            frames.flags.writeable = False  # Numba would compile again for a writable array
            _transpose_frames(frames, out, start)
        start += len(frames)


@jit_no_alloc
def _transpose_frames(frames: Array, out: Array, start: int) -> None:
    """Copy `frames` [sample, channel] to `out` [channel, sample], from sample `start` of `out`.

    Both dimensions of `frames` are at least 8. The last tile in each overlaps the previous one.
    """
    sample_count, channel_count = frames.shape
    source_stride, target_stride = frames.strides[0], out.strides[0]
    source, target = np.intp(frames.ctypes.data), np.intp(out.ctypes.data) + start * out.itemsize
    for block_start in range(0, sample_count, _BLOCK_SAMPLES):
        block_end = min(block_start + _BLOCK_SAMPLES, sample_count)
        for tile_channel in range(0, channel_count, LANES):
            channel = min(tile_channel, channel_count - LANES)
            for tile_sample in range(block_start, block_end, LANES):
                sample = min(tile_sample, sample_count - LANES)
                transpose_tile(
                    frames.dtype,
                    source + sample * source_stride + channel * frames.itemsize,
                    source_stride,
                    target + channel * target_stride + sample * out.itemsize,
                    target_stride,
                )
