"""Runs the whole monitor over the recordings of one test, as the daemon would have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shm_daemon.analyzers.artifacts import load_artifacts
from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.batch.blocks import ProgressCallback
from shm_daemon.batch.timeline import Timeline
from shm_daemon.batch.validation import (
    get_baseline_settings,
    require_compatible_recordings,
    require_compatible_with_baseline,
)
from shm_daemon.config.rig import RigSettings
from shm_daemon.errors import InputError
from shm_daemon.monitor.config_checks import describe_unused_settings
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording
from shm_daemon.records.inputs import EndOfRecording, Input, JobCompleted
from shm_daemon.records.results import Result, RigStatus

DEFAULT_RIG_NAME = "rig"


class Analysis:
    """One pass over a test's recordings. Iterating yields each `Result` as the monitor makes it."""

    def __init__(
        self, monitor: RigMonitor, timeline: Timeline, progress: ProgressCallback | None
    ) -> None:
        self.monitor, self.timeline = monitor, timeline
        self.warnings: list[str] = []
        """About settings that apply to no channel of the recordings."""
        self.final_status: RigStatus | None = None
        """The rig's status after the last sample; None until the iteration ends."""
        self._results = self._run(progress)
        self._last_job_ids: dict[str, str] = {}
        """By analyzer."""

    def __iter__(self) -> Iterator[Result]:
        return self._results

    def _run(self, progress: ProgressCallback | None) -> Iterator[Result]:
        for block in self.timeline.read_blocks(progress):
            yield from self._feed(block)
        yield from self._feed(EndOfRecording(self.timeline.end_s, is_last=True))
        self.final_status = self.monitor.get_status()

    def _feed(self, entry: Input) -> Iterator[Result]:
        """Yield the results of `entry`, and then those of the jobs that it makes due."""
        yield from self.monitor.feed(entry)
        for analyzer, job in self.monitor.get_jobs().items():
            if self._last_job_ids.get(analyzer) != job.id:
                self._last_job_ids[analyzer] = job.id
                yield from self._feed(JobCompleted(job.run(), analyzer))


def analyze(
    recordings: Sequence[Recording | ArrivalRecording],
    settings: RigSettings | None = None,
    *,
    rig: str = DEFAULT_RIG_NAME,
    article: str | None = None,
    baseline: Baseline | None = None,
    progress: ProgressCallback | None = None,
) -> Analysis:
    """Prepare to run every analyzer over `recordings`, learning included; iterate to run it.

    `rig` and `article` are the names in alarm events. `baseline` replaces any that `settings`
    name. Raises `InputError` for recordings that do not form one test, or do not fit the baseline.
    """
    settings = settings or get_baseline_settings(baseline)
    settings = settings.model_copy(update={"article": article}) if article else settings
    if not recordings:
        raise InputError("there is no recording to analyze")
    waveforms = [recording for recording in recordings if isinstance(recording, Recording)]
    require_compatible_recordings(waveforms)
    artifacts = load_artifacts(settings)
    artifacts = replace(artifacts, baseline=baseline or artifacts.baseline)
    if artifacts.baseline:
        for recording in waveforms:
            require_compatible_with_baseline(artifacts.baseline, recording, settings)
    analysis = Analysis(RigMonitor(rig, settings, artifacts), Timeline(recordings), progress)
    rates_hz = {name: r.sample_rate_hz for r in waveforms for name in r.channels}
    analysis.warnings += describe_unused_settings(settings, rates_hz) if rates_hz else []
    return analysis
