"""`learn`, `check`, `analyze` and start-up."""

import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import scipy.signal

from benchmarks.common import measure_cpu_seconds
from shm_daemon import api
from shm_daemon.dsp.welch import compute_segment_length
from shm_daemon.simulation.rotor import Rotor, RotorSimulator

RPM = 6000.0


class RecordingSpec(NamedTuple):
    """The format of a simulated recording."""

    channel_count: int = 24
    rate_hz: int = 25_600
    speed: Literal["rpm", "tach", "no speed"] = "rpm"
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.channel_count} channels at {self.rate_hz} Hz, {self.speed}, {self.dtype}"


def write_simulated_recording(
    path: Path, spec: RecordingSpec, duration_s: int, seed: int
) -> np.ndarray:
    """Write a recording that repeats each minute; return its vibration [channel, sample]."""
    simulator = RotorSimulator(Rotor.make_composite(spec.channel_count, spec.rate_hz), seed)
    rows = slice(spec.channel_count + (spec.speed == "tach"))
    minute = np.hstack([simulator.run(spec.rate_hz, RPM)[rows] for _ in range(min(duration_s, 60))])
    if spec.dtype == "int16":
        minute = np.rint(minute * (20_000 / np.abs(minute).max()))
    samples = np.tile(minute.astype(spec.dtype), max(duration_s // 60, 1))
    rpm = RPM if spec.speed == "rpm" else None
    frames = np.ascontiguousarray(samples.T)
    api.write_recording(path, frames, spec.rate_hz, simulator.channels[rows], rpm)
    return samples[: spec.channel_count]


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the minimum wall time in s of three runs, and the last one's peak RSS in MB."""
    print_peak_rss = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    code = f"from shm_daemon.cli.main import main\ntry: main()\nfinally: {print_peak_rss}"
    times_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, check=True
        )
        times_s.append(time.perf_counter() - start_s)
    return min(times_s), int(process.stdout.split()[-1]) / 1024


def benchmark_check(directory: Path, spec: RecordingSpec, duration_s: int) -> None:
    write_simulated_recording(directory / "healthy.npz", spec, 30, seed=0)
    baseline = api.learn([api.open_recording(directory / "healthy.npz")])
    baseline.save(directory / "baseline")
    samples = write_simulated_recording(directory / "long.npz", spec, duration_s, seed=1)
    segment_length = compute_segment_length(spec.rate_hz, api.SpectrumSettings())
    path = directory / "long.npz"
    check_s, analyze_s, scipy_s = measure_cpu_seconds(
        lambda: api.check(baseline, api.open_recording(path)),
        lambda: deque(api.analyze([api.open_recording(path)], baseline=baseline), 0),
        lambda: scipy.signal.welch(samples, spec.rate_hz, nperseg=segment_length),
        repeats=2,
    )
    print(f"{spec}, {duration_s} s: scipy.signal.welch alone {scipy_s:.3f} s")
    for cpu_s, arguments in (
        (check_s, ("check", directory / "baseline", path)),
        (analyze_s, ("analyze", path, "--baseline", directory / "baseline")),
    ):
        wall_s, peak_mb = measure_command(*arguments)
        print(
            f"  {arguments[0]}: {cpu_s:.3f} s ({scipy_s / cpu_s:.1f}x); "
            f"the command {wall_s:.2f} s, {peak_mb:.0f} MB"
        )


def benchmark_learn(directory: Path, duration_s: int) -> None:
    write_simulated_recording(directory / "healthy.npz", RecordingSpec(8), duration_s, seed=0)
    (cpu_s,) = measure_cpu_seconds(
        lambda: api.learn([api.open_recording(directory / "healthy.npz")]), repeats=2
    )
    print(f"learn, 8 channels, {duration_s} s: {cpu_s:.2f} s")


def main() -> None:
    print(f"--help: {measure_command('--help')[0]:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for spec, duration_s in (
            (RecordingSpec(2), 4),
            (RecordingSpec(), 24),
            (RecordingSpec(), 240),
            (RecordingSpec(speed="no speed"), 240),
            (RecordingSpec(speed="tach"), 240),
            (RecordingSpec(dtype="int16"), 240),
            (RecordingSpec(rate_hz=51_200), 120),
            (RecordingSpec(64, 51_200), 60),
        ):
            benchmark_check(Path(directory), spec, duration_s)
        for duration_s in 60, 600:
            benchmark_learn(Path(directory), duration_s)


if __name__ == "__main__":
    main()
