"""Assembles the panels that the page displays for one rig."""

import math
from collections.abc import Collection

from msgspec import Struct

from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.results import LogEntry, RigStatus
from shm_daemon.storage.queries import History, TimeRange
from shm_daemon.web import tables
from shm_daemon.web.figures.registry import make_all_panels
from shm_daemon.web.formatting import TimeZone
from shm_daemon.web.panels import ChannelContext, Panel, PanelContext
from shm_daemon.web.ranking import find_alarmed_channels, rank_channels
from shm_daemon.web.selection import Selection, list_article_names

_MAX_ALARM_EVENTS, _MAX_LOG_ENTRIES = 500, 100
"""They bound the cost of a refresh. The report lists all."""
_MIN_CURSOR_SPAN_S = 600
"""Before a cursor outside the selected range, so that a 1X vector is found there. Empirical."""


class LiveView(Struct, frozen=True):
    """What the page displays beneath a rig's tile."""

    articles: list[str]
    """All that have results, the latest last."""
    compared_article: str | None
    channels: list[str]
    channel: str | None
    """The one that the channel figures display."""
    cursor_s: float
    """The time up to which they display the last result."""
    panels: list[Panel]


def make_live_view(
    history: History,
    status: RigStatus,
    selection: Selection,
    time_zone: TimeZone,
    captured_alarm_ids: Collection[str] = (),
) -> LiveView:
    """Return the panels for `selection`. Raises `InputError` if it names an unknown article.

    If its channel has no results, display the first of `rank_channels`.
    """
    with history.open_snapshot():
        article = selection.resolve_article(history, status)
        live_status = status if article == status.article else None
        article_range, selected_range = _read_ranges(history, article, live_status, selection)
        compared = selection.compared_article if selection.compared_article != article else None
        compared_range = history.read_article_range(compared) if compared else None
        cursor_range = selected_range
        if selection.cursor_s is not None:
            end_s = max(selection.cursor_s, article_range.start_s)
            start_s = max(
                article_range.start_s, min(selected_range.start_s, end_s - _MIN_CURSOR_SPAN_S)
            )
            cursor_range = TimeRange(article, start_s, end_s, ends_at_last_arrival=False)
        timed_events = history.read_last_records(article, AlarmEvent, _MAX_ALARM_EVENTS)
        events = [event for _, event in timed_events]
        log_entries = history.read_last_records(article, LogEntry, _MAX_LOG_ENTRIES)
        results = history.read_channel_results(cursor_range)
        channel = selection.channel
        if channel not in results:
            alarms = live_status.alarms if live_status else events
            alarmed = find_alarmed_channels(alarms, results)
            channel = next(iter(rank_channels(results, selection.previous_channel, alarmed)), None)
        channel_context = None
        if channel is not None:
            unit, reference_range = status.units.get(channel, ""), selection.get_reference(article)
            if compared_range and not reference_range:  # its very last may be of a run-down
                reference_range = history.truncate_at_last(
                    compared_range, "healthy", "changed", "damaged"
                )
            channel_context = ChannelContext(
                channel, unit, cursor_range, results[channel], reference_range
            )
        context = PanelContext(
            history.limit_to(selection.end_s),
            article_range,
            selected_range,
            events,
            time_zone,
            live_status,
            selection.cursor_s,
            compared_range,
        )
        is_present = live_status and cursor_range.ends_at_last_arrival
        faults = status.channels if is_present else None
        panels = [
            *make_all_panels(context, channel_context),
            tables.make_sensors_panel(results, faults, status.units, time_zone),
            tables.make_alarms_panel(events, captured_alarm_ids, time_zone),
            tables.make_logbook_panel(log_entries, events, time_zone),
        ]
        articles = list_article_names(history, status)
    return LiveView(articles, compared, list(results), channel, cursor_range.end_s, panels)


def _read_ranges(
    history: History, article: str, live_status: RigStatus | None, selection: Selection
) -> tuple[TimeRange, TimeRange]:
    """Return `article`'s range up to the end of `selection`, and the part that trends display."""
    _, first_s, last_s, _ = history.read_article_range(article)
    data_time_s = live_status.data_time_s if live_status else None
    if selection.end_s == math.inf and data_time_s is not None and data_time_s >= first_s:
        last_s = min(last_s, data_time_s)  # earlier, if the source's clock was set back
    end_s = min(last_s, selection.end_s)
    article_range = TimeRange(article, first_s, end_s, ends_at_last_arrival=end_s == last_s)
    has_bound = selection.start_s > -math.inf or selection.end_s < math.inf
    start_s = selection.start_s if has_bound else end_s - selection.span_s
    return article_range, article_range._replace(start_s=max(first_s, start_s))
