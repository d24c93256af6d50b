"""The inputs of a rig's monitor. Times are epoch seconds.

The write-ahead log stores each class's tag, which is its name unless given.
"""

from typing import Any

from msgspec import Struct, field

from shm_daemon.records.alarms import AlarmCondition
from shm_daemon.records.arrays import Array
from shm_daemon.records.tip_timing import ArrivalBlock

MAX_CHANNELS = 1024
"""Of one rig."""


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    """An MQTT message as it arrived: the input of a decoder."""

    topic: str
    payload: bytes
    received_s: float
    is_retained: bool = False
    """Whether the broker had kept it from before the subscription, for an unknown time."""


class Block(Struct, frozen=True):
    """Consecutive samples of one or more channels."""

    clock: str
    """The name of the sample clock. Blocks of one clock share a sample counter and are aligned."""
    channels: tuple[str, ...]
    samples: Array
    """[channel, sample], any real type and memory order; may be read-only."""
    sample_rate_hz: float
    time_s: float
    """Of the first sample."""
    index: int | None = None
    """Of the first sample, counted since the source started."""
    rpm: float | Array | None = None
    """One value, or one for each sample."""
    unit: str = ""
    time_slack_s: float = 0.0
    """The uncertainty of `time_s`, where it is only the time of arrival."""


class SpeedReading(Struct, frozen=True):
    """Shaft speed from a separate topic."""

    time_s: float
    rpm: float


class Tick(Struct, frozen=True, tag=True):
    """The wall clock, about once a second. Only ticks let the monitor detect a timeout."""

    time_s: float


class EndOfRecording(Struct, frozen=True):
    """The end of a file. The next block is unrelated to the last, in samples and in speed."""

    time_s: float
    is_last: bool = False
    """If so, the streams are kept, so that the status is still theirs."""


class EndOfTrainingData(Struct, frozen=True):
    """Freeze the baseline from the windows so far, although the learning period is not over."""

    time_s: float


IMPORT_SUFFIX = ".import.baseline"
"""Of the names that `ImportBaseline` takes."""


class Command(Struct, frozen=True, tag=True, kw_only=True):
    """An operator's action. `by` and `comment` go into the logbook."""

    time_s: float
    by: str
    comment: str = ""


class Acknowledge(Command, frozen=True, kw_only=True):
    alarm_id: str


class AcknowledgeAll(Command, frozen=True, kw_only=True):
    """Acknowledge every open alarm that is not acknowledged yet."""


class Learn(Command, frozen=True, kw_only=True):
    """Learn a baseline from the coming data, or with `extend` add new speeds to the present one."""

    extend: bool = False
    duration_s: float | None = None
    force: bool = False
    """Learn although an alarm about the rotor is open, or the present baseline shows damage."""
    accept: bool = False
    """With `extend`: add the data as a further healthy state, at known speeds too."""


class ImportBaseline(Command, frozen=True, kw_only=True):
    """Use the present baseline with recordings added to it, which is in the rig's archive."""

    name: str
    replaces: str
    """The baseline that they were added to. It must still be in use."""


class CancelLearning(Command, frozen=True, kw_only=True):
    """Discard what has been learned since `Learn`, and keep the present baseline."""


class RestoreBaseline(Command, frozen=True, kw_only=True):
    """Return to an earlier baseline of the mounted article."""

    name: str


class MountArticle(Command, frozen=True, kw_only=True):
    """Mount a rotor. One that was mounted before resumes its state."""

    article: str


class ResetDamage(Command, frozen=True, kw_only=True):
    """Reset the damage state, and keep the baseline."""


class BypassChannel(Command, frozen=True, kw_only=True):
    """Leave a channel out of all analyses and alarms for a time. It is still recorded."""

    channel: str
    duration_s: float


class CancelBypass(Command, frozen=True, kw_only=True):
    channel: str


class SendTestAlarm(Command, frozen=True, kw_only=True):
    """Raise and clear an alarm of kind `test`."""


class ServiceConditionChanged(Struct, frozen=True, tag="Trouble"):
    """The start or end of an alarm condition of the service itself, such as a full disk."""

    time_s: float
    condition: AlarmCondition = field(name="concern")
    is_active: bool = field(default=True, name="present")


class JobCompleted(Struct, frozen=True, tag="JobDone"):
    """The outcome of an analyzer's background job."""

    outcome: Any
    """Of the analyzer's own type, or that type's plain data once it is read from the log."""
    analyzer: str = "mistuning"
    """Format 1 of the log has only this analyzer's jobs, and does not name it."""


type DecodedInput = Block | ArrivalBlock | SpeedReading
"""What a decoder makes of a message."""
AnyCommand = (
    Acknowledge
    | AcknowledgeAll
    | Learn
    | CancelLearning
    | RestoreBaseline
    | ImportBaseline
    | MountArticle
    | ResetDamage
    | BypassChannel
    | CancelBypass
    | SendTestAlarm
)
LoggedInput = Message | Tick | AnyCommand | ServiceConditionChanged | JobCompleted
"""What the write-ahead log holds."""
Input = (
    Block
    | ArrivalBlock
    | SpeedReading
    | Tick
    | EndOfRecording
    | EndOfTrainingData
    | AnyCommand
    | ServiceConditionChanged
    | JobCompleted
)
"""What `RigMonitor.feed` takes."""
