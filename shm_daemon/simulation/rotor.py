"""A modal model of a composite rotor, and a simulator of its vibration at any speed.

    simulator = RotorSimulator(Rotor.make_composite(channel_count=4), seed=1)
    healthy = simulator.run(4096, rpm=6000)  # [channel, sample]; the last row is the tach
    simulator.rotor = simulator.rotor.scale(frequency=0.98, damping=1.2)
    damaged = simulator.run(4096, rpm=np.linspace(6000, 6100, 4096))

Each mode is excited by independent white noise, as by turbulent air, and has centrifugal
stiffening: f² = f0² + B·Ω². The order lines grow with the square of the speed.
"""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from shm_daemon.common.jit import jit_no_alloc
from shm_daemon.records.arrays import Array
from shm_daemon.simulation.simulator import Simulator, generate_tach_signal

REFERENCE_RPM = 6000.0
"""The speed at which `Rotor.lines` is given."""


@dataclass(frozen=True)
class Rotor:
    """The modal parameters of a rotor, and its sensors."""

    sample_rate_hz: float
    channels: tuple[str, ...]
    """The vibration channels."""
    modes_hz: Array
    """[mode]: the natural frequencies f0 at rest."""
    damping_ratios: Array
    """[mode]"""
    stiffening: Array
    """[mode]: the Southwell coefficient B, with f and Ω both in Hz."""
    shapes: Array
    """[channel, mode]: the signed RMS that each mode contributes to each channel, when new."""
    forces: Array
    """[mode]: the RMS of the noise that excites each mode."""
    lines: Array
    """[channel, order - 1], complex: the order vectors (peak, phase) at `REFERENCE_RPM`."""
    noise_rms: float
    """The sensors' noise."""

    @classmethod
    def make_composite(
        cls,
        channel_count: int = 4,
        sample_rate_hz: float = 4096.0,
        mode_count: int = 8,
        seed: int = 0,
    ) -> Self:
        """Create a random rotor with modes across the band, the highest 20 dB below the lowest.

        The parameter ranges are invented, and describe no measured rotor.
        """
        rng = np.random.default_rng(seed)
        cycles_per_sample = np.linspace(0.25, 0.62, mode_count) ** 2
        cycles_per_sample *= rng.uniform(0.97, 1.03, mode_count)
        damping_ratios = rng.uniform(0.006, 0.015, mode_count)
        size = (channel_count, mode_count)
        participation = rng.uniform(0.3, 1.0, size) * rng.choice([-1.0, 1.0], size)
        line_levels = np.array([1.0, 0.4, 0.2, 0.1]) * rng.uniform(0.6, 1.0, (channel_count, 4))
        return cls(
            sample_rate_hz=sample_rate_hz,
            channels=tuple(f"sensor{number + 1}" for number in range(channel_count)),
            modes_hz=cycles_per_sample * sample_rate_hz,
            damping_ratios=damping_ratios,
            stiffening=rng.uniform(1.2, 3.0, mode_count),
            shapes=participation * np.geomspace(1.0, 0.1, mode_count),
            forces=np.sqrt(8 * np.pi * damping_ratios * cycles_per_sample),  # for a modal RMS of 1
            lines=line_levels * np.exp(2j * np.pi * rng.random((channel_count, 4))),
            noise_rms=0.02,
        )

    def scale(
        self,
        *,
        frequency: float | Array = 1.0,
        damping: float | Array = 1.0,
        excitation: float | Array = 1.0,
        unbalance: complex = 1.0,
    ) -> Self:
        """Return a copy with its parameters multiplied by these factors, each scalar or [mode].

        `unbalance` multiplies the 1X vector, so 1j rotates it by 90 degrees.
        """
        lines = self.lines.copy()
        lines[:, 0] *= unbalance
        return replace(
            self,
            modes_hz=self.modes_hz * frequency,
            damping_ratios=self.damping_ratios * damping,
            forces=self.forces * excitation,
            lines=lines,
        )

    def compute_natural_frequencies_hz(self, rpm: float | Array) -> Array:
        """Return the natural frequencies at `rpm`: [mode], or [speed, mode] for an array."""
        shaft_hz = np.asarray(rpm)[..., None] / 60
        frequencies_hz: Array = np.sqrt(self.modes_hz**2 + self.stiffening * shaft_hz**2)
        return frequencies_hz

    def compute_line_vectors(self, rpm: float) -> Array:
        """Return the order vectors v at `rpm`, [channel, order - 1].

        Order k contributes Re(v · exp(2πjkθ)), with θ in revolutions since the tach's edge.
        """
        return self.lines * (rpm / REFERENCE_RPM) ** 2

    def compute_psd(self, hz: Array, rpm: float = 0.0) -> Array:
        """Return the exact one-sided PSD [channel, frequency] at `rpm`, without the order lines."""
        poles = self.compute_poles(rpm)[:, None]
        delay = np.exp(-2j * np.pi * np.asarray(hz) / self.sample_rate_hz)
        responses = (1 / (1 - poles * delay) + 1 / (1 - poles.conj() * delay)) / 2
        power = (self.shapes * self.forces) ** 2 @ np.abs(responses) ** 2 + self.noise_rms**2
        psd: Array = 2 * power / self.sample_rate_hz
        return psd

    def compute_poles(self, rpm: float | Array) -> Array:
        """Return the discrete-time poles at `rpm`: [mode], or [speed, mode] for an array."""
        step_rad = 2 * np.pi * self.compute_natural_frequencies_hz(rpm) / self.sample_rate_hz
        poles: Array = np.exp(step_rad * (1j - self.damping_ratios))
        return poles


