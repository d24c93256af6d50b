"""The files that make a rig's past signal reachable: the log's seek points, and the excerpts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shm_daemon.common import serialization
from shm_daemon.errors import InputError
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal_segments import find_start_offset

LOG_DIRECTORY_NAME, EXCERPT_DIRECTORY_NAME, CAPTURE_DIRECTORY_NAME = "log", "excerpts", "captures"
"""Within a rig's state directory."""
EXCERPT_BUDGET_FRACTION = 1 / 3
"""Of `raw_log_mb`. A backlog may take half of it."""
_SEEK_POINT_KIND, _SEEK_POINT_VERSION = "seek point", 1
_CANDIDATE_DIVISOR = 4
"""One pass of thinning takes only from the most redundant quarter, since it changes the gaps."""
_OFFSET_PATTERN = "[0-9]" * 20


class SeekIndex:
    """The decoders' states at some offsets of the log, without which it cannot be decoded."""

    def __init__(self, rig_directory: Path) -> None:
        self._directory = rig_directory / LOG_DIRECTORY_NAME

    def add_point(self, state: CommitState) -> None:
        path = self._directory / f"{state.offset:020}.seek"
        serialization.save_file(path, state, kind=_SEEK_POINT_KIND, version=_SEEK_POINT_VERSION)

    def read_points(self) -> Iterator[CommitState]:
        """Yield the intact points that lie within the log, oldest first."""
        start_offset = find_start_offset(self._directory)
        for path in (path for path in self._list_paths() if int(path.stem) >= start_offset):
            with suppress(FileNotFoundError, InputError):  # trimmed meanwhile, or damaged
                yield serialization.load_file(
                    path, CommitState, kind=_SEEK_POINT_KIND, version=_SEEK_POINT_VERSION
                )

    def trim(self, log_start_offset: int) -> None:
        for path in self._list_paths():
            if int(path.stem) < log_start_offset:
                path.unlink()

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob(f"{_OFFSET_PATTERN}.seek"))


@dataclass(eq=False)
class _StoredExcerpt:
    article: str
    label: str
    offset: int
    paths: list[Path]
    size_bytes: int = 0


class ExcerptDirectory:
    """Holds `ARTICLE/OFFSET.LABEL.N.npz`, where OFFSET is the excerpt's start in the log."""

    def __init__(self, rig_directory: Path) -> None:
        self.directory = rig_directory / EXCERPT_DIRECTORY_NAME

    def get_path(self, article: str, offset: int, label: str, number: int) -> Path:
        return self.directory / article / f"{offset:020}.{label}.{number}.npz"

    def list_paths(self) -> list[Path]:
        return sorted(self.directory.glob(f"*/{_OFFSET_PATTERN}.*.npz"))

    def thin_excerpts(self, budget_bytes: float) -> int:
        """Delete the most redundant excerpts beyond `budget_bytes`; return the size of the rest.

        The latest article may keep half of the budget, however many came before it.
        """
        excerpts = self._list_excerpts()
        while (total_bytes := _sum_sizes(excerpts)) > budget_bytes:
            latest = [e for e in excerpts if e.article == excerpts[-1].article]
            earlier = [e for e in excerpts if e.article != excerpts[-1].article]
            smaller, larger = sorted((latest, earlier), key=_sum_sizes)
            excess_bytes = min(total_bytes - budget_bytes, _sum_sizes(larger) - _sum_sizes(smaller))
            victims = _select_redundant_excerpts(larger, excess_bytes)
            excerpts = [excerpt for excerpt in excerpts if excerpt not in victims]
            for path in (path for victim in victims for path in victim.paths):
                path.unlink()
        return total_bytes

    def _list_excerpts(self) -> list[_StoredExcerpt]:
        """Return the excerpts, oldest first."""
        excerpts: dict[tuple[str, str], _StoredExcerpt] = {}
        for path in self.list_paths():
            offset, label, *_ = path.name.split(".")
            default = _StoredExcerpt(path.parent.name, label, int(offset), [])
            excerpt = excerpts.setdefault((offset, label), default)
            excerpt.paths.append(path)
            excerpt.size_bytes += path.stat().st_size
        return sorted(excerpts.values(), key=lambda excerpt: excerpt.offset)


def _sum_sizes(excerpts: Iterable[_StoredExcerpt]) -> int:
    return sum(excerpt.size_bytes for excerpt in excerpts)


def _select_redundant_excerpts(
    excerpts: list[_StoredExcerpt], size_bytes: float
) -> set[_StoredExcerpt]:
    """Return some of `excerpts`, at least one and at most about `size_bytes`, to be deleted.

    They leave the smallest gaps in their series, for the bytes that they free. A series is one
    article's excerpts with one label. If each has only its first and last, all count as one series,
    so that those that remain still span the test.
    """
    by_series = defaultdict(list)
    for excerpt in excerpts:
        by_series[excerpt.article, excerpt.label].append(excerpt)
    triples = _list_triples(by_series.values()) or _list_triples([excerpts])
    triples.sort(
        key=lambda triple: (triple[2].offset - triple[0].offset) / (triple[1].size_bytes + 1)
    )
    victims: set[_StoredExcerpt] = set()
    for before, excerpt, after in triples[: len(triples) // _CANDIDATE_DIVISOR + 1]:
        if victims.isdisjoint((before, after)):
            victims.add(excerpt)
            if (size_bytes := size_bytes - excerpt.size_bytes) <= 0:
                break
    return victims or {excerpts[0]}


def _list_triples(all_series: Iterable[list[_StoredExcerpt]]) -> list[tuple[_StoredExcerpt, ...]]:
    """Return each excerpt that has two neighbours in its series, between them."""
    return [
        triple
        for series in all_series
        for triple in zip(series, series[1:], series[2:], strict=False)
    ]
