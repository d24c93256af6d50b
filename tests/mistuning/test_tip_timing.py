"""Tip timing: the deflections, the fit, the monitor, the commands and the decoder."""

import json
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shm_plugins.decoders import tip_timing
from typer.testing import CliRunner

from shm_daemon import api
from shm_daemon.analyzers.artifacts import load_artifacts
from shm_daemon.cli.main import app
from shm_daemon.dsp.tip_timing import DeflectionTracker, DeflectionTrackerState, ProbeCalibration
from shm_daemon.errors import PayloadError
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.probing.config_inference import NoteCode, probe_stream
from shm_daemon.recordings.json_payload import encode_arrivals
from shm_daemon.recordings.tip_timing import ArrivalRecording, save_arrival_recording
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import Message, Tick
from shm_daemon.records.mistuning import Mistuning, RejectionCode
from shm_daemon.records.tip_timing import ArrivalBlock, ProbeGeometry
from shm_daemon.simulation.blisk import TipTimingSimulator
from tests.mistuning.fixtures import (
    RATE_HZ,
    compute_scaled_error,
    make_as_built_blisk,
    make_profile,
    run_jobs,
)
from tests.monitor.fixtures import START_S, copy_state, select_records
from tests.servers import wait_until

BLISK = replace(make_as_built_blisk(7), engine_order=5)
BLADE_COUNT = len(BLISK.delta)
GEOMETRY = ProbeGeometry(BLADE_COUNT, (0.0, 23.1, 52.7, 101.3, 208.9), 160.0)
STREAM = {"type": "tip_timing", "topic": "shm/tips"} | msgspec.to_builtins(GEOMETRY)
SWEEP_RPM = BLISK.compute_rpm(make_profile((6, 1045), start_hz=945))


@cache
def record_sweep(geometry=GEOMETRY):
    """Return one run-up as a block, and its true peak amplitudes."""
    simulator = TipTimingSimulator(BLISK, geometry)
    return simulator.run(SWEEP_RPM), simulator.peaks_mm


def identify_block(block, **mistuning):
    recording = ArrivalRecording.from_blocks([block])
    return api.identify_run_up(api.MistuningModel(), recording, api.MistuningSettings(**mistuning))


def replace_pulses(block, **trains_s):
    by_name = dict(zip(block.geometry.channels, block.arrivals_s, strict=True)) | trains_s
    return msgspec.structs.replace(block, arrivals_s=tuple(by_name.values()))


@pytest.mark.parametrize("block_s", [0.003, 0.4, 10.0])
def test_deflection_is_the_lead_of_each_blade_for_any_block_length(block_s):
    """The oracle is a rotor under constant acceleration, with one blade that bends forward."""
    geometry, speed_hz, acceleration = ProbeGeometry(6, (0.0, 100.0, 250.0), 100.0), 100.0, 20.0

    def compute_time_s(angle_rev):
        return (np.sqrt(speed_hz**2 + 2 * acceleration * angle_rev) - speed_hz) / acceleration

    revolutions = np.arange(200.0)
    lead_rev = np.outer(revolutions > 100, np.arange(6) == 2) * 0.3 / (2 * np.pi * 100)
    probes_s = [
        compute_time_s(revolutions[:, None] + 0.1 + degrees / 360 + np.arange(6) / 6 - lead_rev)
        for degrees in geometry.probe_angles_deg
    ]
    block = ArrivalBlock(geometry, (compute_time_s(revolutions), *map(np.ravel, probes_s)), 2.0)
    tracker = DeflectionTracker(DeflectionTrackerState(), ProbeCalibration())
    blocks = ArrivalRecording.from_blocks([block]).read_blocks(block_s)
    deflection_mm = np.vstack([b.deflection_mm for part in blocks for b in tracker.add_block(part)])

    np.testing.assert_allclose(deflection_mm[1:90], 0, atol=0.003)
    expected_mm = np.broadcast_to(0.3 * (np.arange(6) == 2)[:, None], deflection_mm[105:].shape)
    np.testing.assert_allclose(deflection_mm[105:], expected_mm, atol=0.003)


