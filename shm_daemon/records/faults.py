"""Sensor faults, and the reasons why a window is not evaluated.

Each member's value is a stable code. Its `template` makes the text for people, and is never
compared.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Self

from msgspec import Struct

from shm_daemon.common.channel_names import summarize_names

MAX_DESCRIBED_FAULTS = 4


class Code(Enum):
    """An enum whose members are declared as `code, template`."""

    template: str

    def __new__(cls, code: str, template: str = "") -> Self:
        member = object.__new__(cls)
        member._value_, member.template = code, template
        return member


class FaultCode(Code):
    NOT_FINITE = "not_finite", "{count} of {sample_count} samples are NaN or infinite"
    OVERFLOW = "overflow", "has samples too large to be measurements"
    FLAT = "flat", "flat at {value:g}"
    FLAT_AT_END = "flat_at_end", "goes flat at {value:g} for the last {count} samples"
    LEVEL_COLLAPSE = "level_collapse", "goes dead: its level falls abruptly to the noise floor"
    LEVEL_DIP = "level_dip", "drops out: its level falls abruptly to the noise floor, and recovers"
    LEVEL_RISE = "level_rise", "its level rises from the noise floor within the window"
    OFFSET_STEP = "offset_step", "its offset steps by {height:+.3g}"
    DROPOUT = "dropout", "drops out: {count} samples in a row are {value:g}"
    SPIKES = "spikes", "spikes of up to {height:.3g} that do not ring"
    CLIPPING = "clipping", "clips at {rails} ({percent:.2g}% of the samples)"
    SAMPLES_ZEROED = "samples_zeroed", "one sample in {period} is zero"
    SAMPLES_HELD = "samples_held", "one sample in {period} is held"
    SAMPLES_INTERPOLATED = "samples_interpolated", "one sample in {period} is interpolated"
    SAMPLES_DROPPED = "samples_dropped", "one sample in {period} is left out"
    SAMPLES_SPLICED = "samples_spliced", "samples are lost after every {period}, as from a FIFO"

    TACH_NOT_FINITE = "tach_not_finite", "the tach has samples that are NaN or infinite"
    TACH_INTERMITTENT = "tach_intermittent", "the tach gave pulses for only a part of the window"
    TACH_IRREGULAR = (
        "tach_irregular",
        "the tach's pulses are irregular; look for a second mark, missed pulses or interference",
    )
    TACH_HUM = (
        "tach_hum",
        "the tach shows a sine at a mains frequency, and the vibration does not confirm that "
        "speed; is the tach unplugged?",
    )
    TACH_NO_PULSES = "tach_no_pulses", "no tach pulses"
    TACH_NOT_RESUMED = (
        "tach_not_resumed",
        "no tach pulses, though the rig has begun to vibrate again",
    )
    TACH_NOT_STARTED = (
        "tach_not_started",
        "no regular tach pulses yet: the tach is lost, or the rig stands",
    )
    TACH_LOST = "tach_lost", "no regular tach pulses, and no sign that the rig has stopped"
    SPEED_TIMEOUT = "speed_timeout", "the shaft speed is no longer reported"
    SPEED_REQUIRED = "speed_required", "no shaft speed is reported, and the baseline needs one"
    SPEED_STUCK = (
        "speed_stuck",
        "the speed reads {rpm:.0f} rpm, but the rig vibrates as it does when it runs; check the "
        "speed signal",
    )

    DEAD = "dead", "dead: it shows noise or hum, and none of the baseline's resonances"
    GAIN_CHANGED = (
        "gain_changed",
        "it is over {level_db:g} dB above its baseline; has its gain or its unit changed?",
    )
    SAMPLE_RATE_ERROR = (
        "sample_rate_error",
        "sample-rate error: the whole spectrum lies at {factor:.2f} times its frequencies; is the "
        "sample rate mislabelled, or are samples being dropped?",
    )
    SPEED_ERROR = "speed_error", "wrong speed signal: the order lines are at about {rpm:.0f} rpm"
    MAINS_HUM = "mains_hum", "it picks up mains hum"
    PHASE_DISCONTINUITY = "phase_discontinuity", "phase discontinuities, as where samples were lost"

    NOT_IN_BASELINE = (
        "not_in_baseline",
        "not in the baseline; rename the channel or learn a new baseline",
    )
    RATE_MISMATCH = (
        "rate_mismatch",
        "sampled at {rate_hz:g} Hz, but the baseline was learned at {expected_hz:g} Hz; restore "
        "that rate or learn a new baseline",
    )
    RATE_CHANGED_IN_LEARNING = (
        "rate_changed_in_learning",
        "sampled at {rate_hz:g} Hz, but learning began at {expected_hz:g} Hz; restore that rate "
        "or restart learning",
    )
    WINDOW_MISMATCH = (
        "window_mismatch",
        "comes in windows of {count} samples, but the baseline's have {expected_count}; learn a "
        "new baseline",
    )

    GAP = "gap", "a gap in the stream: {count} samples ({duration_s:.3g} s) are lost"
    PAUSE = "pause", "no samples for {duration_s:.4g} s"
    RATE_CHANGED = (
        "rate_changed",
        "the rate changed from {rate_hz:g} Hz, and the window under way is lost",
    )
    CHANNELS_CHANGED = (
        "channels_changed",
        "the channels in a message changed, and the window under way is lost",
    )
    LATE = "late", "no data, while the other channels of its clock send"
    RUN_TOO_SHORT = "run_too_short", "only {count} samples in a row, but a window needs {required}"
    TIMEOUT = "timeout", "silent: no data arrives"
    NEVER_RECEIVED = "never_received", "silent: no data has arrived"

    BYPASSED = "bypassed", "bypassed by an operator"


class SensorFault(Struct, frozen=True):
    """What is wrong with one channel."""

    code: FaultCode
    parameters: dict[str, int | float | str] = {}
    """The values that the code's template names."""

    def __str__(self) -> str:
        return self.code.template.format_map(self.parameters)


