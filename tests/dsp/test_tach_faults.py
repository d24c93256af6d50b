"""A faulty tach gives the true speed and angle, or else a fault and no speed."""

from dataclasses import dataclass

import numpy as np
import pytest

from shm_daemon.common.serialization import pack, unpack
from shm_daemon.dsp.polynomial_fit import interpolate_knots
from shm_daemon.dsp.settings import SpeedSettings
from shm_daemon.dsp.speed import SpeedEstimator, SpeedState
from shm_daemon.records.faults import FaultCode
from shm_daemon.records.signals import Window

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WINDOW_LENGTH, WINDOW_COUNT = 8192, 3
TRIAL_COUNT = 100


@dataclass
class Rig:
    """A shaft whose keyphasor mark begins at angle 0."""

    rng: np.random.Generator
    rate_hz: float
    angle_rev: np.ndarray
    duty: float
    rise_samples: float

    @classmethod
    def draw(cls, seed, shaft_hz=None, max_duty=0.42):
        rng = np.random.default_rng(seed)
        period = np.exp(rng.uniform(np.log(18), np.log(250)))
        ramp = 0 if shaft_hz else rng.choice([0, 0, rng.uniform(-0.15, 0.15)])
        steps_rev = np.linspace(1, 1 + ramp, WINDOW_COUNT * WINDOW_LENGTH) / period
        rate_hz = period * (shaft_hz or rng.uniform(15, 300))
        duty = rng.uniform(min(3 / period, 0.9 * max_duty), max_duty)
        return cls(rng, rate_hz, rng.random() + np.cumsum(steps_rev), duty, rng.choice([1e-6, 2]))

    @property
    def times_s(self):
        return np.arange(len(self.angle_rev)) / self.rate_hz

    def make_pulses(self, position_rev=0.0, missed_fraction=0.0, duty=None):
        """Return pulses from 0 to 1 for a mark that begins at `position_rev`."""
        half_width = (duty or self.duty) / 2
        revolutions, fractions = np.divmod(self.angle_rev - position_rev - half_width + 1.5, 1)
        depth_samples = (half_width - np.abs(fractions - 0.5)) / np.gradient(self.angle_rev)
        is_present = self.rng.random(int(revolutions[-1]) + 1) >= missed_fraction
        pulses = np.clip(0.5 + depth_samples / self.rise_samples, 0, 1)
        return pulses * is_present[revolutions.astype(int)]

    def make_hum(self, mains_hz, max_distortion=0.25):
        cycles = mains_hz * self.rng.uniform(0.996, 1.004) * self.times_s + self.rng.random()
        amplitudes = [1, *self.rng.uniform(0, max_distortion, 4) / [2, 1, 4, 2]]
        return sum(
            amplitude * np.sin(2 * np.pi * (harmonic * cycles + self.rng.random()))
            for harmonic, amplitude in enumerate(amplitudes, 1)
        )

    def make_vibration(self):
        """Return [channel, sample]: noise, and lines at 1X and 2X."""
        angles = 2 * np.pi * (self.angle_rev + self.rng.random((2, 1)))
        lines = np.cos(angles) + self.rng.uniform(0, 0.7) * np.cos(2 * angles)
        return lines + self.rng.normal(0, self.rng.uniform(0.1, 2), lines.shape)

    def measure(self, tach, vibration=None):
        """Return each window's tach fault or None. Assert that any speed and angle are true."""
        tach = tach + self.rng.normal(0, 0.005, len(tach))
        tach = self.rng.uniform(-10, 10) + self.rng.uniform(1, 24) * tach
        vibration = self.make_vibration() if vibration is None else vibration
        samples, state, faults = np.vstack([vibration, tach]).astype(np.float32), SpeedState(), []
        for start in range(0, len(tach), WINDOW_LENGTH):
            span = slice(start, start + WINDOW_LENGTH)
            channels = tuple(map(str, range(len(samples))))
            window = Window("", channels, samples[:, span], self.rate_hz, 0.0, None, start > 0)
            estimate = SpeedEstimator(SpeedSettings(), state).estimate(window, samples[-1, span], 1)
            state = unpack(pack(state), SpeedState)
            faults.append(estimate.tach_fault)
            if estimate.tach_fault:
                assert (estimate.speed.rpm, estimate.angle_rev) == (None, None)
                continue
            step_rev = np.diff(self.angle_rev[span]).mean()
            assert estimate.speed.rpm == pytest.approx(60 * self.rate_hz * step_rev, rel=2e-3)
            errors = interpolate_knots(estimate.angle_rev, WINDOW_LENGTH) - self.angle_rev[span]
            assert np.abs((errors + 0.5) % 1 - 0.5).mean() < 0.01 + 0.6 * step_rev
        return faults


def make_intact_tach(rig):
    return rig.make_pulses()


def make_inverted_tach(rig):
    return -rig.make_pulses()


