"""The figures' common style. No information is encoded by colour alone."""

import html

import numpy as np

from shm_daemon.records.arrays import Array
from shm_daemon.web.formatting import TimeZone, truncate_text
from shm_daemon.web.panels import Json

TEXT_COLOR = "#1d2733"
GRID_COLOR = "#e7ebef"
AXIS_COLOR = "#c5cdd5"
GREY = "#66727f"
PALE_GREY = "#aeb7c0"
BLUE = "#1763a6"
PALE_BLUE = "rgba(23, 99, 166, 0.2)"
RED = "#b3261e"
PALE_RED = "rgba(179, 38, 30, 0.1)"
PURPLE = "#8e44ad"
AMBER = "#b86e00"
AXIS_FONT = {"size": 12, "color": GREY}
EVIDENCE_RANGE = (1e-2, 1e6)
"""The health index is clipped to it, because a logarithmic axis cannot show 0 or infinity."""
_FONT_FAMILY = '-apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif'


def escape_label(text: str, max_length: int = 60) -> str:
    """Truncate a user's `text`, and escape the tags and links that plotly would interpret."""
    return html.escape(truncate_text(text, max_length), quote=False)


def escape_unit(unit: str) -> str:
    """Return a channel's `unit` for an axis title, or a placeholder if it is empty."""
    return escape_label(unit or "unit", max_length=20)


def to_list(array: Array | list[float], decimals: int | None = None) -> list[float]:
    """Convert to nested lists. NaN and infinities become JSON's null, which plotly leaves blank."""
    values = np.asarray(array, float)
    return list((values if decimals is None else values.round(decimals)).tolist())


def make_axis(title: str, **options: object) -> Json:
    """Return a plotly axis. `options` override its attributes."""
    return {
        "title": {"text": title, "standoff": 8, "font": AXIS_FONT},
        "gridcolor": GRID_COLOR,
        "linecolor": AXIS_COLOR,
        "showline": True,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "power",
        "minexponent": 5,
        **options,
    }


def make_time_axis(time_zone: TimeZone, **options: object) -> Json:
    """Return a date axis whose title names `time_zone`."""
    return make_axis(f"Time ({time_zone.name})", type="date", **options)


def make_evidence_axis(minimum: float, maximum: float) -> Json:
    """Return a logarithmic axis of the health index, from `minimum` to `maximum`."""
    return make_axis(
        "Evidence (× threshold)",
        type="log",
        range=to_list(np.log10([minimum, maximum])),
        dtick=1 if maximum / minimum > 100 else "D2",
        tickformat=",~r",
        minorloglabels="complete",
    )


def make_line(name: str, x: object, y: object, color: str = BLUE, **line_options: object) -> Json:
    """Return a plotly line trace. `line_options` are attributes of its `line`."""
    line = {"color": color, "width": 1.6, **line_options}
    return {"type": "scatter", "mode": "lines", "name": name, "x": x, "y": y, "line": line}


def make_compared_line(article: str, x: object, y: object) -> Json:
    """Return the trace of an `article` that is overlaid on the selected one."""
    return make_line(escape_label(article), x, y, PURPLE, width=1.2, dash="3,2")


def make_figure(traces: list[Json], **layout: object) -> Json:
    """Return a plotly figure. `layout` overrides the attributes of the default layout."""
    return {
        "data": traces,
        "layout": {
            "font": {"family": _FONT_FAMILY, "size": 12, "color": TEXT_COLOR},
            "margin": {"l": 56, "r": 16, "t": 28, "b": 44},
            "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"},
            "hoverlabel": {"bgcolor": "white", "font": {"color": TEXT_COLOR}, "namelength": -1},
            "modebar": {"bgcolor": "white", "color": GREY, "activecolor": TEXT_COLOR},
            **layout,
        },
    }