def describe_faults(faults: Mapping[str, SensorFault | str]) -> str:
    """Return a short text for `faults` by channel, in which equal faults share a clause."""
    names_by_text: dict[str, list[str]] = {}
    for name, fault in faults.items():
        names_by_text.setdefault(str(fault), []).append(name)
    clauses = [f"{summarize_names(names)}: {text}" for text, names in names_by_text.items()]
    more = "; and more" if len(clauses) > MAX_DESCRIBED_FAULTS else ""
    return "; ".join(clauses[:MAX_DESCRIBED_FAULTS]) + more


class SkipReason(Code):
    """Why a window was not compared with the baseline, or not learned from.

    The template gives the cause, and what an operator can do about it.
    """

    LEARNING = "learning", "there is no baseline yet"
    STOPPED = "stopped", "the rig is stopped"
    SEEMS_STOPPED = "seems_stopped", "every channel is far below its baseline"
    NO_SPEED = "no_speed", "the shaft speed is unknown; check the tach or the speed signal"
    SPEED_NOT_LEARNED = (
        "speed_not_learned",
        "this speed was never learned; return to a learned speed or, if the rotor is known to be "
        "undamaged, run `shm-daemon relearn --extend`",
    )
    SPEED_CHANGING = (
        "speed_changing",
        "the speed changes too fast within a window; dwell at a speed, or learn with a shorter "
        "spectrum.window_s",
    )
    SIGNAL_MISMATCH = (
        "signal_mismatch",
        "the channels, sample rate or window differ from those learned; restore them, or run "
        "`shm-daemon relearn`",
    )
    SENSOR_FAULTS = "sensor_faults", "every sensor has a fault; check the sensors and their ranges"
    ORDER_LINES = (
        "order_lines",
        "the order lines cover the whole band; widen detection.band_hz or lengthen "
        "spectrum.window_s, then run `shm-daemon relearn`",
    )
    AMBIGUOUS = (
        "ambiguous",
        "the spectra differ from the baseline, and a sensor or speed fault may be the cause; "
        "inspect the rotor and the sensors",
    )
    NO_WINDOW = (
        "no_window",
        "no gapless run of samples fills a window; check the stream for lost or reordered "
        "messages, or learn with a shorter spectrum.window_s",
    )
    ROTOR_SUSPECT = (
        "rotor_suspect",
        "the rotor is not known to be undamaged; inspect it, then acknowledge its alarm or run "
        "`shm-daemon relearn --force`",
    )
    NO_FIT = (
        "no_fit",
        "the windows so far give no baseline; dwell for longer at each speed of the test",
    )
