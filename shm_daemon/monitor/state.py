"""A monitor's state, in the parts that the service stores separately."""

from typing import Any, Literal

from msgspec import Struct, field

from shm_daemon.analyzers.protocol import LearningRequest
from shm_daemon.dsp.features import FeatureExtractorState
from shm_daemon.dsp.revolutions import DemodulatorState
from shm_daemon.monitor.alarms import AlarmManager, OpenAlarm
from shm_daemon.monitor.arrival_stream import ArrivalStream
from shm_daemon.monitor.bypass import BypassTable
from shm_daemon.monitor.run_state import RunState, StuckSpeedDetector
from shm_daemon.monitor.sensor_alarms import SensorFaultDebouncer
from shm_daemon.monitor.speed_history import SpeedHistoryState
from shm_daemon.records.results import BaselineInfo
from shm_daemon.records.signals import Speed, Window
from shm_daemon.windowing.windower import WindowerState


class ArticleState(Struct):
    """What belongs to one rotor, and returns with it when it is mounted again."""

    name: str
    baseline_name: str = ""
    """Of the baseline in use; empty until there is one."""
    baselines: list[BaselineInfo] = []
    """Oldest first."""
    learning: LearningRequest | None = field(default_factory=LearningRequest)
    period_starts: list[tuple[float, str]] = []
    """The time of the first block after each mount and change of baseline, with that baseline."""
    analyzers: dict[str, Any] = {}
    """Each analyzer's persistent state, by its name."""
    unresolved_alarms: list[OpenAlarm] = []
    """While it is not mounted: its alarms about the rotor that were open when it was removed."""


class PersistentState(Struct):
    """Small, committed with every result, and kept whatever happens to the config."""

    alarm_manager: AlarmManager
    article: ArticleState
    run: RunState = field(default_factory=RunState)
    baseline_count: int = 0
    """Over all articles. It numbers the baselines' names."""
    config_baseline_digest: str = ""
    """Of the config's baseline when it was adopted, so that it is adopted only once."""
    baseline_change_pending: bool = False
    """That baseline replaced another; the next window logs that."""
    burst_period_s: float = 0.0
    """Of the rig's rarest bursts: how long to wait for its streams after a restart."""
    last_period: tuple[str, str] = ("", "")
    """The article and baseline of the last block."""
    bypasses: BypassTable = field(default_factory=BypassTable)
    version: Literal[2] = 2


class TransientState(Struct):
    """Buffers and running sums. They are valid only under the settings that filled them."""

    windower: WindowerState = field(default_factory=WindowerState)
    deferred_window: Window | None = None
    """Complete, but not yet analysed, because an analyzer needs the next block first."""
    ended_bypasses: list[str] = []
    """The channels whose next window still holds samples from during their bypass."""
    sensor_faults: SensorFaultDebouncer = field(default_factory=SensorFaultDebouncer)
    extractors: dict[str, FeatureExtractorState] = {}
    stuck_speed_detectors: dict[str, StuckSpeedDetector] = {}
    demodulators: dict[str, DemodulatorState] = {}
    """All three by clock."""
    speed_history: SpeedHistoryState = field(default_factory=SpeedHistoryState)
    speed: Speed = Speed("unmeasured")
    """Of the last window."""
    is_running: bool = True
    arrival_stream: ArrivalStream | None = None
    """None until tip timing arrives."""
    last_signal_tick_s: float = 0.0
    analyzers: dict[str, Any] = {}
    """Each analyzer's transient state, by its name."""


class MonitorState(Struct):
    persistent: PersistentState
    removed_articles: dict[str, ArticleState] = {}
    """By name. It is replaced and never changed, so that it need be stored only then."""
    transient: TransientState = field(default_factory=TransientState)

    @classmethod
    def create(cls, rig: str, article: str) -> MonitorState:
        """Return the state of a rig that has never run."""
        return cls(PersistentState(AlarmManager(rig, article), ArticleState(article)))