def make_tach_with_missed_pulses(rig):
    return rig.rng.choice([-1, 1]) * rig.make_pulses(missed_fraction=rig.rng.uniform(0.05, 0.4))


def make_tach_with_few_pulses(rig):
    """About 16 pulses remain in a window. A few would resemble those of a slow shaft."""
    max_fraction = 1 - 16 * WINDOW_COUNT / rig.angle_rev[-1]
    return rig.make_pulses(missed_fraction=rig.rng.uniform(0.4, max(max_fraction, 0.4)))


def add_spikes(rig, tach, indices, heights):
    for offset in range(rig.rng.integers(1, 3)):
        tach[indices.astype(int) - offset] += heights
    return tach


def make_tach_with_periodic_spikes(rig):
    spacing = rig.rng.uniform(8, 50) / np.diff(rig.angle_rev).mean()
    indices = np.arange(rig.rng.uniform(0, spacing), len(rig.angle_rev), spacing)
    height = rig.rng.choice([-1, 1]) * rig.rng.uniform(1, 30)
    return add_spikes(rig, rig.make_pulses(), indices, height)


def make_tach_with_random_spikes(rig):
    count = int(rig.rng.uniform(0, 0.15) * rig.angle_rev[-1])
    indices = rig.rng.integers(len(rig.angle_rev), size=count)
    return add_spikes(rig, rig.make_pulses(), indices, rig.rng.uniform(-15, 15, count))


def make_tach_with_spurious_and_missed_pulses(rig):
    tach = rig.make_pulses(missed_fraction=rig.rng.uniform(0, 0.5))
    tach[rig.rng.integers(len(tach), size=int(rig.rng.uniform(0, 1.5) * rig.angle_rev[-1]))] = 1
    return tach


def make_tach_with_added_hum(rig):
    return rig.make_pulses() + rig.rng.uniform(0, 0.12) * rig.make_hum(rig.rng.choice([50, 60]))


def make_tach_inverted_midway(rig):
    tach = rig.make_pulses()
    inverted = tach[rig.rng.integers(len(tach)) :]
    inverted[:] = 1 - inverted
    return tach


def make_tach_with_second_mark(rig):
    """The marks do not merge, and sampling can tell that they are not opposite."""
    step_rev = np.diff(rig.angle_rev).max()
    duty = min(rig.duty, max(0.1, 2 * step_rev))
    distance_rev = rig.rng.uniform(duty + 0.02 + 2 * step_rev, 0.495 - 0.7 * step_rev)
    position_rev = rig.rng.choice([-1, 1]) * max(distance_rev, 0.12)
    missed_fraction = rig.rng.choice([0, 0, rig.rng.uniform(0, 0.6)])
    return rig.make_pulses(duty=duty) + rig.make_pulses(position_rev, missed_fraction, duty)


def make_tach_with_wider_opposite_mark(rig):
    step_rev = np.diff(rig.angle_rev).max()
    return rig.make_pulses(duty=2 * step_rev) + rig.make_pulses(0.5, duty=0.02 + 4 * step_rev)


MIN_MEASURED_FRACTIONS = {
    make_intact_tach: 1,
    make_inverted_tach: 1,
    make_tach_with_added_hum: 1,
    make_tach_with_missed_pulses: 0.9,
    make_tach_with_periodic_spikes: 0.9,
    make_tach_with_random_spikes: 0.9,
    make_tach_inverted_midway: 0.6,
    make_tach_with_few_pulses: 0,
    make_tach_with_spurious_and_missed_pulses: 0,
    make_tach_with_second_mark: 0,
    make_tach_with_wider_opposite_mark: 0,
}
"""Of the windows. The others must have a fault."""


@pytest.mark.parametrize("make_tach", MIN_MEASURED_FRACTIONS)
def test_speed_and_angle_are_true_unless_there_is_a_fault(make_tach):
    rigs = map(Rig.draw, range(TRIAL_COUNT))
    faults = [fault for rig in rigs for fault in rig.measure(make_tach(rig))]
    assert faults.count(None) >= MIN_MEASURED_FRACTIONS[make_tach] * len(faults)


