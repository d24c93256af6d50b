"""Compiles the kernels, or loads them from the cache, by running them on synthetic signals.

As a program, it is the `compile_helper`.
"""

import gc
import time

import numpy as np

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.modes.spectrum import add_cospectra
from shm_daemon.analyzers.modes.warm_up import compile_modal_kernels
from shm_daemon.analyzers.protection.level_meter import LevelMeter, LevelMeterState
from shm_daemon.common.compile_helper import compile_helper
from shm_daemon.common.jit import avoid_compilation
from shm_daemon.config.rig import RigSettings
from shm_daemon.dsp.envelope import compute_envelope_spectrum
from shm_daemon.dsp.fft.deinterleave import concatenate_samples
from shm_daemon.dsp.float32 import convert_to_float32
from shm_daemon.dsp.frequency_bands import make_frequency_bands
from shm_daemon.dsp.orders import compute_order_vectors
from shm_daemon.dsp.polynomial_fit import make_knots
from shm_daemon.dsp.quality.linear_prediction import AR_ORDER, fit_predictors
from shm_daemon.dsp.quality.offset_step import detect_offset_step
from shm_daemon.dsp.quality.screening import compute_statistics
from shm_daemon.dsp.quality.splices import find_splice_period
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.records.arrays import Array
from shm_daemon.records.inputs import Block

_RATE_HZ, _WINDOW_SAMPLES = 128.0, 1024
_WARM_UP_DELAY_S = 0.5
"""The first stop request and the first window should not share the GIL with the warm-up."""


def compile_kernels() -> None:
    """Make every kernel ready before a window needs it."""
    _compile_level_meter()
    time.sleep(_WARM_UP_DELAY_S)
    compile_helper.wait_for_exit()  # waiting for its locks would keep this process's compiler busy
    _compile_independent_kernels()
    _compile_monitor_kernels()
    _compile_level_meter()


def _make_noise(channel_count: int, sample_count: int) -> Array:
    return np.random.default_rng(0).standard_normal((channel_count, sample_count), np.float32)


def _compile_level_meter() -> None:
    meter = LevelMeter(LevelMeterState.create(1, _RATE_HZ, _WINDOW_SAMPLES))
    meter.append(_make_noise(1, meter.state.frame_samples))
    meter.measure()


def _compile_independent_kernels() -> None:
    """Compile about half of the kernels that a first window needs.

    The process that has started the helper compiles Welch's method and the rest meanwhile.
    """
    signals = convert_to_float32(_make_noise(1, sample_count := 8 * _WINDOW_SAMPLES))
    taps, _ = fit_predictors(np.ones((1, 65)), np.zeros((1, AR_ORDER + 1)))
    means = compute_statistics(signals, taps).mean
    compute_order_vectors(signals, means, np.ones(1), make_knots(sample_count) / 100, True)
    compute_envelope_spectrum(signals, _WINDOW_SAMPLES // 2 + 1)
    find_splice_period(list(signals.samples), taps)
    add_cospectra(signals.samples, 128, np.zeros((1, 65), np.float32))
    make_frequency_bands(65, 1.0).compute_log_psd(np.ones((1, 65)))


def _compile_monitor_kernels() -> None:
    """Learn a baseline, and find damage."""
    count, damaged_count = 24 * _WINDOW_SAMPLES, 3 * _WINDOW_SAMPLES
    samples = _make_noise(3, count)
    samples[:2, -damaged_count:] += 5 * np.sin(1.7 * np.arange(damaged_count))
    shaft_hz = np.interp(np.arange(count), [0, _WINDOW_SAMPLES], [8, 10])  # a ramp, for its kernel
    samples[2] = np.sin(2 * np.pi * np.cumsum(shaft_hz) / _RATE_HZ)
    monitor = RigMonitor("warm-up", RigSettings(learning_s=160), ModelArtifacts())
    monitor.feed(Block("", ("a", "b", "tach"), samples, _RATE_HZ, 0.0))
    detect_offset_step(samples[0] + np.repeat(np.array([0, 20], np.float32), count // 2))
    for dtype in np.float32, np.int16:
        concatenate_samples([np.zeros((8, 8), dtype, order="F")], np.empty((8, 8), np.float32))
    compile_modal_kernels()


if __name__ == "__main__":
    gc.disable()  # the compiler's garbage is small, and collecting it costs 8% of the time
    with avoid_compilation():  # the level meter is last, since it can be interpreted
        _compile_independent_kernels()
        _compile_monitor_kernels()
    _compile_level_meter()