class RotorSimulator(Simulator):
    """Generates the vibration and tach signals of a `Rotor`."""

    def __init__(self, rotor: Rotor, seed: int = 0) -> None:
        super().__init__(rotor.channels, rotor.sample_rate_hz, seed)
        self.rotor = rotor
        """Replace it between blocks to damage the rotor. Its channels and rate must not change."""
        real, imaginary = self._rng.standard_normal((2, len(rotor.modes_hz)))
        self._amplitudes = real + 1j * imaginary  # starts in the steady state

    @override
    def _generate_samples(self, rpm: float | Array, angle_rev: Array, step_rev: Array) -> Array:
        rotor, sample_count, mode_count = self.rotor, len(angle_rev), len(self.rotor.modes_hz)
        noise = self._rng.standard_normal((sample_count, mode_count + len(self.channels)))
        poles = np.broadcast_to(rotor.compute_poles(rpm), (sample_count, mode_count))
        forces = noise[:, :mode_count] * rotor.forces
        modal = integrate_modes(np.ascontiguousarray(poles), forces, self._amplitudes)

        orders = np.arange(1, rotor.lines.shape[1] + 1)[:, None]
        is_below_nyquist = orders * step_rev < 0.5
        phasors = np.exp(2j * np.pi * orders * angle_rev) * is_below_nyquist
        lines = (rotor.lines @ phasors).real * (np.asarray(rpm, float) / REFERENCE_RPM) ** 2

        tach_signal = generate_tach_signal(angle_rev, step_rev)
        samples = np.vstack([rotor.shapes @ modal.T + lines, tach_signal])
        samples += rotor.noise_rms * noise[:, mode_count:].T
        return samples


def integrate_modes(poles: Array, forces: Array, amplitudes: Array) -> Array:
    """Return Re z for z[n] = poles[n] · z[n-1] + forces[n]; all three are [sample, mode].

    `amplitudes` [mode] holds z, and is updated in place.
    """
    response = np.empty(forces.shape)
    _fill_response(poles, forces, amplitudes, response)
    return response


@jit_no_alloc
def _fill_response(poles: Array, forces: Array, amplitudes: Array, response: Array) -> None:
    for sample in range(forces.shape[0]):
        for mode in range(forces.shape[1]):
            amplitudes[mode] = poles[sample, mode] * amplitudes[mode] + forces[sample, mode]
            response[sample, mode] = amplitudes[mode].real
