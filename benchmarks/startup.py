"""From the launch of `shm-daemon run` to its first stop request and its first result.

A backlog that exceeds a limit waits at the broker, so that no time is spent waiting for data.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.daemon import RMS_LIMIT, StopListener, Workload
from shm_daemon.common import mqtt_client
from shm_daemon.errors import InputError
from tests.servers import Daemon, Mosquitto, wait_until
from tests.service.fixtures import BROKER_CONFIG, read_stored_results

BACKLOG_S, REPEATS = 3, 3
POLL_INTERVAL_S = 0.05


def measure_start(directory, workload, *, is_cold, has_baseline):
    """Return the seconds from the launch to the stop request, and to the first window's result."""
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory / "mq", BROKER_CONFIG))
        stream = {"type": "cpsens", "topic": "cpsens/#", "fs": workload.rate_hz}
        rig = {"streams": [stream], "limits": [{"above": RMS_LIMIT}]}
        if has_baseline:
            workload.write_baseline(directory / "baseline")
            rig["baseline"] = directory / "baseline"
        hook = {"type": "mqtt", "url": broker.url, "stop_on": ["limit"]}
        config = {"mqtt": {"url": broker.url}, "hooks": [hook], "rigs": {"pit": rig}}
        daemon = stack.enter_context(Daemon(directory / "daemon", config))
        process = psutil.Process(daemon.process.pid)
        wait_until(lambda: not process.children() and process.cpu_percent(0.5) < 3)
        daemon.kill()

        settings = mqtt_client.MqttSettings(url=broker.url)
        client = stack.enter_context(mqtt_client.open_connection(settings))
        listener, get_samples, start_s = StopListener(client), workload.make_signal(1), time.time()
        for index in range(0, BACKLOG_S * workload.rate_hz, workload.block_samples):
            samples = 3 * get_samples(index, workload.block_samples)
            for message in workload.encode_block(
                samples, index, start_s + index / workload.rate_hz
            ):
                client.publish(*message, qos=1).wait_for_publish()
        if is_cold:
            daemon.env = {"NUMBA_CACHE_DIR": str(directory / "cache")}
        launch_s = time.monotonic()
        daemon.start(wait=False)
        while not has_result(daemon):
            time.sleep(POLL_INTERVAL_S)
        result_s = time.monotonic()
        stop_helpers(daemon.process)
        return min(listener.stop_received_s.values()) - launch_s, result_s - launch_s


def has_result(daemon):
    with suppress(InputError):
        return bool(read_stored_results(daemon, "detection"))
    return False


def measure_demo_start(directory, *, is_cold):
    """Return the seconds from the launch of `demo` to the first result that it prints."""
    env = os.environ | ({"NUMBA_CACHE_DIR": str(directory)} if is_cold else {})
    command, launch_s = [sys.executable, "-m", "shm_daemon", "demo"], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as demo:
        next(line for line in demo.stdout if "unknown:" in line)
        result_s = time.monotonic()
        stop_helpers(demo)
        demo.terminate()
    return result_s - launch_s


def stop_helpers(process):
    for helper in psutil.Process(process.pid).children():
        helper.kill()


def main():
    for is_cold in True, False:
        times_s = []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as directory:
                times_s.append(measure_demo_start(Path(directory), is_cold=is_cold))
        cache = "empty" if is_cold else "filled"
        print(f"demo, {cache} Numba cache: first result after {statistics.median(times_s):.2f} s")
    for channel_count in 4, 64:
        workload = Workload("cpsens", channel_count, 51_200, 12_800)
        for is_cold, has_baseline in (True, False), (True, True), (False, True):
            times_s = []
            for _ in range(REPEATS):
                with tempfile.TemporaryDirectory() as directory:
                    options = {"is_cold": is_cold, "has_baseline": has_baseline}
                    times_s.append(measure_start(Path(directory), workload, **options))
            stop_s, result_s = map(statistics.median, zip(*times_s, strict=True))
            print(
                f"{channel_count} channels, {'empty' if is_cold else 'filled'} Numba cache, "
                f"{'a' if has_baseline else 'no'} baseline: stop request after {stop_s:.2f} s, "
                f"first result after {result_s:.2f} s"
            )


if __name__ == "__main__":
    main()
