"""Options and output that the commands share.

Every command imports its heavy modules only when it runs, so that `--help` is quick.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shm_daemon.errors import InputError

if TYPE_CHECKING:
    from shm_daemon.config.model import Config


DEFAULT_CONFIG = Path("config.yaml")

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", help="The config file.")]
RigName = Annotated[str | None, typer.Option("--rig", help="Which of the config's rigs.")]
SampleRate = Annotated[
    float | None, typer.Option("--fs", help="The sample rate in Hz, where a file lacks it.")
]
Variable = Annotated[
    str | None,
    typer.Option(
        "--variable",
        help="The variables or groups to read, where a file has several; takes wildcards.",
    ),
]
TimeColumn = Annotated[
    str | None,
    typer.Option(
        "--time-column", help="The time column, by name or number; `none` ignores all times."
    ),
]
Channels = Annotated[
    str | None,
    typer.Option(
        "--channels", help="The channels to read, by name, wildcard or column number: a,b*,5."
    ),
]


def read_config(config_file: Path | None) -> Config:
    """Load `config_file`, or by default ./config.yaml."""
    from shm_daemon.config.model import load_config

    return load_config(config_file or DEFAULT_CONFIG)


def read_optional_config(config_file: Path | None) -> Config | None:
    """Load as `read_config` does, but return None if the default file does not exist."""
    return read_config(config_file) if config_file or DEFAULT_CONFIG.exists() else None


def require_writable(output: Path, source: Path | None = None) -> None:
    """Raise `InputError` if `output` cannot be a file, or is `source`. Call it before the work."""
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no directory {output.parent}")
    if output.is_dir():
        raise InputError(f"cannot write {output}: it is a directory")
    if source and output.exists() and output.samefile(source):
        raise InputError(f"{output} is the input; write to another file")


def require_posix(command: str) -> None:
    """Raise `InputError` on a system without the file locks that the daemon needs."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise InputError(
            f"`{command}` runs on Linux, and on Windows under WSL 2 or Docker, because the daemon "
            "needs POSIX file locks and signals; the other commands run here"
        ) from None


def start_logging(level: str = "INFO") -> None:
    """Log to standard error, but not for libraries, whose URLs and headers may hold secrets."""
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().addHandler(logging.NullHandler())
    for name in "shm_daemon", "shm_plugins", "asyncio":
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)


def format_local_time(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time_s))


def print_json(value: object) -> None:
    """Print `value` as one line of JSON. NaN becomes null."""
    import msgspec

    print(msgspec.json.encode(value, enc_hook=lambda array: array.tolist()).decode(), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print aligned columns, which wrap only on a terminal."""
    from rich.console import Console
    from rich.table import Table

    table = Table(title=title or None, title_justify="left", box=None, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # Users' names are text, not markup; and a pipe has no width to wrap at.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


@contextmanager
def show_progress_bar(description: str, total: float | None) -> Iterator[Callable[[int], object]]:
    """Display a bar on standard error, if it is a terminal; yield the function to advance it."""
    if not sys.stderr.isatty():
        yield lambda _count: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda count: bar.advance(task, count)


def track_progress[T](
    items: Iterable[T], description: str, total: float | None = None
) -> Iterator[T]:
    """Yield `items`, and advance a progress bar by one for each."""
    with show_progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
