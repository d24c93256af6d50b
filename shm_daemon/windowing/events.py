"""What the windower reports beside windows."""

from msgspec import Struct

from shm_daemon.records.faults import SensorFault
from shm_daemon.records.inputs import Block
from shm_daemon.windowing.sequencing import BufferedChunk


class BlockEvent(Struct, frozen=True, gc=False):
    """A block that is no duplicate, as soon as it arrives and whether or not it joins a window."""

    block: Block
    """Without its ignored channels, in received units."""
    window_samples: int
    """The window length of its clock."""
    is_contiguous: bool
    """Whether it directly follows its source's previous block."""
    is_after_pause: bool
    """Whether so much time has passed since that block that the rig's state may have changed."""
    chunk: BufferedChunk | None = None
    """Its position on its clock, and its speed. None if it is out of order."""


class StreamEvent(Struct, frozen=True):
    """Channels whose samples did not arrive as expected: a gap, a pause, a lag or a timeout."""

    channels: tuple[str, ...]
    fault: SensorFault
    time_s: float
