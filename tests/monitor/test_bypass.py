"""A bypassed channel raises no alarm, the others still do, and the bypass ends by itself."""

import numpy as np
import pytest
from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.mistuning.model import MistuningModel
from shm_daemon.batch.learn import learn
from shm_daemon.config.rig import RigSettings
from shm_daemon.errors import InputError
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.recordings.recording import Recording
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import Block, BypassChannel, CancelBypass, MountArticle, Tick
from shm_daemon.records.results import LogEntry
from shm_daemon.simulation.blisk import BliskSimulator
from tests.cycles.fixtures import CyclingRig
from tests.mistuning import fixtures as blisk_fixtures
from tests.mistuning.fixtures import HIGH_HZ, LOW_HZ, ORDER, make_blisk, make_profile
from tests.monitor.fixtures import (
    CHANNELS,
    COMMAND_FIELDS,
    CRACKED,
    RATE_HZ,
    START_S,
    SimulatedRig,
    copy_state,
    feed_inputs,
    join_samples,
    list_alarms,
    list_verdicts,
    make_monitor,
    make_ticks,
    select_records,
)

FIRST, SECOND, THIRD, TACH = CHANNELS
LIMITS = [
    {"above": 5.0},
    {"above": 20.0, "measure": "peak"},
    {"above": 5.0, "band_hz": [10, 2000]},
    {"above": 5.0, "order": 1},
]
FAULTS = {
    "loud": lambda samples: np.multiply(samples[0], 50, out=samples[0]),
    "flat": lambda samples: samples[0].fill(0.0),
    "not finite": lambda samples: samples[0].fill(np.nan),
    "clipped": lambda samples: np.clip(30 * samples[0], -9, 9, out=samples[0]),
}


@pytest.fixture(scope="module")
def baseline():
    samples = join_samples(SimulatedRig(seed=0).make_blocks(240))
    return learn([Recording.from_arrays(samples, RATE_HZ, CHANNELS)])


@pytest.fixture
def rig():
    return SimulatedRig()


@pytest.fixture
def monitor(baseline, rig):
    monitor = make_monitor(baseline, limits=LIMITS)
    assert not list_alarms(feed_inputs(monitor, [Tick(START_S), *rig.make_blocks(8)]))
    return monitor


def bypass_channel(monitor, channel=FIRST, duration_s=600.0):
    return monitor.feed(BypassChannel(channel=channel, duration_s=duration_s, **COMMAND_FIELDS))


