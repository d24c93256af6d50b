"""The mounted article: its baselines and learning periods, and its exchange for another."""

from collections.abc import MutableMapping

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.analyzers.protocol import LearningRequest
from shm_daemon.errors import DamagedFileError, InputError
from shm_daemon.monitor.state import ArticleState, MonitorState
from shm_daemon.records.alarms import ROTOR_KINDS, AlarmEvent
from shm_daemon.records.inputs import IMPORT_SUFFIX, ImportBaseline, Learn, MountArticle
from shm_daemon.records.results import BaselineInfo
from shm_daemon.settings import check_name, format_suggestion

BASELINE_SUFFIX = ".baseline"

type BaselineArchive = MutableMapping[str, Baseline]
"""Every baseline of the rig, by name. An entry never changes. The service keeps them in files."""


class ArticleManager:
    """Each method that raises `InputError` does so before it changes anything."""

    def __init__(
        self, state: MonitorState, archive: BaselineArchive, artifacts: ModelArtifacts
    ) -> None:
        """Adopt the config's baseline, if it is another than at the last start."""
        self._state, self._persistent, self._archive = state, state.persistent, archive
        self.baseline: Baseline | None = None
        digest = artifacts.digests.get("baseline", "given" if artifacts.baseline else "")
        self.has_adopted_baseline = (
            bool(digest) and digest != self._persistent.config_baseline_digest
        )
        if artifacts.baseline and self.has_adopted_baseline:
            self._persistent.baseline_change_pending = bool(self.article.baseline_name)
            self.add_baseline(artifacts.baseline, None)
        else:
            self.baseline = self._load_baseline(self.article.baseline_name)
        self._persistent.config_baseline_digest = digest

    @property
    def article(self) -> ArticleState:
        return self._persistent.article

    def add_baseline(self, baseline: Baseline, time_s: float | None) -> None:
        """Archive `baseline`, which was frozen at `time_s`, use it, and end any learning."""
        self._persistent.baseline_count += 1
        name = f"{self.article.name}-{self._persistent.baseline_count}{BASELINE_SUFFIX}"
        self._archive[name] = baseline
        self.article.baselines.append(BaselineInfo(name, time_s, baseline.summarize()))
        self._use_baseline(name, baseline)

    def record_period_start(self, start_s: float) -> None:
        """Record that the signal from `start_s` on belongs to the present article and baseline."""
        article = self._persistent.article
        if (period := (article.name, article.baseline_name)) != self._persistent.last_period:
            self._persistent.last_period = period
            article.period_starts.append((start_s, article.baseline_name))

    def restore_baseline(self, typed_name: str) -> None:
        """Use an earlier baseline of the article, and end any learning."""
        name = typed_name.removesuffix(BASELINE_SUFFIX) + BASELINE_SUFFIX
        names = [info.name for info in self.article.baselines]
        if name not in names:
            advice = format_suggestion(name, names) if names else "it has none yet"
            raise InputError(f"{self.article.name} has no baseline {typed_name!r}; {advice}")
        if name == self.article.baseline_name and self.baseline and not self.article.learning:
            raise InputError(f"{name} is already in use")
        self._use_baseline(name, self._archive[name])

    def start_learning(self, command: Learn) -> None:
        """Start a learning period. The present baseline, if any, stays in use until it ends."""
        if command.duration_s is not None and not command.duration_s > 0:
            raise InputError(f"cannot learn for {command.duration_s:g} s; give a time above 0")
        if command.extend and self.baseline is None:
            raise InputError(f"{self.article.name} is still learning: it has no baseline to extend")
        if command.accept:
            if command.force or not command.extend:
                raise InputError("accept needs extend, and cannot be combined with force")
            self._require_undamaged_rotor()
        elif not command.force and (listed := self._describe_rotor_alarms()):
            raise InputError(
                f"learning now would take the cause of an open alarm for healthy: {listed}. If "
                "the rotor has been inspected and is undamaged, repeat with --force"
            )
        self.article.learning = LearningRequest(
            command.time_s, command.extend, command.duration_s, command.force, command.accept
        )

    def import_baseline(self, command: ImportBaseline) -> None:
        """Use a copy of the archive's `command.name`, and end any learning."""
        if not command.name.endswith(IMPORT_SUFFIX) or command.name not in self._archive:
            raise InputError(f"the rig's state directory has no import {command.name!r}")
        if command.replaces != self.article.baseline_name:
            raise InputError(f"{command.replaces} is no longer in use; add the recordings again")
        self._require_undamaged_rotor()
        self.add_baseline(self._archive[command.name], command.time_s)

    def cancel_learning(self) -> None:
        if not self.article.learning:
            raise InputError(f"{self.article.name} is not learning")
        if self.baseline is None:
            raise InputError(
                f"{self.article.name} has no baseline to return to; `relearn` restarts its learning"
            )
        self.article.learning = None

    def mount_article(self, command: MountArticle) -> list[AlarmEvent]:
        """Store the present article's state and mount another; return the alarm events."""
        check_name(command.article, "an article")
        removed, others = self.article, dict(self._state.removed_articles)
        # Typed in another case, a name would make a cracked rotor a new one.
        names_by_casefold = {name.casefold(): name for name in (*others, removed.name)}
        is_exact = command.article in others
        name = command.article if is_exact else names_by_casefold.get(command.article.casefold())
        if name == removed.name:
            raise InputError(f"{name} is already mounted; `relearn` renews its baseline")
        mounted = others.pop(name) if name else ArticleState(command.article)
        self.baseline = self._load_baseline(mounted.baseline_name)

        alarm_manager = self._persistent.alarm_manager
        alarms = alarm_manager.alarms.values()
        removed.unresolved_alarms = [alarm for alarm in alarms if alarm.event.kind in ROTOR_KINDS]
        removed.learning = None if removed.baseline_name else LearningRequest()
        events = alarm_manager.change_article(mounted.name, mounted.unresolved_alarms, command)
        mounted.unresolved_alarms = []
        self._persistent.article = mounted
        self._state.removed_articles = others | {removed.name: removed}
        return events

    def _load_baseline(self, name: str) -> Baseline | None:
        """Return None for no `name`, and for a damaged file: nothing is learned in its place."""
        try:
            return self._archive[name] if name else None
        except DamagedFileError:
            return None

    def _describe_rotor_alarms(self) -> str:
        alarms = [a for a in self._persistent.alarm_manager.events if a.kind in ROTOR_KINDS]
        return "; ".join(f"{a.id} ({a.level} {a.kind}: {a.message})" for a in alarms)

    def _require_undamaged_rotor(self) -> None:
        if listed := self._describe_rotor_alarms():
            raise InputError(
                f"nothing is added to the baseline while an alarm about the rotor is open: {listed}"
            )

    def _use_baseline(self, name: str, baseline: Baseline) -> None:
        self.baseline, self.article.baseline_name, self.article.learning = baseline, name, None
