"""Commands and panels at their usual size, and at ten times that. A linear one gives 10x.

python -m benchmarks.scaling [CASE ...]
"""

import io
import math
import sys
import tempfile
from collections import deque
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from msgspec.structs import replace

from benchmarks.commands import RecordingSpec, write_simulated_recording
from benchmarks.common import measure_cpu_seconds
from benchmarks.daemon import Workload
from benchmarks.web import fill_store
from shm_daemon import api
from shm_daemon.cli.main import app
from shm_daemon.records.cycles import Cycle
from shm_daemon.records.inputs import Message
from shm_daemon.records.mistuning import BladeResponse
from shm_daemon.records.modes import DwellModes, Mode
from shm_daemon.records.sweep import Sweep
from shm_daemon.simulation.fatigue import FatigueRotor, FatigueTest
from shm_daemon.storage.queries import History
from shm_daemon.storage.raw_history import ExcerptDirectory
from shm_daemon.storage.store import Store, get_store_path
from shm_daemon.storage.wal import WriteAheadLog
from shm_daemon.web.formatting import TimeZone
from shm_daemon.web.report import render_report
from shm_daemon.web.selection import Selection
from shm_daemon.web.view import make_live_view
from tests.web import fixtures

CHANNELS = tuple("abcd")
RECORD_INTERVAL_S = 40


def prepare_export(directory, count, *, block_samples):
    """Return a job that exports `count` seconds of 16 channels at 25.6 kHz from the log."""
    workload = Workload("cpsens", 16, 25_600, block_samples)
    store_path = get_store_path(directory, "pit")
    store_path.parent.mkdir()
    with Store(store_path) as store:
        store.commit(fixtures.make_window_results(1, CHANNELS))
    log, samples = (
        WriteAheadLog(store_path.with_name("log"), 2**32),
        np.ones((16, block_samples), "f4"),
    )
    for index in range(0, count * workload.rate_hz, block_samples):
        time_s = fixtures.START_S + index / workload.rate_hz
        log.append([Message(*m, time_s) for m in workload.encode_block(samples, index, time_s)])
        if index % workload.rate_hz == 0:
            log.sync()  # which frees the frames' memory
    rig = {"streams": [{"type": "cpsens", "fs": workload.rate_hz}]}
    (directory / "config.yaml").write_text(yaml.safe_dump({"state_dir": ".", "rigs": {"pit": rig}}))

    def run_export():
        with tempfile.TemporaryDirectory(dir=directory) as output, redirect_stdout(io.StringIO()):
            app(["export", "-c", f"{directory}/config.yaml", "-o", output], standalone_mode=False)

    return run_export


def prepare_thinning(directory, count):
    """Return a job that halves `count` excerpts, as after a lowered budget."""
    excerpts = ExcerptDirectory(directory)
    excerpts.get_path("disc", 0, "", 1).parent.mkdir(parents=True)

    def refill_and_thin():
        for index in range(count):
            excerpts.get_path("disc", 1000 * index, f"{index % 5}rpm", 1).write_bytes(b"x")
        excerpts.thin_excerpts(count / 2)

    return refill_and_thin


