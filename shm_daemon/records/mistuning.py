"""Mistuning jobs and results. δ is a relative deviation of Young's modulus: 0.01 is 1%."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from shm_daemon.records.arrays import Array
from shm_daemon.records.faults import Code
from shm_daemon.records.record import (
    Record,
    RetentionPriority,
    Row,
    make_numeric_fields,
    make_row_fields,
    make_text_fields,
)


class Sweep(Struct, frozen=True):
    """The response at the engine order during one run-up or run-down, in time order.

    A bin is a run of revolutions at nearly constant speed.
    """

    duration_s: Array
    """[bin]; infinite for a steady-state response."""
    hz: Array
    """[bin], the mean excitation frequency."""
    response: Array
    """[bin, channel], complex: peak amplitude, and phase relative to the tach. NaN if invalid."""
    blades: tuple[int, ...] = ()
    """[channel]: the number, from 1, of its blade. Empty if the channels are all blades in turn."""
    blade_count: int = 0
    """Of the blisk, where `blades` is given."""
    has_offset: bool = False
    """Whether each channel has an unknown, slowly drifting offset, as under tip timing."""

    @property
    def is_transient(self) -> bool:
        """True for a sweep of a spinning rotor, False for a steady-state response at rest."""
        return bool(self.duration_s[0] < inf)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join consecutive `parts`, which have the same channels."""
        return replace(
            parts[-1],
            duration_s=np.concatenate([part.duration_s for part in parts]),
            hz=np.concatenate([part.hz for part in parts]),
            response=np.concatenate([part.response for part in parts]),
        )

    def __getitem__(self, bins: slice) -> Self:
        return replace(
            self, duration_s=self.duration_s[bins], hz=self.hz[bins], response=self.response[bins]
        )

    def __len__(self) -> int:
        return len(self.hz)


class MistuningJob(Struct, frozen=True):
    """Completed sweeps through one crossing, oldest first, queued for a worker to identify."""

    id: str
    time_s: float
    """The time of the job's last sample."""
    sweeps: tuple[Sweep, ...]
    engine_order: int
    resonance_hz: float
    """The excitation frequency of the peak response, which tells the mode families apart."""


class BladeResponse(Struct, frozen=True):
    """How each blade responded at one crossing. The arrays are [blade], NaN where unknown."""

    peak_amplitude: Array
    """Zero to peak, at the engine order, in the channel's unit; in mm for tip timing."""
    resonance_rpm: Array
    """The shaft speed at which the amplitude peaked."""
    natural_hz: Array
    """The blade's natural frequency at the speed of the crossing."""
    damping_ratio: Array
    envelope_rpm: Array
    """[point]: shaft speeds along the sweep. Empty for a response at rest."""
    envelope_amplitude: Array
    """[point]: the largest amplitude of any blade at `envelope_rpm`."""

    @property
    def columns(self) -> dict[str, Array]:
        """The arrays [blade], by their public names."""
        names = ("peak_amplitude", "resonance_rpm", "natural_hz", "damping_ratio")
        return {name: getattr(self, name) for name in names}


class Identification(Struct, frozen=True):
    """One blisk's mistuning. The arrays are [blade], NaN where a blade could not be identified."""

    delta: Array
    sigma: Array
    """The standard error of `delta`."""
    repeatability: Array
    """The part of `sigma` that varies from sweep to sweep, which excludes the model error."""
    mean_identified: bool
    """If False, `delta` is each blade's deviation from the mean over the blades."""
    magnification: float
    """The maximum blade amplitude divided by that of the tuned blisk."""
    worst_blade: int
    """The number, from 1, of the blade with the maximum amplitude; 0 if unknown."""
    resonance_hz: float
    """The excitation frequency at which the response is concentrated: the family's frequency."""
    dead_gauges: tuple[int, ...] = ()
    """The numbers, from 1, of the blades that were not measured."""
    trials: int = 1
    """The number of trials or sweeps that were combined."""
    spread: Array | None = None
    """Network only: the standard deviation of its predictions over the frequencies."""
    engine_order: int | None = None
    """None only in outcomes that an earlier release logged."""
    response: BladeResponse | None = None
    """None if the network identified a response set."""


