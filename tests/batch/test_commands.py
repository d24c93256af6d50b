"""`learn` and `check`, as a user runs them."""

import json
import sys

import pytest

from shm_daemon.cli.main import run_app
from shm_daemon.recordings.writing import write_recording
from tests.monitor.fixtures import CHANNELS, CRACKED, RATE_HZ, ROTOR, SimulatedRig, join_samples


@pytest.fixture(scope="module")
def recordings_dir(tmp_path_factory):
    directory, rig = tmp_path_factory.mktemp("recordings"), SimulatedRig()
    blocks_by_name = {
        "slow": rig.make_blocks(80),
        "fast": rig.make_blocks(80, rpm=7500.0),
        "healthy": rig.make_blocks(12),
        "cracked": rig.make_blocks(12, rotor=CRACKED),
        "faster": rig.make_blocks(12, rpm=7500.0),
        "short": rig.make_blocks(1),
    }
    for name, blocks in blocks_by_name.items():
        write_recording(directory / f"{name}.npz", join_samples(blocks), RATE_HZ, CHANNELS)
    healthy = join_samples(blocks_by_name["healthy"])
    write_recording(directory / "other-rate.npz", healthy, 5000, CHANNELS)
    write_recording(directory / "renamed.npz", healthy, RATE_HZ, ("x", *CHANNELS[1:]))
    write_recording(directory / "fewer.npz", healthy[:, 1:], RATE_HZ, CHANNELS[1:])
    write_recording(directory / "reordered.npz", healthy[:, ::-1], RATE_HZ, CHANNELS[::-1])
    write_recording(directory / "speed.npz", healthy, RATE_HZ, (*ROTOR.channels, "Speed"))
    (directory / "empty").mkdir()
    return directory


@pytest.fixture
def run_command(recordings_dir, monkeypatch, capsys):
    """Return a function that runs a command line and returns its status, stdout and stderr."""
    monkeypatch.chdir(recordings_dir)

    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["shm-daemon", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            run_app()
        return exit_info.value.code, *capsys.readouterr()

    if not (recordings_dir / "base").exists():
        assert run_command("learn slow.npz -o base")[0] == 0
    return run_command


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_check_evaluates_each_file_independently_in_order(run_command):
    names = ["cracked.npz", "./healthy.npz", "reordered.npz", "faster.npz", "short.npz"]
    status, output, _ = run_command(f"check base {' '.join(names)} --json")
    assert (status, [line["file"] for line in parse_json_lines(output)]) == (0, names)
    verdicts = [line["verdict"] for line in parse_json_lines(output)]
    assert verdicts == ["damaged", "healthy", "healthy", "unknown", "unknown"]
    assert "7500 rpm" in parse_json_lines(output)[3]["reason"]
    assert "too short" in parse_json_lines(output)[4]["reason"]


@pytest.mark.parametrize("output_option", ["", "--json"])
def test_unusable_file_does_not_hide_later_damage(run_command, output_option):
    unusable = ["other-rate.npz", "empty", "absent.npz"]
    status, output, error = run_command(
        f"check base healthy.npz {' '.join(unusable)} cracked.npz {output_option}"
    )
    assert status == 2
    assert "cracked.npz" in output.splitlines()[-1] and "damaged" in output.splitlines()[-1]
    assert [line.split()[1].rstrip(":") for line in error.splitlines()] == unusable


def test_learn_points_out_channel_named_like_a_speed(run_command):
    assert "name it rpm" in run_command(f"learn {'speed.npz ' * 4} -o with-speed")[1]


def test_extend_adds_a_speed(run_command):
    status, output, _ = run_command("learn fast.npz --extend base -o wider")
    assert (status, "held out" in output) == (0, True)
    output = run_command("check wider faster.npz healthy.npz cracked.npz --json")[1]
    assert [line["verdict"] for line in parse_json_lines(output)] == [
        "healthy",
        "healthy",
        "damaged",
    ]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("check base other-rate.npz", "5000 Hz, but the baseline of sensor1 was learned at 4096"),
        ("check base renamed.npz", "channels x, which the baseline lacks"),
        ("check base speed.npz", "if Speed is the shaft speed in rpm, name it rpm"),
        ("check base fewer.npz", "lacks the baseline's channels sensor1"),
        ("check base absent.npz", "absent.npz: No such file"),
        ("check healthy.npz healthy.npz", "not a baseline file"),
        ("learn slow.npz other-rate.npz -o new", "a baseline holds at one rate"),
        ("learn slow.npz renamed.npz -o new", "differ in their channels"),
        ("learn short.npz -o new", "window"),
        ("learn slow.npz -o healthy.npz", "only a baseline is overwritten"),
        ("learn slow.npz -o nowhere/new", "no directory nowhere"),
    ],
)
def test_bad_input_gives_one_message_with_its_cause(run_command, recordings_dir, command, cause):
    status, output, error = run_command(command)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not (recordings_dir / "new").exists()
