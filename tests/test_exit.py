"""The command's exit while a background thread, such as the compiler's, is still running."""

import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys, time
from shm_daemon.cli import main
from shm_daemon.errors import InputError
from shm_daemon.service.concurrency import start_thread

@main.app.command()
def background(fails: bool = False):
    start_thread(lambda: time.sleep(60), "compile kernels")
    atexit.register(print, "teardown")
    print("result")
    if fails:
        raise InputError("the port is in use")

main.main()
"""


@pytest.mark.parametrize(
    ("options", "status", "stderr"), [([], 0, ""), (["--fails"], 2, "error: the port is in use\n")]
)
def test_exit_skips_the_teardown_and_keeps_output_and_status(options, status, stderr):
    command = [sys.executable, "-c", SCRIPT, "background", *options]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (status, "result\n", stderr)
