"""Files that a release wrote load without data loss. README.md describes the fixtures.

msgspec ignores unknown keys and fills in defaults, so a renamed field loses its data with no
error. Change the code or add a migration when a test here fails; never change a fixture.
"""

import csv
import json
import math
import shutil
import sqlite3
import struct
import subprocess
import sys
import tarfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import yaml
from msgspec.structs import asdict

from shm_daemon import api
from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.damage.analyzer import DamageAnalyzerState
from shm_daemon.analyzers.mistuning.trend import ArticleTrendState
from shm_daemon.analyzers.protocol import LearningRequest
from shm_daemon.analyzers.registry import unpack_result
from shm_daemon.common.serialization import convert_data, pack, unpack
from shm_daemon.config.rig import RigSettings
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.records.inputs import MountArticle
from shm_daemon.records.results import RigStatus
from shm_daemon.service.session import SessionState
from shm_daemon.storage.commits import Committer
from shm_daemon.storage.store import Store, get_store_path
from shm_daemon.storage.wal_segments import Batch
from tests.servers import Daemon, InfluxDB, Mosquitto, Webhook, send_http_request, wait_until

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RIG_NAMES = ("disc", "severity", "extending", "blisk", "learning", "commands")
LOG_MAGIC = b"shm-daemon raw log 1\n"
FRAME_HEADER = struct.Struct("<IQ")


def assert_subset(expected, actual, path="", **tolerance):
    """Assert that `actual` has every key and value of `expected`. It may have more keys.

    Floats must be equal, unless `tolerance` has keyword arguments for `pytest.approx`.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), path
        for key, value in expected.items():
            assert key in actual, f"{path}/{key} is missing"
            assert_subset(value, actual[key], f"{path}/{key}", **tolerance)
    elif isinstance(expected, list):
        assert isinstance(actual, list), path
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            assert_subset(*pair, f"{path}/{index}", **tolerance)
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual), path
    elif isinstance(expected, float) and tolerance:
        assert actual == pytest.approx(expected, **tolerance), path
    else:
        assert actual == expected, path


def repack(body, struct_type):
    """Load `body` as `struct_type`, pack it again, and decode that without a type."""
    return msgspec.msgpack.decode(pack(unpack(body, struct_type)))


def assert_round_trip(body, struct_type):
    assert_subset(msgspec.msgpack.decode(body), repack(body, struct_type))


def read_content(path):
    return msgspec.msgpack.decode(path.read_bytes())["content"]


def read_frames(path):
    data, offset = path.read_bytes(), len(LOG_MAGIC)
    while offset < len(data):
        length, _checksum = FRAME_HEADER.unpack_from(data, offset)
        offset += FRAME_HEADER.size + length
        yield data[offset - length : offset]


def query_stores(directory, sql):
    """Return the rows of every rig's store."""
    rows = []
    for rig in RIG_NAMES:
        with closing(sqlite3.connect(directory / "state" / rig / "store.sqlite")) as connection:
            rows += connection.execute(sql).fetchall()
    return rows


