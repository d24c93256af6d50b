"""The level meter's passes over the samples of a frame.

Each is given twice. NumPy's protects a rig until the meter is compiled, and kernels use the loop,
which allocates nothing.
"""

import numpy as np

from shm_daemon.common.jit import jit_alternative
from shm_daemon.records.arrays import Array

MAX_DEVIATION = 1e15
"""Squares of larger values would overflow a single-precision sum."""

type FrameSums = tuple[float, float, float, float, float, bool]


def copy_samples(source: Array, target: Array) -> None:
    """Copy `source` to the start of `target`."""
    target[: len(source)] = source


@jit_alternative(copy_samples)
def _copy_samples_in_loop(source: Array, target: Array) -> None:
    for n in range(len(source)):
        target[n] = source[n]


def centre_frame(frame: Array, centre: np.float32) -> FrameSums:
    """Subtract `centre` from `frame` in place, and set its invalid samples to 0.

    Return the sum, the sum of squares, the number of valid samples, the largest swing up and down
    (each 0 or more), and whether all samples are equal.
    """
    frame -= centre
    is_valid = np.abs(frame) < MAX_DEVIATION
    frame[~is_valid] = 0.0
    high, low = float(frame.max()), float(frame.min())
    sums = float(frame.sum()), float(frame @ frame), float(np.count_nonzero(is_valid))
    return *sums, max(high, 0.0), max(-low, 0.0), high == low


@jit_alternative(centre_frame)
def _centre_frame_in_loop(frame: Array, centre: np.float32) -> FrameSums:
    """Only integer comparisons vectorise, so the extremes come from the bit patterns.

    As signed integers, the largest positive float has the largest bits; as unsigned integers, the
    most negative has.
    """
    total = squares = valid_count = np.float32(0)
    max_signed, min_signed, max_unsigned = np.int32(-(2**31)), np.int32(2**31 - 1), np.uint32(0)
    for n in range(len(frame)):
        deviation = frame[n] - centre
        is_valid = abs(deviation) < np.float32(MAX_DEVIATION)
        deviation = frame[n] = deviation if is_valid else np.float32(0)
        total += deviation
        squares += deviation * deviation
        valid_count += np.float32(1) if is_valid else np.float32(0)
        bits = np.float32(deviation).view(np.int32)
        max_signed, min_signed = max(max_signed, bits), min(min_signed, bits)
        max_unsigned = max(max_unsigned, np.uint32(bits))
    swing_up = max(np.float64(np.int32(max_signed).view(np.float32)), 0.0)
    swing_down = max(-np.float64(np.uint32(max_unsigned).view(np.float32)), 0.0)
    sums = np.float64(total), np.float64(squares), np.float64(valid_count)
    return sums[0], sums[1], sums[2], swing_up, swing_down, max_signed == min_signed


def count_rail_samples(frame: Array, upper: np.float32, lower: np.float32) -> tuple[int, int]:
    """Return how many samples are at least `upper`, and how many at most `lower`."""
    return int(np.count_nonzero(frame >= upper)), int(np.count_nonzero(frame <= lower))


@jit_alternative(count_rail_samples)
def _count_rail_samples_in_loop(
    frame: Array, upper: np.float32, lower: np.float32
) -> tuple[int, int]:
    upper_count = lower_count = 0
    for n in range(len(frame)):
        upper_count += frame[n] >= upper
        lower_count += frame[n] <= lower
    return upper_count, lower_count
