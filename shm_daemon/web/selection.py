"""The part of a rig's history that the page's user has selected."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from shm_daemon.errors import InputError
from shm_daemon.records.results import RigStatus
from shm_daemon.settings import format_suggestion
from shm_daemon.storage.queries import History, TimeRange

type _EpochSeconds = Annotated[float, Meta(ge=-1e11, le=1e11)]
"""By the data's clock. The bounds exclude NaN, and years that cannot be formatted."""


class Selection(Struct, frozen=True):
    """The query parameters of a view or a report."""

    article: str | None = None
    """Default: the mounted one."""
    compared_article: str | None = None
    """Another one, whose trends and last spectrum are overlaid."""
    channel: str | None = None
    previous_channel: str | None = None
    """The one that the page displays, which is kept unless another is more urgent."""
    span_s: Annotated[float, Meta(gt=0)] = 3600
    """Trends cover so much of the article's end, unless `start_s` or `end_s` is given."""
    start_s: _EpochSeconds = -math.inf
    end_s: _EpochSeconds = math.inf
    cursor_s: _EpochSeconds | None = None
    """The time of the single spectrum, vector and sensor readings. Default: the range's end."""
    reference_s: _EpochSeconds | None = None
    """The time of a further spectrum to overlay."""
    reference_article: str | None = None
    utc_offset_s: Annotated[int, Meta(gt=-86400, lt=86400)] = 0

    def __post_init__(self) -> None:
        if self.start_s >= self.end_s:
            raise InputError("the range's start (start_s) must be before its end (end_s)")

    def resolve_article(self, history: History, status: RigStatus) -> str:
        """Return the selected article's name. Raises `InputError` if the rig has not had it."""
        names = list_article_names(history, status)
        for name in self.article, self.compared_article:
            if name is not None and name not in names:
                suggestion = format_suggestion(name, names)
                raise InputError(f"{status.rig} has had no article {name!r}; {suggestion}")
        return self.article or status.article

    def get_reference(self, default_article: str) -> TimeRange | None:
        """Return the range that ends at `reference_s`, if that is given."""
        if self.reference_s is None:
            return None
        article = self.reference_article or default_article
        return TimeRange(article, -math.inf, self.reference_s, ends_at_last_arrival=False)


def list_article_names(history: History, status: RigStatus) -> list[str]:
    """Return the articles that have results, by their latest result, and the mounted one last."""
    names = (article.name for article in history.store.list_articles())
    return [*(name for name in names if name != status.article), status.article]