def extract_state(directory):
    """Write config.yaml, the files that it names, and state/ into `directory`."""
    with tarfile.open(FIXTURE_DIRECTORY / "state.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    shutil.copy(FIXTURE_DIRECTORY / "disc.baseline", directory)
    shutil.copytree(FIXTURE_DIRECTORY / "library", directory / "library")
    return directory


def run_cli(*arguments):
    command = [sys.executable, "-m", "shm_daemon", *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def get_rigs(daemon):
    status_code, body = send_http_request(f"{daemon.url}/api/status")
    assert status_code == 200
    return json.loads(body)["rigs"]


def query_points(influxdb, rig, measurement):
    return influxdb.query(f"SELECT * FROM {measurement} WHERE rig = '{rig}'")


def drop_daemon_alarms(events):
    """A running daemon raises and clears these by its own clock."""
    return [event for event in events if event["kind"] != "daemon"]


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    """A copy of the state directory on which no daemon runs."""
    return extract_state(tmp_path_factory.mktemp("extracted"))


@pytest.fixture(scope="module", params=["with_checkpoint", "without_checkpoint"])
def restarted(request, require_program, tmp_path_factory):
    """A daemon on a copy of the state directory, after replay and delivery have finished.

    Replay from a checkpoint recomputes part of the durable state, which can hide its loss.
    """
    require_program(Mosquitto.program)
    require_program(InfluxDB.program)
    directory = extract_state(tmp_path_factory.mktemp("restarted"))
    if request.param == "without_checkpoint":
        for path in directory.glob("state/*/checkpoint"):
            path.unlink()
    config = yaml.safe_load((directory / "config.yaml").read_text())
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory / "mosquitto"))
        influxdb = stack.enter_context(InfluxDB(directory / "influxdb"))
        webhook = stack.enter_context(Webhook())
        del config["web"]
        config["mqtt"]["url"] = broker.url
        config["sinks"][0]["url"] = influxdb.url
        config["hooks"][0]["url"] = webhook.url
        daemon = stack.enter_context(Daemon(directory, config))

        def is_idle():
            return all(
                rig["vitals"]["messages"] >= EXPECTED["rigs"][name]["message_count"]
                and not rig["vitals"]["backlog_bytes"]
                and not rig["vitals"]["sink_backlog"]
                and not rig["vitals"]["hook_backlog"]
                for name, rig in get_rigs(daemon).items()
            )

        def has_last_sweep():
            points = query_points(influxdb, "blisk", "mistuning")
            return len(points) >= len(EXPECTED["mistuning_points"])

        wait_until(has_last_sweep, 120, "the identification of the unreplayed sweep")
        wait_until(is_idle, 120, "replay and delivery")
        yield SimpleNamespace(daemon=daemon, influxdb=influxdb, webhook=webhook)


@pytest.mark.parametrize(
    ("name", "file_type"),
    [
        ("fit.model", api.MistuningModel),
        ("network.model", api.MistuningModel),
    ],
)
def test_file_round_trip_keeps_every_field(name, file_type, tmp_path):
    file_type.load(FIXTURE_DIRECTORY / name).save(tmp_path / name)

    assert_subset(read_content(FIXTURE_DIRECTORY / name), read_content(tmp_path / name))


def test_refitted_baseline_keeps_every_field_that_is_not_derived(tmp_path):
    api.Baseline.load(FIXTURE_DIRECTORY / "disc.baseline").save(tmp_path / "refitted")

    stored = read_content(FIXTURE_DIRECTORY / "disc.baseline")
    stored["groups"] = [
        {key: group[key] for key in ("channels", "scope", "examples")} for group in stored["groups"]
    ]
    assert_subset(stored, read_content(tmp_path / "refitted"))


def test_result_round_trip_keeps_every_field(extracted_directory):
    rows = query_stores(extracted_directory, "SELECT measurement, body FROM results")

    assert sorted({measurement for measurement, _ in rows}) == EXPECTED["measurements"]
    for _, body in rows:
        repacked = pack(unpack_result(body))
        assert_subset(msgspec.msgpack.decode(body), msgspec.msgpack.decode(repacked))


def test_status_row_round_trip_keeps_every_field(extracted_directory):
    rows = query_stores(extracted_directory, "SELECT body FROM state WHERE name = 'status'")

    assert len(rows) == len(RIG_NAMES)
    for (body,) in rows:
        assert_round_trip(body, RigStatus)


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_state_migration_keeps_every_field(extracted_directory, rig):
    store_path = get_store_path(extracted_directory / "state", rig)
    with Store(store_path) as store:
        rows = {name: unpack(body, object) for name, body in store.read_state_rows().items()}

    with closing(Committer(store_path)) as committer:
        commit_state, state = committer.load_last_commit()

    persistent, article = state.persistent, state.persistent.article
    learning = article.learning or LearningRequest()
    damage = convert_data(article.analyzers["damage"], DamageAnalyzerState)
    alarms = {
        alarm_id: {"event": alarm.event, "calm_reviews": alarm.inactive_count}
        for alarm_id, alarm in persistent.alarm_manager.alarms.items()
    }
    has_reference = rows["durable"]["blades"] is not None
    durable = {
        "board": asdict(persistent.alarm_manager) | {"alarms": alarms},
        "configured_baseline": persistent.config_baseline_digest,
        "adoption_untold": persistent.baseline_change_pending,
        "extending": learning.extend,
        "learning_s": learning.duration_s,
        "burst_period_s": persistent.burst_period_s,
        "grades": damage.severity,
        "tracker": damage.tracker,
        "damage": damage.latest,
        "blades": convert_data(article.analyzers["mistuning"], ArticleTrendState).crossings[0]
        if has_reference
        else None,
        "version": 1,
    }
    progress = unpack(pack(commit_state), dict) | {
        "baseline": article.baseline_name,
        "baseline_digest": persistent.config_baseline_digest,
        "baselines": persistent.baseline_count,
    }
    for name, migrated in ("durable", durable), ("progress", progress):
        assert_subset(
            msgspec.msgpack.decode(pack(rows[name])), msgspec.msgpack.decode(pack(migrated))
        )
    assert (article.learning is None) == (rig in ("disc", "severity", "commands"))
    assert [info.name for info in article.baselines] == [*filter(None, [article.baseline_name])]


