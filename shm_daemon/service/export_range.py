"""What the store knows about an export: when each article was mounted, and with which baseline."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from shm_daemon.service.export import SignalRange
from shm_daemon.storage.baselines import BASELINE_DIRECTORY_NAME, BaselineDirectory
from shm_daemon.storage.commits import unpack_state_rows
from shm_daemon.storage.queries import History, TimeRange
from shm_daemon.storage.store import Store

_MAX_ALIGNMENT_S = 60.0
"""A window that ended earlier than this before the range is too far away to start from."""


class Period(NamedTuple):
    """An interval of the signal, by the data's clock, with one article and one baseline."""

    start_s: float
    end_s: float
    article: str
    baseline_name: str
    """Empty while the first one is learned."""


def read_periods(store: Store) -> list[Period]:
    """Return the rig's periods in order. Each lasts until the next."""
    archive = BaselineDirectory(store.path.with_name(BASELINE_DIRECTORY_NAME))
    state = unpack_state_rows(store.read_state_rows(), archive)[1]
    articles = [state.persistent.article, *state.removed_articles.values()] if state else []
    starts = [(time_s, a.name, name) for a in articles for time_s, name in a.period_starts]
    # Release 0.1.0 recorded none, so its articles count from their first window.
    first_start_s = min((time_s for time_s, *_ in starts), default=math.inf)
    baseline_names = {article.name: article.baseline_name for article in articles}
    for name, first_s, _ in store.list_articles():
        if first_s is not None and first_s < first_start_s:
            starts.append((first_s, name, baseline_names.get(name, "")))
    starts.sort()
    bounds_s = [-math.inf, *(time_s for time_s, *_ in starts[1:]), math.inf]
    return [
        Period(bounds_s[index], bounds_s[index + 1], article, baseline_name)
        for index, (_, article, baseline_name) in enumerate(starts)
    ]


def select_periods(periods: Sequence[Period], start_s: float, end_s: float) -> list[Period]:
    """Return those of `periods` that reach into the range from `start_s` to `end_s`."""
    return [period for period in periods if period.start_s < end_s and period.end_s > start_s]


def make_signal_ranges(
    store: Store, periods: Sequence[Period], article: str, start_s: float, end_s: float
) -> Iterator[SignalRange]:
    """Yield the part from `start_s` to `end_s` of each time for which `article` was mounted."""
    for name, group in groupby(select_periods(periods, start_s, end_s), attrgetter("article")):
        if name != article:
            continue
        mounted_periods = list(group)
        first, last = mounted_periods[0], mounted_periods[-1]
        signal_range = SignalRange(max(start_s, first.start_s), min(end_s, last.end_s))
        before = TimeRange(article, -math.inf, signal_range.start_s, ends_at_last_arrival=False)
        min_time_s = max(signal_range.start_s - _MAX_ALIGNMENT_S, first.start_s)
        for channel, result in History(store).read_channel_results(before).items():
            if result.time_s > min_time_s:
                signal_range.window_ends_s[channel] = result.time_s
        if not signal_range.window_ends_s and min_time_s == first.start_s:  # in its first window
            signal_range.start_s = first.start_s
        yield signal_range


def list_baseline_names(
    periods: Sequence[Period], article: str, start_s: float, end_s: float
) -> list[str]:
    """Return the baselines that applied to `article` in a range, or else the next that did."""
    own = [period for period in periods if period.article == article and period.baseline_name]
    selected = select_periods(own, start_s, end_s) or select_periods(own, start_s, math.inf)[:1]
    return list(dict.fromkeys(period.baseline_name for period in selected))


def includes_learning(
    store: Store, periods: Sequence[Period], article: str, start_s: float
) -> bool:
    """Return whether `article` learned its first baseline, and had no window before `start_s`."""
    first = next((period for period in periods if period.article == article), None)
    first_window_s = History(store).read_article_range(article).start_s
    return bool(first and not first.baseline_name and start_s <= first_window_s)