@pytest.mark.parametrize("engine_order", [5, [3, 5, 11], None])
def test_mistuning_and_peaks_are_identified_despite_the_probes_errors(engine_order):
    block, peaks_mm = record_sweep()
    result = identify_block(block, engine_order=engine_order)
    assert result.engine_order == 5
    assert compute_scaled_error(result, BLISK.delta) < 0.005
    np.testing.assert_allclose(result.response.peak_amplitude, peaks_mm, rtol=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_sweep_survives_a_dead_probe_a_gap_and_many_wrong_pulses(seed):
    block, rng = record_sweep()[0], np.random.default_rng(seed)

    def corrupt(times_s):
        detected_s = times_s[rng.random(len(times_s)) > 0.02]
        times_s = np.sort(np.r_[detected_s, rng.uniform(0, 6, len(times_s) // 100)])
        return times_s[(times_s < 1.0) | (times_s > 1.2)]

    trains_s = dict(zip(GEOMETRY.channels, map(corrupt, block.arrivals_s), strict=True))
    block = replace_pulses(block, **trains_s | {"probe1": np.zeros(0)})
    result = identify_block(block, engine_order=5)
    assert compute_scaled_error(result, BLISK.delta) < 0.01


@pytest.mark.parametrize(
    ("angles_deg", "engine_order", "code"),
    [
        ((0.0, 72.0, 144.0, 180.0), 5, RejectionCode.ORDER_UNRESOLVABLE),
        ((0.0, 23.1, 52.7), None, RejectionCode.ORDER_AMBIGUOUS),
        (GEOMETRY.probe_angles_deg, 6, RejectionCode.ORDER_MISMATCH),
    ],
)
def test_order_that_the_probes_cannot_give_is_rejected(angles_deg, engine_order, code):
    block, _ = record_sweep(ProbeGeometry(BLADE_COUNT, angles_deg, 160.0))
    with pytest.raises(api.Refusal) as raised:
        identify_block(block, engine_order=engine_order)
    assert raised.value.rejection.code is code


@pytest.mark.parametrize(
    ("blade_count", "code"),
    [
        (BLADE_COUNT + 1, RejectionCode.PROBE_IRREGULAR),
        (2 * BLADE_COUNT, RejectionCode.PROBE_PULSE_COUNT),
    ],
)
def test_wrong_blade_count_is_rejected(blade_count, code):
    geometry = msgspec.structs.replace(GEOMETRY, blade_count=blade_count)
    with pytest.raises(api.Refusal) as raised:
        identify_block(msgspec.structs.replace(record_sweep()[0], geometry=geometry))
    assert raised.value.rejection.code is code


class TipTimingRig:
    """Feeds a monitor half-second blocks and their ticks."""

    def __init__(self, **mistuning):
        self.settings = api.RigSettings(mistuning=mistuning or None)
        self.monitor = RigMonitor("pit", self.settings, load_artifacts(self.settings))
        self.simulator, self._time_s = TipTimingSimulator(BLISK, GEOMETRY, start_s=START_S), START_S

    def run(self, rpm, inject_fault=lambda block: block):
        results = []
        for part in np.split(rpm, len(rpm) // int(RATE_HZ / 2)):
            results += self.monitor.feed(inject_fault(self.simulator.run(part)))
            results += self.wait(0.5) + run_jobs(self.monitor)
        return results

    def wait(self, duration_s):
        results = []
        for _ in range(round(2 * duration_s)):
            self._time_s += 0.5
            results += self.monitor.feed(Tick(self._time_s))
        return results

    def restart(self):
        artifacts = load_artifacts(self.settings)
        self.monitor = RigMonitor("pit", self.settings, artifacts, copy_state(self.monitor))


def list_alarms(results):
    events = select_records(results, AlarmEvent)
    return [(event.kind, event.subject, event.level) for event in events if event.state == "raised"]


def test_rig_with_only_tip_timing_is_healthy_names_a_softened_blade_and_times_out():
    rig, up_and_down_rpm = TipTimingRig(), np.r_[SWEEP_RPM, SWEEP_RPM[::-1]]
    results = rig.run(np.tile(up_and_down_rpm, 11))
    status = rig.monitor.get_status()
    assert (status.condition, status.learned_fraction) == ("healthy", None)
    assert (status.speed.motion, list(status.channels)) == ("run-down", ["tip timing"])
    assert len(select_records(results, Mistuning)) == 21
    assert not list_alarms(results)

    rig.restart()
    rig.simulator.blisk = BLISK.soften_blade(11, 0.005)
    assert list_alarms(rig.run(up_and_down_rpm)) == [("mistuning", "blade 11", "warning")]
    assert list_alarms(rig.wait(12) + run_jobs(rig.monitor)) == [
        ("sensor", "tip timing", "critical"),
        ("mistuning", "blade 11", "critical"),
    ]
    rig.run(SWEEP_RPM[:8192])
    assert {alarm.kind for alarm in rig.monitor.get_status().alarms} == {"mistuning"}


def test_start_from_rest_and_a_stop_raise_no_alarm():
    rig = TipTimingRig(amplitude_limit=0.3)
    rpm = np.interp(np.arange(20 * 4096) / 4096, [0, 3, 8, 10, 15, 20], [0, 0, 9000, 9000, 0, 0])
    assert not list_alarms(rig.run(rpm))
    assert rig.monitor.get_status().speed.motion == "stopped"


@pytest.mark.parametrize(("factor", "is_exceeded"), [(0.85, True), (1.15, False)])
def test_amplitude_limit_applies_to_the_tips(factor, is_exceeded):
    rig = TipTimingRig(amplitude_limit=factor * record_sweep()[1].max())
    assert list_alarms(rig.run(SWEEP_RPM)) == [("limit", "tip amplitude", "critical")] * is_exceeded


def drop_blade_3(block):
    """Remove the pulses of blade 3, at the constant speed `SWEEP_RPM[0]`."""
    trains_s = {}
    for name, degrees, times_s in zip(
        GEOMETRY.channels[1:], GEOMETRY.probe_angles_deg, block.arrivals_s[1:], strict=True
    ):
        angle_rev = 0.5 + times_s * SWEEP_RPM[0] / 60 - degrees / 360 - BLISK.tach_offset_rev
        trains_s[name] = times_s[np.rint(angle_rev * BLADE_COUNT) % BLADE_COUNT != 2]
    return replace_pulses(block, **trains_s)


@pytest.mark.parametrize(
    ("inject_fault", "kind", "details"),
    [
        (
            lambda b: replace_pulses(b, probe2=np.zeros(0)),
            "sensor",
            {"codes": ["probe_pulse_count"]},
        ),
        (lambda b: replace_pulses(b, tach=np.zeros(0)), "sensor", {"codes": ["tach_unusable"]}),
        (drop_blade_3, "limit", {"blades": [3]}),
    ],
    ids=["probe", "tach", "blade"],
)
def test_missing_pulses_raise_one_alarm(inject_fault, kind, details):
    rig, rpm = TipTimingRig(), np.full(5 * 4096, SWEEP_RPM[0])
    (event,) = select_records(rig.run(rpm) + rig.run(rpm, inject_fault), AlarmEvent)
    assert (event.kind, event.details) == (kind, details)


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def sweep_path(tmp_path):
    recording = replace(ArrivalRecording.from_blocks([record_sweep()[0]]), start_s=None)
    save_arrival_recording(tmp_path / "tips.npz", recording)
    return tmp_path / "tips.npz"


def test_commands_read_a_tip_timing_file(sweep_path):
    (summary,) = run_command("inspect", sweep_path)
    assert (summary["format"], summary["segments"]) == ("tip_timing", 1)
    assert summary["rpm"] == pytest.approx(SWEEP_RPM[[0, -1]], rel=1e-3)
    (line,) = run_command("mistuning", "identify", "none", sweep_path, "--engine-order=5")
    lines = run_command("analyze", sweep_path, sweep_path)
    assert [entry["type"] for entry in lines] == ["mistuning", "mistuning"]
    for entry in lines:
        np.testing.assert_allclose(entry["delta"], line["delta"], atol=1e-4)
    with pytest.raises(api.InputError, match="holds tip timing"):
        run_command("learn", sweep_path, "-o", sweep_path.with_suffix(".baseline"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tip_radius_mm": None}, "needs tip_radius_mm"),
        ({"probe3": None}, "lacks probe3"),
        ({"probe6": np.zeros(3)}, "has probe6"),
        ({"blade_count": 2}, "blade_count is 2"),
        ({"probe_angles_deg": [0, 10]}, "has 2 angles"),
        ({"tach": np.arange(9, dtype=np.float32)}, "float64"),
        ({"tach": np.array([1.0, np.inf])}, "in seconds"),
    ],
)
def test_invalid_file_is_rejected_with_its_defect(sweep_path, changes, message):
    with np.load(sweep_path) as file:
        arrays = dict(file) | changes
    np.savez(sweep_path, **{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(api.InputError, match=message):
        api.open_any_recording(sweep_path)


def make_decoder():
    return tip_timing.TipTimingDecoder(**{k: v for k, v in STREAM.items() if k != "type"})


def test_decoder_dates_by_arrival_drops_a_redelivery_and_never_goes_back():
    decoder, memory = make_decoder(), {}

    def decode_times_s(tach_s, received_s):
        message = Message("shm/tips", json.dumps({"tach": tach_s}).encode(), START_S + received_s)
        return [block.time_s - START_S for block in decoder.decode(message, memory)]

    assert decode_times_s([7.0, 8.0], 0.0) == [0.0]
    assert decode_times_s([9.0, None], 1.7) == [1.0]
    assert decode_times_s([7.0, 8.0], 1.8) == []
    assert decode_times_s([0.0, 3.0], 2.0) == [4.0]


@pytest.mark.parametrize(
    "document",
    [
        [1.0],
        {"probe6": [1.0], "tach": []},
        {"tach": 1.0},
        {"tach": [[1.0]]},
        {"tach": [1.8e12]},
        {"tach": [1.0], "time_offset_s": -5},
        {"tach": list(range(tip_timing.MAX_REVOLUTIONS + 1))},
    ],
)
def test_decoder_rejects_a_malformed_message_and_keeps_its_memory(document):
    memory = {}
    with pytest.raises(PayloadError):
        make_decoder().decode(Message("shm/tips", json.dumps(document).encode(), START_S), memory)
    assert not memory


TIMES = st.lists(st.floats() | st.floats(0, 2) | st.sampled_from([0.0, 1.0, None]), max_size=60)
PULSE_TRAINS = st.builds(
    lambda start, step, count: (start + step * np.arange(count)).tolist(),
    st.floats(-1, 3),
    st.sampled_from([0.0, 1e-12, 0.01, 0.01 / BLADE_COUNT, 50.0]),
    st.sampled_from([44, 100, 100 * BLADE_COUNT]),
)
VALUES = (
    PULSE_TRAINS
    | TIMES
    | st.recursive(st.none() | st.text(max_size=3) | st.integers(), st.lists, max_leaves=3)
)
DOCUMENTS = st.dictionaries(st.sampled_from([*GEOMETRY.channels, "time_offset_s"]), VALUES)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.lists(st.binary(max_size=30) | DOCUMENTS.map(lambda d: json.dumps(d).encode()), max_size=4)
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fuzzed_messages_are_rejected_or_monitored_without_an_exception(payloads):
    decoder, memory, monitor = make_decoder(), {}, TipTimingRig(amplitude_limit=1.0).monitor
    for payload in payloads:
        try:
            blocks = decoder.decode(Message("shm/tips", payload, START_S), memory)
        except PayloadError:
            continue
        for block in blocks:
            assert all((np.diff(times_s) >= 0).all() for times_s in block.arrivals_s)
            monitor.feed(block)
    assert monitor.get_status().condition != "learning"


def test_probe_recognises_tip_timing_and_counts_the_blades():
    blocks = ArrivalRecording.from_blocks([record_sweep()[0]]).read_blocks(0.5)
    messages = [Message("shm/tips", encode_arrivals(block), START_S) for block in blocks]
    result = probe_stream("shm/tips", messages)
    assert (result.stream["type"], result.stream["blade_count"]) == ("tip_timing", BLADE_COUNT)
    assert len(result.stream["probe_angles_deg"]) == 5
    notes = probe_stream("shm/tips", messages, STREAM | {"blade_count": 40}).notes
    assert [note.code for note in notes] == [NoteCode.TIP_TIMING, NoteCode.BLADE_COUNT_MISSTATED]


def test_replayed_file_reaches_the_limit_alarm_and_its_capture(
    mosquitto, webhook, start_daemon, sweep_path
):
    rig = {
        "streams": [STREAM],
        "mistuning": {"amplitude_limit": 0.8 * float(record_sweep()[1].max())},
    }
    hooks = [{"type": "webhook", "url": webhook.url}]
    daemon = start_daemon({"mqtt": {"url": mosquitto.url}, "hooks": hooks, "rigs": {"pit": rig}})
    replay = daemon.run_cli("replay", str(sweep_path), "--speed", "10")
    assert replay.returncode == 0, replay.stderr

    alarm = webhook.wait_for_event(90, kind="limit", level="critical")
    daemon.stop()  # which saves the open capture
    assert "Traceback" not in daemon.read_log()
    (path,) = wait_until(
        lambda: list(daemon.directory.rglob(f"{alarm['id']}.npz")), 30, "a capture"
    )
    capture = api.open_any_recording(path)
    assert capture.geometry == GEOMETRY
    assert capture.start_s < alarm["time"] < capture.start_s + capture.duration_s


def test_analysis_of_one_sweep_ends_healthy_and_names_no_softest_blade():
    analysis = api.analyze([ArrivalRecording.from_blocks([record_sweep()[0]])])
    (line,) = (line for result in analysis for line in result.record.to_output_lines())
    assert (line["softest_blade"], analysis.final_status.condition) == (None, "healthy")