def split_by_channel(blocks, channels):
    """Return `blocks` as a publisher with a topic for each of `channels` sends them."""
    return [
        replace(block, channels=(name,), samples=block.samples[row : row + 1])
        for block in blocks
        for row, name in enumerate(block.channels)
        if name in channels
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_raises_an_alarm_only_once_the_bypass_has_expired(monitor, rig, fault):
    bypass_channel(monitor)
    results = feed_inputs(monitor, rig.make_blocks(24, inject_fault=FAULTS[fault]))
    assert not list_alarms(results)
    assert set(list_verdicts(results)) == {"healthy"}
    assert not monitor.feed(Tick(START_S + 599))

    (entry,) = select_records(monitor.feed(Tick(START_S + 600)), LogEntry)
    assert entry.message == f"the bypass of {FIRST} has ended: its time is up"
    assert not monitor.get_status().bypasses
    assert list_alarms(feed_inputs(monitor, rig.make_blocks(12, inject_fault=FAULTS[fault])))


def test_bypass_is_visible_and_survives_a_restart(monitor, baseline):
    (entry,) = select_records(bypass_channel(monitor, FIRST.upper()), LogEntry)
    assert (entry.message, entry.by) == (f"bypassed {FIRST} for 10 min", "operator")
    restarted = make_monitor(baseline, copy_state(monitor), monitor.baselines, limits=LIMITS)
    status = restarted.get_status()
    assert status.bypasses == {FIRST: START_S + 600}
    assert "bypassed" in status.channels[FIRST]
    assert f"{FIRST} is bypassed for 10 more min, by operator" in status.notices[0]


def test_other_channels_still_show_damage_and_exceed_limits(monitor, rig):
    bypass_channel(monitor)
    assert ("damage", "raised") in list_alarms(
        feed_inputs(monitor, rig.make_blocks(16, rotor=CRACKED))
    )
    blocks = rig.make_blocks(1, inject_fault=lambda s: np.multiply(s[:2], 50, out=s[:2]))
    alarm = select_records(feed_inputs(monitor, blocks), AlarmEvent)[0]
    assert (alarm.kind, alarm.details["channels"]) == ("limit", [SECOND])


def test_signal_from_during_a_cancelled_bypass_exceeds_no_limit(monitor, rig):
    bypass_channel(monitor)
    results = feed_inputs(monitor, rig.make_blocks(10, inject_fault=FAULTS["loud"]))
    results += monitor.feed(CancelBypass(channel=FIRST, **COMMAND_FIELDS))
    results += feed_inputs(monitor, rig.make_blocks(20))
    assert not list_alarms(results)
    assert monitor.get_status().channels[FIRST] == ""


def test_unplugged_channel_is_no_alarm_but_silence_of_the_others_is_critical(baseline, rig):
    monitor = make_monitor(baseline)
    feed_inputs(monitor, split_by_channel(rig.make_blocks(8), CHANNELS))
    bypass_channel(monitor)
    ticks = iter(make_ticks(60))

    def stream_channels(*channels):
        inputs = (
            entry
            for _ in range(20)
            for entry in (next(ticks), *split_by_channel(rig.make_blocks(1), channels))
        )
        return select_records(feed_inputs(monitor, inputs), AlarmEvent)

    assert not stream_channels(SECOND, THIRD, TACH)
    assert "critical" in {alarm.level for alarm in stream_channels(FIRST)}


def test_another_article_ends_the_bypass(monitor):
    bypass_channel(monitor)
    results = monitor.feed(MountArticle(article="next", **COMMAND_FIELDS))
    assert "another article" in select_records(results, LogEntry)[0].message
    assert not monitor.get_status().bypasses


@pytest.mark.parametrize(
    ("channel", "duration_s", "expected_error"),
    [
        ("sensor9", 60.0, "no channel 'sensor9'"),
        (TACH, 60.0, "no vibration channel"),
        (THIRD, 60.0, "no channel would watch the rotor"),
        (FIRST, 0.0, "from above 0"),
        (FIRST, np.nan, "from above 0"),
        (FIRST, 1e9, "role: ignore"),
    ],
)
def test_unsafe_bypass_is_refused(monitor, channel, duration_s, expected_error):
    bypass_channel(monitor, FIRST)
    bypass_channel(monitor, SECOND)
    bypasses = monitor.get_status().bypasses
    with pytest.raises(InputError, match=expected_error):
        bypass_channel(monitor, channel, duration_s)
    with pytest.raises(InputError, match="not bypassed"):
        monitor.feed(CancelBypass(channel=THIRD, **COMMAND_FIELDS))
    assert monitor.get_status().bypasses == bypasses


def test_bypassed_gauge_exceeds_no_amplitude_limit():
    blisk, rate_hz = make_blisk(), int(blisk_fixtures.RATE_HZ)
    simulator, hz = BliskSimulator(blisk), make_profile((8, HIGH_HZ), (8, LOW_HZ))
    samples = simulator.run(len(hz), blisk.compute_rpm(hz))
    mistuning = {"engine_order": ORDER, "amplitude_limit": 3 * float(abs(samples[:-1]).max())}
    settings = RigSettings(channels={"blade*": {"role": "blade"}}, mistuning=mistuning)
    samples[0, 2 * rate_hz :] *= 30
    blocks = [
        Block("daq", simulator.channels, part, rate_hz, START_S + second, second * rate_hz)
        for second, part in enumerate(np.hsplit(samples, 16))
    ]
    for is_bypassed in False, True:
        monitor = RigMonitor("pit", settings, ModelArtifacts(blisk_model=MistuningModel()))
        monitor.feed(blocks[0])
        if is_bypassed:
            bypass_channel(monitor, simulator.channels[0])
        alarms = list_alarms(feed_inputs(monitor, blocks[1:]))
        assert (("limit", "raised") in alarms) != is_bypassed


def test_probe_that_was_bypassed_while_the_1x_curve_was_learned_has_a_notice():
    rig = CyclingRig()
    rig.run_seconds(6)
    rig.execute(BypassChannel, channel="probe_x", duration_s=6000.0)
    rig.run_cycles(24)
    rig.execute(CancelBypass, channel="probe_x")
    for _ in range(8):
        rig.run_seconds(1)
        assert any("off for probe_x" in notice for notice in rig.monitor.get_status().notices)
