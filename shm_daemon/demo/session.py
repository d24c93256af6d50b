"""Configures the demo's daemon as a user would, and publishes the simulated signals to it."""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import yaml

from shm_daemon.common.mqtt_client import MqttSettings, open_connection
from shm_daemon.config.model import Config, load_config
from shm_daemon.demo.broker import open_embedded_broker
from shm_daemon.demo.console_output import print_results
from shm_daemon.demo.rigs import DemoRig
from shm_daemon.dsp.settings import SpectrumSettings
from shm_daemon.dsp.welch import compute_window_length
from shm_daemon.recordings.json_payload import encode_block
from shm_daemon.records.inputs import Block
from shm_daemon.service.daemon import Daemon
from shm_daemon.web.server import FALLBACK_PORT_COUNT, install_stop_signal_handlers, serve_daemon

_BLOCK_DURATION_S = 0.25
_PUBLISH_TIMEOUT_S = 5.0
"""For the broker's acknowledgement. Empirical."""
_STARTUP_POLL_INTERVAL_S = 0.05
_SILENCE_S = 120
"""One thread simulates all rigs, so each is silent while another's history is published."""


async def run_demo(
    rigs: Sequence[DemoRig],
    directory: Path,
    duration_s: float | None,
    speed_factor: float,
    influxdb_url: str | None,
) -> None:
    """Run a broker, a daemon with its files in `directory`, and `rigs`.

    Simulated time passes `speed_factor` times as fast as real time. The demo ends after
    `duration_s` of real time, or on SIGINT or SIGTERM.
    """
    async with open_embedded_broker() as broker_url:
        config = _write_config(directory, rigs, broker_url, influxdb_url)
        daemon = Daemon(config)
        stop, stop_publisher = install_stop_signal_handlers(), threading.Event()
        daemon_task = asyncio.create_task(
            serve_daemon(daemon, stop, fallback_port_count=FALLBACK_PORT_COUNT)
        )
        daemon_task.add_done_callback(lambda _: stop.set())
        while not stop.is_set() and any(rig.problem for rig in daemon.rigs.values()):  # noqa: ASYNC110
            await asyncio.sleep(_STARTUP_POLL_INTERVAL_S)
        print(f"The live page: {daemon.url}\nCtrl-C ends the demo.\n", flush=True)

        # A fast demo starts in the past, so that it ends at the present.
        start_s = time.time() - (duration_s or 0) * (speed_factor - 1)
        printer_task = asyncio.create_task(print_results(config.state_dir, config.rigs, start_s))
        publisher_task = asyncio.create_task(
            asyncio.to_thread(
                _publish_blocks,
                config.mqtt,
                rigs,
                start_s,
                duration_s,
                speed_factor,
                stop_publisher,
                lambda: any(r.get_status().condition != "unknown" for r in daemon.rigs.values()),
            )
        )
        publisher_task.add_done_callback(lambda _: stop.set())
        await stop.wait()
        stop_publisher.set()
        try:
            await asyncio.gather(publisher_task, daemon_task)
        finally:
            printer_task.cancel()
            await asyncio.wait([printer_task])


def _write_config(
    directory: Path, rigs: Sequence[DemoRig], broker_url: str, influxdb_url: str | None
) -> Config:
    """Write `config.yaml` and the files that it names into `directory`; return it, loaded."""
    sink = {"type": "influxdb", "url": influxdb_url, "database": "shm"}
    config = {
        "mqtt": {"url": broker_url, "version": "3.1.1"},
        "storage": {"raw_log_mb": 200, "store_mb": 200, "captures_mb": 100},
        "sinks": [sink] if influxdb_url else [],
        "rigs": {
            rig.name: {"streams": [{"type": "json", "topic": _get_topic(rig)}]}
            | {"silence_s": _SILENCE_S}
            | rig.prepare_config(directory)
            for rig in rigs
        },
    }
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None))
    return load_config(path)


def _get_topic(rig: DemoRig) -> str:
    return f"shm/{rig.name}/vibration"


def _publish_blocks(
    mqtt: MqttSettings,
    rigs: Sequence[DemoRig],
    start_s: float,
    duration_s: float | None,
    speed_factor: float,
    stop: threading.Event,
    has_result: Callable[[], bool],
) -> None:
    """Publish each rig's history at once, and then its further blocks as they become due."""
    with open_connection(mqtt) as client:

        def publish_block(rig: DemoRig, block_index: int) -> None:
            payload = encode_block(_simulate_block(rig, block_index, start_s))
            client.publish(_get_topic(rig), payload, qos=1).wait_for_publish(_PUBLISH_TIMEOUT_S)

        for rig in rigs:
            window_length = compute_window_length(rig.sample_rate_hz, SpectrumSettings())
            window_blocks = math.ceil(window_length / rig.sample_rate_hz / _BLOCK_DURATION_S)
            history_indices = range(-int(rig.history_s / _BLOCK_DURATION_S), 0)
            for count, block_index in enumerate(history_indices, 1):
                publish_block(rig, block_index)
                # At the first start, more data would only slow the compiler down.
                while count == window_blocks and not (has_result() or stop.is_set()):
                    stop.wait(_STARTUP_POLL_INTERVAL_S)
        origin_s = time.monotonic()
        for block_index in itertools.count():
            due_s = block_index * _BLOCK_DURATION_S / speed_factor
            if due_s >= (duration_s or math.inf) or stop.wait(origin_s + due_s - time.monotonic()):
                break
            for rig in rigs:
                publish_block(rig, block_index)


def _simulate_block(rig: DemoRig, block_index: int, start_s: float) -> Block:
    """Return `rig`'s next block. Block 0 begins at `start_s`; its history has negative indices."""
    rate_hz = rig.sample_rate_hz
    sample_count = int(_BLOCK_DURATION_S * rate_hz)
    times_s = block_index * _BLOCK_DURATION_S + np.arange(sample_count) / rate_hz
    samples = rig.simulate_samples(times_s).astype(float).round(4)
    sample_index = block_index * sample_count + int(rig.history_s * rate_hz)
    return Block("", rig.channels, samples, rate_hz, start_s + times_s[0], sample_index)