@pytest.mark.parametrize("duty", [0.45, 0.49, 0.5])
def test_pulse_that_is_high_for_up_to_half_a_revolution_keeps_its_rising_edge(duty):
    for rig in map(Rig.draw, range(TRIAL_COUNT // 2)):
        assert rig.measure(rig.make_pulses(duty=duty)) == [None] * WINDOW_COUNT


def test_bipolar_pulse_keeps_its_rising_zero_crossing():
    for rig in map(Rig.draw, range(TRIAL_COUNT // 2)):
        position = ((rig.angle_rev + 0.5) % 1 - 0.5) / 0.08
        assert rig.measure(position * np.exp(-(position**2))) == [None] * WINDOW_COUNT


def test_identical_opposite_mark_that_appears_while_running_is_a_fault():
    for seed in range(TRIAL_COUNT // 2):
        rig = Rig.draw(seed, shaft_hz=77.0, max_duty=0.2)
        onset = rig.rng.integers(WINDOW_LENGTH, 2 * WINDOW_LENGTH - 1000)
        tach = rig.make_pulses()
        tach[onset:] += rig.make_pulses(0.5)[onset:]
        assert [bool(fault) for fault in rig.measure(tach)] == [False, True, True]


@pytest.mark.parametrize("hum_amplitude", [0, 0.05])
def test_spike_each_second_on_unplugged_tach_is_a_fault(hum_amplitude):
    for seed in range(TRIAL_COUNT // 4):
        rig = Rig.draw(seed, shaft_hz=37.0)
        indices = np.arange(100, len(rig.angle_rev), rig.rate_hz)
        assert all(rig.measure(add_spikes(rig, hum_amplitude * rig.make_hum(50), indices, 1)))


def test_slow_shaft_is_measured_despite_slight_hum():
    rig = Rig.draw(0, shaft_hz=37.0)
    rig.angle_rev = np.arange(len(rig.angle_rev)) * 2.5 / WINDOW_LENGTH + 0.9
    tach = rig.make_pulses(duty=0.01) + 0.05 * rig.make_hum(50)
    assert rig.measure(tach) == [None] * WINDOW_COUNT


@pytest.mark.parametrize("mains_hz", [50, 60, 100, 150])
@pytest.mark.parametrize("vibration_hum", [0, 0.4])
def test_hum_on_unplugged_tach_is_a_fault(mains_hz, vibration_hum):
    for seed in range(TRIAL_COUNT // 4):
        rng = np.random.default_rng([seed, 1])
        slip = rng.uniform(0.012, 0.05) if seed % 2 else rng.uniform(-1.9, 0.8)
        rig = Rig.draw(seed, shaft_hz=mains_hz * (1 - slip))
        hum = rig.make_hum(mains_hz)
        tach = hum + rig.rng.normal(0, rig.rng.uniform(0, 0.08), len(hum))
        faults = rig.measure(tach, rig.make_vibration() + vibration_hum * hum)
        assert all(faults)
        assert FaultCode.TACH_HUM in faults


def test_tach_that_is_unplugged_while_running_is_a_fault_at_any_hum_level():
    for seed in range(TRIAL_COUNT):
        rig = Rig.draw(seed, shaft_hz=np.random.default_rng([seed, 1]).uniform(30, 49.4))
        onset = rig.rng.integers(WINDOW_LENGTH, 2 * WINDOW_LENGTH - 1500)
        tach = rig.make_pulses()
        tach[onset:] = 10 ** rig.rng.uniform(-2, 0.5) * rig.make_hum(50)[onset:]
        assert [bool(fault) for fault in rig.measure(tach)] == [False, True, True]


@pytest.mark.parametrize("rpm", [2970, 3000, 3600, 4321, 6000])
def test_sinusoidal_tach_works_at_any_speed(rpm):
    for seed in range(TRIAL_COUNT // 4):
        rig = Rig.draw(seed, shaft_hz=rpm / 60)
        tach = np.sin(2 * np.pi * rig.angle_rev) + rig.rng.normal(0, 0.02, len(rig.angle_rev))
        assert rig.measure(tach) == [None] * WINDOW_COUNT


def test_sinusoidal_tach_that_ran_up_to_mains_frequency_needs_no_vibration_line():
    rig = Rig.draw(0, shaft_hz=50.0)
    speeds_hz = np.interp(np.arange(len(rig.angle_rev)), [0, WINDOW_LENGTH], [45, 50])
    rig.angle_rev = np.cumsum(speeds_hz) / rig.rate_hz
    noise = rig.rng.standard_normal((2, len(speeds_hz)))
    assert rig.measure(np.sin(2 * np.pi * rig.angle_rev), noise) == [None] * WINDOW_COUNT


@pytest.mark.parametrize("seed", range(20))
def test_abrupt_turn_from_a_run_down_to_a_run_up_is_no_fault(seed):
    rng, rate_hz = np.random.default_rng(seed), 5120.0
    min_hz, ramp_hz_s = rng.uniform(28, 50), rng.uniform(40, 90)
    times_s = np.arange(2 * WINDOW_LENGTH) / rate_hz
    shaft_hz = min_hz + ramp_hz_s * np.abs(times_s - rng.uniform(0.2, 0.8) * times_s[-1])
    signal = Rig(rng, rate_hz, np.cumsum(shaft_hz) / rate_hz, 0.2, 2).make_pulses()
    window = Window("", ("tach",), signal[None], rate_hz, 0.0)
    estimate = SpeedEstimator(SpeedSettings(), SpeedState()).estimate(window, signal, None)
    assert estimate.tach_fault is None
    assert estimate.speed.rpm == pytest.approx(60 * shaft_hz.mean(), rel=0.002)