class RejectionCode(Code):
    """Why the data does not support an identification. Codes and parameter names are stored."""

    INTERNAL_ERROR = "internal_error", "an internal error; see the daemon's log"
    TOO_FEW_SAMPLES = "too_few_samples", "{sample_count} samples are too few for a sweep"
    NO_TACH_PULSES = "no_tach_pulses", "channel {channel!r} shows no usable once-per-rev pulses"
    NO_COMPLETE_SWEEP = (
        "no_complete_sweep",
        "no resonance is crossed in full: engine order {engine_order} runs between {min_hz:.1f} "
        "and {max_hz:.1f} Hz",
    )
    NO_CROSSING = (
        "no_crossing",
        "no resonance is crossed in full at any engine order, between {min_rpm:.0f} and "
        "{max_rpm:.0f} rpm",
    )
    NO_RESONANCE = (
        "no_resonance",
        "no resonance is crossed between {min_hz:.1f} and {max_hz:.1f} Hz",
    )
    NO_RESPONSE = (
        "no_response",
        "no resonance stands out from the noise at any gauge; check the engine order",
    )
    TOO_FEW_POINTS = (
        "too_few_points",
        "the sweep has only {count} usable points near the resonance, but needs {min_count}; "
        "sweep more slowly",
    )
    TOO_MANY_DEAD_GAUGES = (
        "too_many_dead_gauges",
        "the gauges of blades {blades} show no usable response; the fit tolerates at most "
        "{max_count} dead gauges",
    )
    TOO_FEW_GAUGES = (
        "too_few_gauges",
        "{count} gauges show a usable response, but {min_count} are needed",
    )
    POOR_FIT = (
        "poor_fit",
        "the fit is poor: the model leaves {unexplained_fraction:.0%} of the response power "
        "unexplained; check the blade count, the order of the blades and the model",
    )
    BLADE_OUT_OF_RANGE = (
        "blade_out_of_range",
        "blade {blades} is too far from the others to be identified; it may be broken",
    )

    BLADE_COUNT_UNSUPPORTED = (
        "blade_count_unsupported",
        "the data has {count} blades, but must have {min_count} to {max_count}",
    )
    BLADE_COUNT_MISMATCH = (
        "blade_count_mismatch",
        "the data has {count} blades, but the model has {expected_count}",
    )
    TUNED_HZ_MISMATCH = (
        "tuned_hz_mismatch",
        "the data has {blade_count} blades, which need {expected_count} tuned frequencies, but "
        "tuned_hz has {count}",
    )

    CHANNEL_COUNT_MISMATCH = (
        "channel_count_mismatch",
        "the data has {count} channels, but the network needs {points} for each of {blade_count} "
        "blades in turn",
    )
    BAND_NOT_COVERED = (
        "band_not_covered",
        "the network needs the response from {required_min_hz:.2f} to {required_max_hz:.2f} Hz "
        "without gaps, but has it between {min_hz:.2f} and {max_hz:.2f} Hz",
    )
    NO_COMPLETE_SECTOR = (
        "no_complete_sector",
        "no resonance stands out from the noise at all the points of any sector",
    )
    FORCE_MISMATCH = (
        "force_mismatch",
        "the travelling-wave force differs from the training set's; check the engine order and "
        "the order of the blades, or use the fit, which accepts either direction of rotation",
    )
    OUT_OF_DISTRIBUTION = (
        "out_of_distribution",
        "the response is unlike the training set's: the network's predictions disagree between "
        "frequencies",
    )

    TACH_UNUSABLE = "tach_unusable", "the tip-timing tach gives no regular once-per-rev pulses"
    PROBE_PULSE_COUNT = (
        "probe_pulse_count",
        "{probe} gives {count:.1f} pulses a revolution, but blade_count is {blade_count}",
    )
    PROBE_IRREGULAR = (
        "probe_irregular",
        "the pulses of {probe} do not keep the spacing of {blade_count} blades; check blade_count",
    )
    PROBE_MISPLACED = (
        "probe_misplaced",
        "{probe} is {error_deg:+.1f}° from its angle in probe_angles_deg, give or take whole blade "
        "pitches; the angles count in the direction of rotation",
    )
    ORDER_UNRESOLVABLE = (
        "order_unresolvable",
        "probes at {angles}° cannot resolve engine order {engine_order}: they see its vibration at "
        "the phases {phases}°, and at least three must differ clearly; move a probe",
    )
    ORDER_AMBIGUOUS = (
        "order_ambiguous",
        "the probes cannot tell the engine orders {orders} apart at {rpm:.0f} rpm; give only the "
        "one that applies as engine_order",
    )
    ORDER_MISMATCH = (
        "order_mismatch",
        "the resonance at {rpm:.0f} rpm is not of engine order {orders}; order {best_order} fits "
        "it best, and leaves {unexplained_fraction:.0%} of it unexplained",
    )

    BLADE_COUNT_CHANGED = (
        "blade_count_changed",
        "{count} blades, but the first sweeps had {expected_count}",
    )


