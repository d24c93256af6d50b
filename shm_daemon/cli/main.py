"""The `shm-daemon` command: its subcommands, and its exit status."""

import atexit
import gc
import io
import os
import sys
import threading
from contextlib import suppress

import typer

from shm_daemon.cli import (
    analyze,
    baseline,
    check,
    control,
    damage,
    demo,
    export,
    inspect,
    learn,
    mistuning,
    probe,
    replay,
    report,
    resend,
    run,
)
from shm_daemon.common.compile_helper import compile_helper
from shm_daemon.errors import InputError

app = typer.Typer(
    help="A streaming structural-health monitor for spin rigs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
)
for module in (
    *(demo, run, control, baseline, report, export, probe, replay, inspect),
    *(learn, check, analyze, damage, mistuning),
):
    app.add_typer(module.commands)
app.add_typer(resend.commands)


def main() -> None:
    """Set up the process, run the command line, and exit."""
    # Our matrices are small: BLAS threads would only busy-wait, and take cores from other rigs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    compile_helper.enable("shm_daemon.monitor.warm_up")
    gc.set_threshold(20_000)  # ten times the default, which costs the imports 50 ms
    atexit.register(gc.freeze)  # collecting Numba's objects at exit is a quarter of a short `check`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        run_app()
    except SystemExit as request:
        # A thread that is still compiling would abort in LLVM's teardown. All is saved by now.
        if any(thread.daemon for thread in threading.enumerate()):
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(int(request.code or 0))
        raise


def run_app() -> None:
    """Run the command line. An input or I/O error prints one line, and exits with status 2."""
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        print(f"error: {prefix}{error.strerror or error}", file=sys.stderr)
        sys.exit(2)