def prepare_fatigue_analysis(_directory, count):
    """Return a job that analyzes `count` cycles."""
    test = FatigueTest(FatigueRotor.make_random(seed=1), 10, None)
    samples = np.tile(test.run_cycling(10 * 10 * 5120).astype("f4"), count // 10)
    recording = api.Recording.from_arrays(samples.T, 5120, test.channels)
    return lambda: deque(api.analyze([recording]), 0)


def prepare_baseline_add(directory, count):
    """Return a job that adds `count` seconds of 8 channels to a baseline."""
    paths = directory / "healthy.npz", directory / "more.npz"
    for seed, (path, duration_s) in enumerate(zip(paths, (60, count), strict=True)):
        write_simulated_recording(path, RecordingSpec(8), duration_s, seed)
    baseline = api.learn([api.open_recording(paths[0])])
    return lambda: api.learn([api.open_recording(paths[1])], extending=baseline, accept=True)


def make_cycle_results(index, time_s):
    rpm = np.linspace(3000, 9000, 100)[:, None, None] * np.ones((len(CHANNELS), 4))
    sweep = Sweep(CHANNELS, (1.0, 2.0, 3.0, 4.0), "run-up", rpm, 1j * rpm, True, False)
    cycle = Cycle(index + 1, 9000.0, "a", (1e-5 * index, 0.0), 1e-5 * index)
    return [fixtures.make_result(time_s, record) for record in (cycle, sweep)]


def make_mode_results(index, time_s):
    modes = tuple(Mode(n, 200.0 * n, 0.1, 0.01, 0.001, 0.0, 0.001) for n in range(1, 9))
    return [fixtures.make_result(time_s, DwellModes(index // 3 + 1, 6000.0, 120.0, modes))]


def make_mistuning_results(_index, time_s):
    rpm, by_blade = np.linspace(9500, 10500, 120), np.linspace(1, 2, 18)
    response = BladeResponse(by_blade, 1e4 + by_blade, 660 + by_blade, by_blade / 1e3, rpm, rpm)
    return [fixtures.make_result(time_s, replace(fixtures.make_mistuning(), response=response))]


def make_outage_results(index, time_s):
    fields = {"kind": "sensor", "id": f"{index:012x}", "subject": CHANNELS[index % 4]}
    fields |= {"level": "warning", "details": {"channels": {fields["subject"]: "flat"}}}
    events = (time_s, "raised"), (time_s + 9, "cleared")
    return [fixtures.make_alarm_result(*event, **fields) for event in events]


def prepare_panels(directory, count, *, make_results, is_report):
    """Return a job that makes a first view, or the report, of `count` of `make_results`."""
    store, status = Store(directory / "store.sqlite"), fixtures.make_status(CHANNELS)
    fill_store(store, [CHANNELS], count * RECORD_INTERVAL_S, RECORD_INTERVAL_S, 5)
    store.commit(r for n in range(count) for r in make_results(n, n * RECORD_INTERVAL_S))
    if is_report:
        return lambda: render_report(History(store), "pit", fixtures.ARTICLE, status, TimeZone(), 0)
    return lambda: make_live_view(History(store), status, Selection(span_s=math.inf), TimeZone())


CASES = {
    "export": (partial(prepare_export, block_samples=6400), 30, "s of 16 channels"),
    "export-small-messages": (partial(prepare_export, block_samples=128), 3, "s of 16 channels"),
    "excerpt-thinning": (prepare_thinning, 300, "excerpts"),
    "analyze-fatigue": (prepare_fatigue_analysis, 100, "cycles"),
    "baseline-add": (prepare_baseline_add, 60, "s of 8 channels"),
    **{
        f"{output}-{unit}": (
            partial(prepare_panels, make_results=make_results, is_report=output == "report"),
            count,
            unit,
        )
        for make_results, count, unit in (
            (make_cycle_results, 1000, "cycles"),
            (make_mode_results, 700, "modes"),
            (make_mistuning_results, 500, "sweeps"),
            (make_outage_results, 200, "outages"),
        )
        for output in ("page", "report")
    },
}


def main():
    print("| case | usual size | CPU time | at ten times the size | factor |\n" + "|---" * 5 + "|")
    for name in sys.argv[1:] or CASES:
        prepare_job, count, unit = CASES[name]
        times_s = []
        for size in count, 10 * count:
            with tempfile.TemporaryDirectory() as directory:
                times_s += measure_cpu_seconds(prepare_job(Path(directory), size), repeats=1)
        small_s, large_s = times_s
        print(
            f"| {name} | {count} {unit} | {small_s:.3f} s | {large_s:.3f} s "
            f"| {large_s / small_s:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
