"""Text recordings and tables, as people and their programs save them."""

import re
from datetime import datetime, timedelta

import numpy as np
import pytest

from shm_daemon.common.csv_table import read_table
from shm_daemon.common.sample_rates import convert_step_to_rate_hz
from shm_daemon.errors import InputError
from shm_daemon.recordings.reading import open_recording

SIGNAL = np.random.default_rng(1).normal(size=(2000, 2)).round(4)
START = datetime(2026, 3, 1, 23, 59, 59, 500_000)


def format_rows(template):
    return "".join(
        template.format(n=n, s=n / 2000, ms=n / 2, at=START + timedelta(seconds=n / 2000), a=a, b=b)
        for n, (a, b) in enumerate(SIGNAL)
    )


def read_text_recording(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "data").write_bytes(text.encode(encoding))
    recording = open_recording(tmp_path / "data", **options)
    return recording, np.hstack([block.samples for block in recording.read_blocks(999)]).T


LAYOUTS = {
    "simple": "time,a,b\n" + format_rows("{s},{a},{b}\n"),
    "windows": "\ufefftime,a,b,\r\n" + format_rows("{s},{a},{b},\r\n") + ",,,\r\n\r\n",
    "old mac": "time,a,b\r" + format_rows("{s},{a},{b}\r"),
    "titles and units": "Spin test 7\nOperator;X\n\nZeit;a;b\nms;g;m/s²\n"
    + format_rows("{ms};{a};{b}\n").replace(".", ","),
    "spreadsheet": "Spin test 7,,\nt,a,b\nSeconds,µε,bar\n" + format_rows("{s},{a},{b}\n"),
    "quoted commas": "t,a,b\n"
    + format_rows('"{s}";"{a}";"{b}"\n').replace(".", ",").replace(";", ","),
    "aligned": "#  Time (s)   a   b\n" + format_rows("  {s:9.4f} {a:9.4f} {b:9.4f}\n"),
    "spaces": "Time [ms] a b\n" + format_rows("{ms} {a} {b}\n").replace(".", ","),
    "bars": "t_ms | a | b\n" + format_rows("{ms} | {a} | {b}\n"),
    "pandas": ",time,a,b\n" + format_rows("{n},{s},{a},{b}\n"),
    "iso": "stamp,a,b\n" + format_rows("{at:%Y-%m-%dT%H:%M:%S.%f}Z,{a},{b}\n"),
    "local date": "Date\tClock\ta\tb\n"
    + format_rows("{at:%d/%m/%Y}\t{at:%H:%M:%S.%f}\t{a}\t{b}\n"),
    "month by name": "at,a,b\n" + format_rows("{at:%d-%b-%Y %H:%M:%S.%f},{a},{b}\n"),
    "date with spaces": "at,a,b\n" + format_rows("{at:%d %b %Y %H:%M:%S.%f},{a},{b}\n"),
    "wide brackets": "time（ms）,a（g）,b（g）\n" + format_rows("{ms},{a},{b}\n"),
    "coarse times": "time,a,b\n" + format_rows("{s:.3f},{a},{b}\n"),
    "time last": "a,b,time\n" + format_rows("{a},{b},{s}\n"),
    "rate in a title": "# Sample rate: 2 kHz\nsample,a,b\n" + format_rows("{n},{a},{b}\n"),
    "remarks": "time,a,b,state\n" + format_rows("{s},{a},{b},ok\n") + "End of file\nMean,1,2\n",
    "units in the names": "Time (milliseconds),a (g),b [m/s²]\n" + format_rows("{ms},{a},{b}\n"),
    "uncommon units": "time,a,b\n,mV/V,lbf\n" + format_rows("{s},{a},{b}\n"),
    "rows under the names": "Name,a,b\nUnit,g,g\nSensitivity,100.2,98.7\nDBL,DBL,DBL\n"
    + format_rows("{s},{a},{b}\n"),
    "a title of numbers": "1,2000,2\nTimeMs,a,b\n" + format_rows("{ms},{a},{b}\n"),
    "step in a title": "Sample Interval,5.0e-4\na,b\n" + format_rows("{a},{b}\n"),
    "counter after the time": "time,Sample,a,b\n" + format_rows("{s},{n},{a},{b}\n"),
    "doubled tabs": "time\t\ta\t\tb\n" + format_rows("{s}\t{a}\t{b}\n"),
    "signs": "time,a,b\n" + format_rows("{s:+},{a:+E},{b:+E}\n"),
    "cut off": "time,a,b\n" + format_rows("{s},{a},{b}\n") + "1.0,0.2",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_signal(tmp_path, layout):
    recording, samples = read_text_recording(tmp_path, LAYOUTS[layout])
    assert (recording.sample_rate_hz, recording.channels) == (2000, ("a", "b"))
    np.testing.assert_array_equal(samples, SIGNAL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_excel_encodings_keep_units_and_samples(tmp_path, encoding):
    text = "Zeit [µs]\ta [m/s²]\tb [µm/m]\r\n" + "".join(
        f"{500 * n}\t{a}\t{b}\r\n" for n, (a, b) in enumerate(np.tile(SIGNAL, (20, 1)))
    )
    recording, samples = read_text_recording(tmp_path, text, encoding)
    assert (recording.sample_rate_hz, recording.channels) == (2000, ("a", "b"))
    assert recording.units == ("m/s²", "µm/m")
    np.testing.assert_array_equal(samples, np.tile(SIGNAL, (20, 1)))


def test_unit_is_stripped_from_label_but_number_is_not(tmp_path):
    recording, _ = read_text_recording(
        tmp_path, "t,tach (V),blade (3)\n" + format_rows("{s},{a},{b}\n")
    )
    assert recording.channels == ("tach", "blade (3)")


def test_a_no_break_space_in_a_name_is_a_space(tmp_path):
    recording, _ = read_text_recording(tmp_path, "t,blade\xa01\n" + format_rows("{s},{a}\n"))
    assert recording.channels == ("blade 1",)


def test_names_may_look_like_units(tmp_path):
    recording, _ = read_text_recording(
        tmp_path, "Test,Disc,Seven\nt,a,v\n" + format_rows("{s},{a},{b}\n")
    )
    assert recording.channels == ("a", "v")


def test_numbered_header_is_not_data(tmp_path):
    _, samples = read_text_recording(
        tmp_path, "0,1\n" + format_rows("{a},{b}\n"), sample_rate_hz=10
    )
    np.testing.assert_array_equal(samples, SIGNAL)


@pytest.mark.parametrize("template", ["{a}\t{b}\n", "{s},{a},{b}\n", "{n} {a:e} {b:e}\n"])
def test_columns_without_header_get_default_names(tmp_path, template):
    recording, samples = read_text_recording(tmp_path, format_rows(template), sample_rate_hz=2000)
    assert recording.channels == ("ch1", "ch2")
    np.testing.assert_array_equal(samples, SIGNAL)


def test_single_column_with_decimal_commas_is_not_split(tmp_path):
    _, samples = read_text_recording(
        tmp_path, format_rows("{a:.4f}\n").replace(".", ","), sample_rate_hz=10
    )
    np.testing.assert_array_equal(samples, SIGNAL[:, :1])


@pytest.mark.parametrize(
    "text",
    [
        "time,Speed (rpm),a\n" + format_rows("{s},{n},{a}\n"),
        "rpm,a,time\n" + format_rows("{n},{a},{s}\n"),
        "fs = 2000\nrpm,a\n" + format_rows("{n},{a}\n"),
    ],
    ids=["after the time", "first", "with no time"],
)
def test_a_column_in_rpm_is_the_speed(tmp_path, text):
    recording, _ = read_text_recording(tmp_path, text)
    assert recording.channels == ("a",)
    np.testing.assert_array_equal(next(recording.read_blocks(5)).rpm, range(5))


def test_missing_values_pass_as_nan(tmp_path):
    _, samples = read_text_recording(
        tmp_path, "a,b\n0.5,\n1,2\nNaN,3\n4,#N/A\n5,6\n7,8\n", sample_rate_hz=10
    )
    assert np.isnan(samples).nonzero()[0].tolist() == [0, 2, 3]


def test_values_and_line_numbers_are_correct_across_chunks(tmp_path):
    text = "a;b\n" + format_rows("{a};{b}\n").replace(".", ",") * 100
    np.testing.assert_array_equal(
        read_text_recording(tmp_path, text, sample_rate_hz=1)[1], np.tile(SIGNAL, (100, 1))
    )
    with pytest.raises(InputError, match="line 200002"):
        read_text_recording(tmp_path, text + "1;x\n", sample_rate_hz=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n" + format_rows("{a},{b}\n"), "--fs"),
        ("time,a\n" + format_rows("{n},{a}\n"), "no stated unit; give the rate in Hz with --fs"),
        ("Frequency (Hz),a\n" + format_rows("{s},{a}\n"), "spectrum"),
        ("x,a\nHz,g²/Hz\n" + format_rows("{ms},{a}\n"), "spectrum"),
        ("Sample rate: 5,000 Hz\na,b\n" + format_rows("{a},{b}\n"), "--fs"),
        (LAYOUTS["simple"] + "1.0,1\n1.0005,1,2,3\n1.001,1,2\n", "line 2002 has 2 cells"),
        ("time,a\n" + re.sub("-(.*)", r"(\1)", format_rows("{s},{a}\n")), r"line \d+, cell 2: .\("),
        ("Freq.,a\n" + format_rows("{s},{a}\n"), "spectrum"),
        ("x,a (g^2/Hz)\n" + format_rows("{s},{a}\n"), "spectrum"),
        ("Power spectrum\nx,a\n" + format_rows("{s},{a}\n"), "spectrum"),
        ("fs = 100\n" + ("0.5 " * 100 + "\n") * 3, "a channel must be a column"),
        (LAYOUTS["simple"] + format_rows("{s},{a},{b}\n"), "falls back at sample 2001"),
        (LAYOUTS["simple"] + "1.0,1,5,2\n", "line 2002 has 4 cells"),
        (LAYOUTS["simple"] + "oops\n1.0,1,2\n", "line 2002 is not samples"),
        ("time,a,b\n#VALUE!,0.5,0.5\n" + format_rows("{s},{a},{b}\n"), "line 2, cell 1: .#VALUE!"),
        ("t;a\n0.001;985\n0.002;1.084\n0.003;863\n0.004;-17\n", "'1.084' may have"),
        ("12,5\n13,75\n11,25\n", "one number or two"),
        ("\0\1\2" * 99, "not text, npz"),
        ("time,a\n", "no rows of numbers"),
        ("1," * 100_000, "a line has over"),
    ],
    ids=range(20),
)
def test_ambiguous_or_invalid_file_is_rejected_with_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text_recording(tmp_path, text)


@pytest.mark.parametrize(
    ("head", "template", "location"),
    [
        ("time,a,b\nabout 0.000000,0.5,0.5", "{s},{a},{b}", "line 2, cell 1"),
        ("time,a,b\ns,g,g\nabout 0,0.5,0.5", "{s},{a},{b}", "line 3, cell 1"),
        ("a,b\nabout 12,13", "{n},{n}", "line 2, cell 1"),
        ("a,b\n12,about 13", "{n},{n}", "line 2, cell 2"),
        ("a\nabout 0.5", "{a}", "line 2, cell 1"),
    ],
)
def test_invalid_first_row_is_not_parsed_as_header(tmp_path, head, template, location):
    with pytest.raises(InputError, match=f"{location}: 'about .*' is not a number"):
        read_text_recording(
            tmp_path, f"{head}\n" + format_rows(f"{template}\n"), sample_rate_hz=2000
        )


def format_scientific_times(times_s):
    return "time,a\n" + "".join(f"{time_s:.2E},0.5\n" for time_s in times_s)


@pytest.mark.parametrize(
    ("rate_hz", "start_s", "stop_s"), [(2048, 0, 32), (2030, 0, 10.06), (256, -2, 120)]
)
def test_times_with_three_digits_give_their_rate(tmp_path, rate_hz, start_s, stop_s):
    times_s = np.arange(start_s, stop_s, 1 / rate_hz)
    recording, samples = read_text_recording(tmp_path, format_scientific_times(times_s))
    assert (recording.sample_rate_hz, len(samples)) == (rate_hz, len(times_s))


@pytest.mark.parametrize(("first", "count"), [(100, 3), (40_000, 20), (40_000, 2000)])
def test_gap_is_detected_in_times_with_three_digits(tmp_path, first, count):
    times_s = np.delete(np.arange(65536) / 2048, slice(first, first + count))
    with pytest.raises(InputError, match="samples are missing"):
        read_text_recording(tmp_path, format_scientific_times(times_s), sample_rate_hz=2048)


@pytest.mark.parametrize(
    ("step_s", "rate_hz"),
    [(0.000977, 1024), (1.52588e-5, 65536), (0.000039, 25600), (0.001, 1000), (0.0003, 1e4 / 3)],
)
def test_a_rounded_step_gives_the_rate_that_was_set(step_s, rate_hz):
    assert convert_step_to_rate_hz(step_s) == pytest.approx(rate_hz, rel=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        'sequence,step,place\nx,1,"root, left"\n',
        "\ufeffsep=;\r\nSequence ;STEP;place;\r\n\r\nx; 1;root, left;\r\n;;;\r\n",
        "My library\n\nsequence\tstep\tplace\n# a remark\nx\t1\troot, left\0",
    ],
)
def test_named_table_is_read_with_any_delimiter_and_titles(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    rows = read_table(tmp_path / "t.csv", ["sequence", "step"])
    assert rows == [{"sequence": "x", "step": "1", "place": "root, left"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_named_table_keeps_non_ascii_text_in_every_encoding(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes("step;Größe\r\n1;5 µm² €\r\n".encode(encoding))
    assert read_table(tmp_path / "t.csv", ["step"]) == [{"step": "1", "Größe": "5 µm² €"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"sequence,stage\n", "no column step; found: sequence, stage"),
        (b"sequence,step\nx,1,5\n", "line 2 has 3 cells"),
        (b"PK\3\4\0\x81", "not text"),
        (b"", "found: nothing"),
        (b"sequence,step,step\n", "two columns 'step'"),
    ],
)
def test_invalid_named_table_is_rejected_with_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / "t.csv", ["sequence", "step"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("number_format", ["%.17g", "%+.6E", "%d", "%08.3f"])
def test_numbers_are_read_as_numpy_reads_them(tmp_path, delimiter, number_format):
    rng, path = np.random.default_rng(0), tmp_path / "table.txt"
    values = rng.normal(size=(6000, 3)) * 10.0 ** rng.integers(0, 9, (6000, 3))
    np.savetxt(path, values, number_format, delimiter, header="fs = 100")
    (block,) = open_recording(path).read_blocks(6000)
    np.testing.assert_array_equal(block.samples.T, np.loadtxt(path, delimiter=delimiter))


@pytest.mark.parametrize("rows", ["1,2\n3,4,5,6", "1,[2],3", "1,true,3", "1,+-2,3"])
def test_rows_that_are_valid_as_one_json_array_are_still_refused(tmp_path, rows):
    (path := tmp_path / "table.csv").write_text(
        "0.5,1.5,2.5\n0.1,7,3\n" * 9000 + rows + "\n1,2,3\n"
    )
    with pytest.raises(InputError, match="line 18001"):
        open_recording(path, sample_rate_hz=100)
