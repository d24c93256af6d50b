"""The raw signal's history in a running daemon, and `export` of it."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

from tests.servers import Daemon, Mosquitto, wait_until
from tests.service.fixtures import (
    BROKER_CONFIG,
    RATE_HZ,
    START_S,
    WINDOW_S,
    SimulatedStream,
    make_config,
    post_command,
    publish,
    read_stored_results,
    wait_until_processed,
)

LEARNING_S, HEALTHY_S, CRACKED_S, OVERLOAD_S = 120, 200, 31, 1
ALARM_KEYS = ("id", "kind", "level", "state", "time")


def format_time(offset_s):
    return datetime.fromtimestamp(START_S + offset_s, UTC).isoformat()


def export_signal(daemon, directory, *options):
    """Return the samples of each exported file by the index of its first, and check them."""
    process = daemon.run_cli("export", "-o", directory, "--json", *options)
    assert (process.returncode, process.stderr) == (0, "")
    sent, samples_by_index = np.hstack(daemon.stream.sent_samples).T, {}
    for file in map(json.loads, process.stdout.splitlines()):
        index = round((file["start"] - START_S) * RATE_HZ)
        samples_by_index[index] = samples = np.load(file["file"])["samples"]
        np.testing.assert_allclose(samples, sent[index : index + len(samples)], rtol=1e-6)
    return samples_by_index


def analyze_alarms(daemon, directory):
    process = daemon.run_cli("analyze", directory, "--json")
    assert process.returncode == 0, process.stderr
    lines = map(json.loads, process.stdout.splitlines())
    return [{key: line[key] for key in ALARM_KEYS} for line in lines if line["type"] == "alarm"]


def read_live_alarms(daemon):
    events = (result.record for result in read_stored_results(daemon, "alarm"))
    return [{k: getattr(e, k) for k in ALARM_KEYS} for e in events if e.kind != "daemon"]


@pytest.fixture(scope="module")
def failed_test(require_program, tmp_path_factory):
    """A daemon that has learned a rotor, which cracked and then burst in its last message."""
    require_program(Mosquitto.program)
    stream = SimulatedStream()
    payloads = stream.make_payloads(HEALTHY_S)
    stream.inject_crack()
    payloads += stream.make_payloads(CRACKED_S - OVERLOAD_S)
    payloads += stream.make_payloads(OVERLOAD_S, gain=30)
    with Mosquitto(tmp_path_factory.mktemp("mq"), BROKER_CONFIG) as broker:
        config = make_config(broker, learning_s=LEARNING_S, article="disc-7")
        with Daemon(tmp_path_factory.mktemp("daemon"), config) as daemon:
            publish(broker, payloads)
            wait_until_processed(daemon, len(payloads))
            daemon.stream = stream
            yield daemon


def test_entire_test_is_exported_and_analyze_repeats_its_alarms(failed_test, tmp_path):
    (samples,) = export_signal(failed_test, tmp_path / "all").values()
    assert len(samples) == (HEALTHY_S + CRACKED_S) * RATE_HZ
    assert not list((tmp_path / "all").glob("*.baseline"))
    expected = read_live_alarms(failed_test)
    assert {alarm["kind"] for alarm in expected} == {"damage", "limit"}
    assert analyze_alarms(failed_test, tmp_path / "all") == expected


def test_range_starts_with_a_live_window_and_has_its_baseline(failed_test, tmp_path):
    start_s = HEALTHY_S - 30
    exported = export_signal(failed_test, tmp_path, "--from", format_time(start_s + 0.7 * WINDOW_S))
    assert list(exported) == [start_s * RATE_HZ]
    assert analyze_alarms(failed_test, tmp_path) == read_live_alarms(failed_test)


def test_range_ends_at_the_given_sample(failed_test, tmp_path):
    (samples,) = export_signal(failed_test, tmp_path, "--to", format_time(10.5)).values()
    assert len(samples) == 10.5 * RATE_HZ


def test_empty_range_and_used_directory_are_refused(failed_test, tmp_path):
    process = failed_test.run_cli("export", "-o", tmp_path / "new", "--from", format_time(9000))
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no signal of disc-7 in this range" in process.stderr
    (tmp_path / "notes.txt").touch()
    assert "is not empty" in failed_test.run_cli("export", "-o", tmp_path).stderr


def test_budget_holds_the_recent_signal_and_excerpts_of_the_entire_test(
    start_mosquitto, start_daemon, baseline, tmp_path
):
    broker, budget_mb, duration_s = start_mosquitto(*BROKER_CONFIG), 10, 900
    config = make_config(broker, baseline=baseline) | {"storage": {"raw_log_mb": budget_mb}}
    daemon = start_daemon(config)
    daemon.stream = stream = SimulatedStream()
    for _ in range(duration_s // 100):  # a backlog would take the place of the past
        publish(broker, payloads := stream.make_payloads(100))
        wait_until_processed(daemon, len(stream.sent_samples))
    assert len(payloads[0]) * duration_s > 2e6 * budget_mb

    def is_within_budget():
        directory = daemon.state_dir / "pit"
        paths = [*directory.glob("log/*.log"), *directory.glob("excerpts/*/*.npz")]
        return 0.8 < sum(path.stat().st_size for path in paths) / (1e6 * budget_mb) <= 1

    assert daemon.stop() == 0
    wait_until(is_within_budget, 1)
    exported = export_signal(daemon, tmp_path)
    *excerpt_starts_s, recent_start_s = np.array(list(exported)) / RATE_HZ
    assert recent_start_s * RATE_HZ + len(exported[max(exported)]) == duration_s * RATE_HZ
    assert (duration_s - recent_start_s) * len(payloads[0]) > 0.6e6 * budget_mb
    assert excerpt_starts_s[0] < duration_s / 16  # a frame can be a 16th of the budget
    assert not analyze_alarms(daemon, tmp_path)


def test_export_has_only_the_signal_and_the_baseline_of_its_article(
    mosquitto, start_daemon, baseline, tmp_path
):
    daemon = start_daemon(make_config(mosquitto, baseline=baseline, article="a"))
    daemon.stream = stream = SimulatedStream()
    for duration_s, command, fields in (
        (9, "article", {"article": "b"}),  # each within a window
        (5, "article", {"article": "a"}),
        (7, "learn", {"duration_s": 100}),
        (130, "restore-baseline", {"name": "a-1"}),
        (9, "test-alarm", {}),
    ):
        publish(mosquitto, stream.make_payloads(duration_s))
        wait_until_processed(daemon, len(stream.sent_samples))
        assert post_command(daemon, command, **fields)[0] == 200

    def export_range(name, *options):
        """Return the article, the baseline, and each recording's start and end in seconds."""
        exported = export_signal(daemon, tmp_path / name, *options)
        manifest = json.loads((tmp_path / name / "export.json").read_text())
        spans_s = [(i / RATE_HZ, (i + len(x)) / RATE_HZ) for i, x in exported.items()]
        return manifest["article"], manifest["baseline"], spans_s

    assert export_range("b", "--article", "b") == ("b", None, [(9, 14)])
    options = "--from", format_time(10), "--to", format_time(13)
    assert export_range("within b", *options) == ("b", None, [(9, 13)])
    options = "--article", "a", "--to", format_time(20)
    assert export_range("a", *options) == ("a", "a-1.baseline", [(0, 9), (14, 20)])
    options = "--from", format_time(145), "--to", format_time(150)
    assert export_range("relearned", *options)[:2] == ("a", "a-2.baseline")
    assert "baseline changed" in daemon.run_cli("export", "-o", tmp_path / "all").stderr
