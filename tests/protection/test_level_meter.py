"""The meters against NumPy, SciPy and closed-form levels."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shm_daemon.analyzers.protection import level_meter
from shm_daemon.analyzers.protection.level_meter import Level, LevelMeter, LevelMeterState

RATE_HZ, WINDOW_SAMPLES = 4096, 16384
TIMES_S = np.arange(3 * WINDOW_SAMPLES) / RATE_HZ


@pytest.fixture(autouse=True, params=["compiled", "interpreted"])
def execution_mode(request, monkeypatch):
    if request.param == "interpreted":
        kernel = np.errstate(all="ignore")(level_meter._measure_channels.__wrapped__)
        monkeypatch.setattr(level_meter, "_measure_channels", kernel)


def measure_levels(samples, block_samples=1024):
    """Return the levels [block, channel, level] and the meter."""
    samples = np.atleast_2d(samples)
    meter = LevelMeter(LevelMeterState.create(len(samples), RATE_HZ, WINDOW_SAMPLES))
    levels = []
    for start in range(0, samples.shape[1], block_samples):
        if meter.append(samples[:, start : start + block_samples]):
            meter.measure()
            levels.append(meter.levels.copy())
    return np.array(levels), meter


@pytest.mark.parametrize("frequency_hz", [5, 23.4, 101.3, 1500])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1000, 1), (0, 1e-6), (-3e8, 1e6)])
def test_rms_and_peak_of_a_sine(frequency_hz, offset, scale):
    levels, _ = measure_levels(offset + scale * np.sin(2 * np.pi * frequency_hz * TIMES_S + 1))
    assert levels[-1, 0, Level.RMS] == pytest.approx(scale / np.sqrt(2), rel=0.01)
    assert levels[-1, 0, Level.PEAK] == pytest.approx(scale, rel=0.02)
    assert levels[:, 0, Level.PEAK].max() < 1.02 * scale


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int32])
@pytest.mark.parametrize("order", ["C", "F"])
def test_rms_of_noise_equals_the_standard_deviation_of_the_last_window(dtype, order):
    samples = np.random.default_rng(0).normal(200, 50, (9, len(TIMES_S))).astype(dtype, order=order)
    levels, _ = measure_levels(samples, 1000)
    expected = samples[:, -WINDOW_SAMPLES:].std(axis=1, dtype=float)
    np.testing.assert_allclose(levels[-1, :, Level.RMS], expected, rtol=0.005)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 30_000))
def test_state_does_not_depend_on_the_block_length(block_samples):
    samples = np.random.default_rng(0).normal(size=(2, 2 * WINDOW_SAMPLES))
    samples[0, 9000], samples[1, 20_000:] = np.nan, 30 * samples[1, 20_000:]
    expected_levels, expected = measure_levels(samples)
    levels, actual = measure_levels(samples, max(block_samples, 20))
    np.testing.assert_array_equal(actual.state.history, expected.state.history)
    peaks = slice(Level.RISE)
    np.testing.assert_array_equal(levels.max(0)[:, peaks], expected_levels.max(0)[:, peaks])


@pytest.mark.parametrize("invalid", [np.nan, np.inf, -1e30])
def test_invalid_samples_are_skipped(invalid):
    rng = np.random.default_rng(0)
    samples = np.where(rng.random(len(TIMES_S)) < 0.3, invalid, rng.normal(5, 2, len(TIMES_S)))
    assert measure_levels(samples)[0][-1, 0, Level.RMS] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("amplitude", [2, 4, 8])
def test_declipped_rms_recovers_the_level_of_a_clipped_sine(amplitude):
    levels, _ = measure_levels(np.clip(amplitude * np.sin(2 * np.pi * 163.7 * TIMES_S), -1, 1))
    assert levels[-1, 0, Level.RMS] < 1
    assert levels[-1, 0, Level.DECLIPPED_RMS] == pytest.approx(amplitude / np.sqrt(2), rel=0.2)


def test_rms_returns_to_its_exact_level_after_a_huge_event():
    samples = np.random.default_rng(0).normal(size=len(TIMES_S))
    samples[4000:5000] *= 1e9
    assert measure_levels(samples)[0][-1, 0, Level.RMS] == pytest.approx(1, rel=0.02)