class Rejection(Struct, frozen=True):
    """The reason why a sweep or a response gave no identification. `str()` is the message."""

    code: RejectionCode
    parameters: dict[str, int | float | str] = {}
    """The values that the code's template names."""

    def __str__(self) -> str:
        return self.code.template.format_map(self.parameters)


class MistuningOutcome(Struct, frozen=True):
    """The result of one job: an identification, or else a rejection."""

    job_id: str
    time_s: float
    """The time of the job's last sample."""
    rejection: Rejection | str | None = field(default=None, name="refusal")
    """Meaningful only without an `identification`. A stored record may have the message alone."""
    identification: Identification | None = None


class Mistuning(Record, frozen=True, tag="mistuning"):
    """The stored result of one identification, with each blade's change from the reference."""

    retention_priority = RetentionPriority.IDENTIFICATION
    extends_article_range = True

    delta: Array
    """[blade]"""
    sigma: Array
    """[blade], the standard error of `delta`."""
    change: Array
    """[blade]: the change in `delta` since the article's first sweeps, less the common mode."""
    change_sigma: Array
    """[blade], the standard error of `change`."""
    mean_identified: bool
    magnification: float
    """The maximum blade amplitude divided by that of the tuned blisk."""
    worst_blade: int
    """The number, from 1, of the blade with the maximum amplitude; 0 if unknown."""
    sweeps: int
    """The number of sweeps that were combined."""
    engine_order: int | None = None
    family_hz: float | None = None
    """The frequency at which the engine order meets the mode family."""
    response: BladeResponse | None = None
    """All three are None only in the records of an earlier release."""
    crossing: str = ""
    """Names the crossing among the article's. Empty for the first of a rig with one order."""
    unit: str = ""
    """Of the amplitudes in `response`, if it is known."""

    @property
    def crossing_label(self) -> str:
        """The crossing's name for people, which is empty only for an earlier release's record."""
        if self.crossing or not (self.engine_order and self.family_hz):
            return self.crossing
        return format_crossing(self.engine_order, self.family_hz)

    def to_output_lines(self) -> Iterator[dict[str, Any]]:
        keys = ("engine_order", "family_hz", "delta", "sigma", "change", "change_sigma")
        columns = self.response.columns if self.response else {}
        index = int(np.argmin(np.nan_to_num(self.change, nan=np.inf)))
        softest: dict[str, Any] = {
            "softest_blade": index + 1,
            "softest_change": float(self.change[index]),
        }
        softest = softest if self.change[index] < 0 else dict.fromkeys(softest)
        yield {key: getattr(self, key) for key in keys} | softest | columns

    def to_rows(self) -> Iterator[Row]:
        common = make_numeric_fields(
            magnification=self.magnification,
            worst_blade=self.worst_blade or None,
            sweeps=self.sweeps,
            mean_identified=self.mean_identified,
            engine_order=self.engine_order,
            family_hz=self.family_hz,
        )
        frequency_delta = compute_frequency_deviation(self.delta)
        rows = make_row_fields(
            delta=self.delta,
            sigma=self.sigma,
            frequency_delta=frequency_delta,
            frequency_sigma=self.sigma / (2 * (1 + frequency_delta)),
            change=self.change,
            change_sigma=self.change_sigma,
            **(self.response.columns if self.response else {}),
        )
        tags = make_text_fields(crossing=self.crossing)
        for blade, fields in enumerate(rows, 1):
            yield {"blade": str(blade)} | tags, fields | common


def format_crossing(engine_order: int, family_hz: float) -> str:
    """Return the name of a crossing, such as `EO4 668 Hz`."""
    return f"EO{engine_order} {family_hz:.0f} Hz"


def compute_frequency_deviation(delta: Array) -> Array:
    """Convert modulus deviations δ to relative deviations of natural frequency, about δ/2."""
    deviation: Array = (1 + delta) ** 0.5 - 1
    return deviation