def test_article_removed_under_the_release_resumes_its_last_baseline(tmp_path):
    """The fixture's removed article has no baseline, so its files are made from another's."""
    store_path = get_store_path(extract_state(tmp_path) / "state", "disc")
    directory = store_path.with_name("baselines")
    for name in "disc-1-2", "disc-1-10", "disc-1-12":
        shutil.copy(directory / "disc-2-1.baseline", directory / f"{name}.baseline")
    with Store(store_path) as store:
        progress = unpack(store.read_state_rows()["progress"], dict) | {"baselines": 11}
        store.commit([], {"progress": pack(progress)})
    with closing(Committer(store_path)) as committer:
        _, state = committer.load_last_commit()
    monitor = RigMonitor("disc", RigSettings(), ModelArtifacts(), state, committer.baselines)

    monitor.feed(MountArticle(time_s=0.0, by="test", article="disc-1"))

    status = monitor.get_status()
    assert (status.baseline, status.learned_fraction) == ("disc-1-10.baseline", None)
    names = [info.name for info in monitor.list_baselines()]
    assert names == ["disc-1-2.baseline", "disc-1-10.baseline"]


def test_log_frame_round_trip_keeps_every_field(extracted_directory):
    input_types = set()
    for path in extracted_directory.glob("state/*/log/*.log"):
        for body in read_frames(path):
            stored = msgspec.msgpack.decode(body)
            # A batch is stored as an array, to which a later release may append fields.
            assert_subset(stored, repack(body, Batch)[: len(stored)])
            input_types |= {entry["type"] for entry in stored[1]}

    assert sorted(input_types) == EXPECTED["input_types"]


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_session_round_trip_keeps_every_field(extracted_directory, rig):
    content = read_content(extracted_directory / "state" / rig / "session")

    assert_round_trip(msgspec.msgpack.encode(content), SessionState)


def test_recording_and_capture_keep_their_samples():
    paths = [FIXTURE_DIRECTORY / "recording.npz", FIXTURE_DIRECTORY / "capture.npz"]

    assert_subset(EXPECTED["inspect"], run_cli("inspect", *paths), rel=1e-12, abs=1e-6)


def test_baseline_gives_the_recorded_verdicts():
    paths = [FIXTURE_DIRECTORY / "recording.npz", FIXTURE_DIRECTORY / "capture.npz"]

    rows = run_cli("check", FIXTURE_DIRECTORY / "disc.baseline", *paths)

    # The baseline is refitted with new thresholds, so only the evidence may differ.
    for expected, row in zip(EXPECTED["check"], rows, strict=True):
        assert_subset(expected | {"evidence": row["evidence"]}, row, rel=0.01)
        assert row["evidence"] == pytest.approx(expected["evidence"], rel=0.3)


@pytest.mark.parametrize("name", ["fit.model", "network.model"])
def test_model_gives_the_recorded_mistuning(name):
    model = api.MistuningModel.load(FIXTURE_DIRECTORY / name)
    responses = api.ResponseSet.load(FIXTURE_DIRECTORY / "responses.npz")

    (identification,) = api.identify_mistuning(model, responses)

    np.testing.assert_allclose(identification.delta, EXPECTED[name]["delta"], atol=2e-5)
    np.testing.assert_allclose(identification.sigma, EXPECTED[name]["sigma"], rtol=0.05)


def test_library_gives_the_recorded_damage_states():
    directories = [FIXTURE_DIRECTORY / "library", FIXTURE_DIRECTORY / "observed"]

    assert_subset(EXPECTED["damage"], run_cli("damage", "identify", *directories), abs=0.01)


@pytest.mark.parametrize("article", ["disc-1", "disc-2"])
def test_report_reads_the_stored_articles(tmp_path, article):
    config_path = extract_state(tmp_path) / "config.yaml"
    outputs = ["-o", tmp_path / "report.html", "--csv", tmp_path / "csv"]

    run_cli("report", "-c", config_path, "--rig", "disc", "--article", article, *outputs)

    html = (tmp_path / "report.html").read_text()
    expected = EXPECTED["reports"][article]
    assert [text for text in expected["texts"] if text not in html] == []
    row_counts = {
        path.name: len(list(csv.DictReader(path.read_text("utf-8").splitlines())))
        for path in (tmp_path / "csv").iterdir()
    }
    assert_subset(expected["row_counts"], row_counts)


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_daemon_restores_article_alarms_and_damage_state(restarted, rig):
    expected, actual = EXPECTED["rigs"][rig], get_rigs(restarted.daemon)[rig]
    status = actual["status"] | {"alarms": drop_daemon_alarms(actual["status"]["alarms"])}

    assert_subset(expected["status"], status)
    assert actual["vitals"]["messages"] == expected["message_count"]
    assert_subset({"errors": 0, "rejected": 0, "lost_raw_bytes": 0}, actual["vitals"])


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_daemon_restores_the_learning_period(restarted, rig):
    """A checkpoint of an earlier version may be discarded, so either value is valid."""
    expected = EXPECTED["rigs"][rig]["learned_fraction"]

    fraction = get_rigs(restarted.daemon)[rig]["status"]["learned_fraction"]

    assert fraction in (
        pytest.approx(expected["with_checkpoint"]),
        pytest.approx(expected["without_checkpoint"]),
    )


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_sink_receives_backlog_and_replayed_results(restarted, rig):
    """InfluxDB starts empty, so a result from before the stored cursor would be an extra point."""
    expected = EXPECTED["rigs"][rig]

    detections = query_points(restarted.influxdb, rig, "detection")
    notes = query_points(restarted.influxdb, rig, "note")

    times_s = sorted({point["time"] / 1e9 for point in detections})
    assert_subset(expected["detection_times_s"], times_s, abs=1e-3)
    operators = [point["by"] for point in notes if point["subject"] == "command"]
    # The release let grace relearn with an alarm about the rotor open. That now needs `force`.
    assert operators == [name for name in expected["command_operators"] if name != "grace"]


@pytest.mark.parametrize("rig", RIG_NAMES)
def test_hook_receives_backlog_and_replayed_alarms(restarted, rig):
    events = [event for event in restarted.webhook.events if event["rig"] == rig]
    events = sorted(drop_daemon_alarms(events), key=lambda event: (event["id"], event["state"]))

    assert_subset(EXPECTED["rigs"][rig]["hook_events"], events)


def test_logged_service_fault_raises_and_clears_its_alarm(restarted):
    points = query_points(restarted.influxdb, "commands", "alarm")

    assert_subset(EXPECTED["broker_alarm"], [p for p in points if p["subject"] == "broker"])


def test_replayed_sweep_is_compared_with_the_stored_reference(restarted):
    """Blade 4 softens only in the unreplayed sweep. Without the reference, its change is 0."""
    points = query_points(restarted.influxdb, "blisk", "mistuning")

    points.sort(key=lambda point: (point["time"], point["blade"]))
    assert_subset(EXPECTED["mistuning_points"], points, abs=1e-3)


def test_daemon_serves_the_stored_capture(restarted, extracted_directory):
    (path,) = extracted_directory.glob("state/extending/captures/*.npz")

    response = send_http_request(f"{restarted.daemon.url}/api/rigs/extending/captures/{path.stem}")

    assert response == (200, path.read_bytes())
