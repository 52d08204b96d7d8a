import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrate.data import load_samples
from calibrate.data.limits import MAX_TABLE_BYTES
from calibrate.data.tables import readers
from qtools.errors import InputError
from tests.calibrate.data.support import assert_twins, classifier, fed, model_of, noise, place

MODEL = classifier((1, 3), 3)
X = np.array([[0.5, -1.25, 1234.5], [0.25, 1.125, -3], [1.5, 2, 7.75], [-0.5, 0.001, 12000]])
CLEAN = """time,ax,ay,az,label
2024-01-02 10:00:00,0.5,-1.25,1234.5,walk
2024-01-02 10:00:01,0.25,1.125,-3.0,run
2024-01-13 10:00:02,1.5,2,7.75,café
2024-01-14 10:00:03,-0.5,0.001,12000,walk
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def saved(folder, text, name="d.csv", encoding="utf-8"):
    place(folder / name).write_bytes(text.encode(encoding))
    return folder / name


FORMS = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(" ", "T").replace(",", "  "),
    "tabs and dates in words": CLEAN.replace(",", "\t").replace("2024-01-", "2024 Jan "),
    "spaced commas": CLEAN.replace(",", " , "),
    "German": GERMAN,
    "German thousands": GERMAN.replace("1234", "1.234").replace("12000", "12.000"),
    "French thousands": GERMAN.replace("1234", "1\u202f234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "minus signs": CLEAN.replace("-1.25", "\u22121.25").replace("-3.0", "(3.0)").replace("-0.5", "0.5-"),
    "empty rows": "\n" + CLEAN.replace("run\n", "run\n\n  \n,,,,\n") + ",,,,\n\n",
    "title": "Run 7,,,,\n,,,,\n" + CLEAN,
    "details": "sep=,\n# Rate,100\n# Gain,2.5\n" + CLEAN,
    "units": CLEAN.replace("label\n", "label\ns,g,g,g,\n"),
    "groups": "When,Values,,,\n" + CLEAN,
    "totals": CLEAN + "Summe,1.75,1.876,13239.25,\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "no header": CLEAN.partition("\n")[2],
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "numeric time": CLEAN.replace("2024-01-", "").replace(" 10:00:", "").replace("time", "Time (ms)"),
    "typed labels": CLEAN.replace("5,walk", "5, Walk."),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(tmp_path, form):
    model = classifier((1, 3), 3, ["café", "run", "walk"])
    samples = assert_twins(saved(tmp_path, FORMS[form]), X, model)
    assert samples.labels.tolist() == [2, 1, 0, 2]
    assert len(samples.warnings) == (form == "totals")


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(2, 130), st.integers(2, 70)),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|."]),
    header=st.booleans(),
    index=st.booleans(),
    scale=st.sampled_from([1e-9, 1, 1e9]),
)
def test_what_pandas_writes(tmp_path_factory, shape, marks, header, index, scale):
    values, path = noise(*shape) * np.float32(scale), tmp_path_factory.getbasetemp() / "frame.csv"
    pd.DataFrame(values).to_csv(path, sep=marks[0], decimal=marks[1], header=header, index=index and header)
    assert_twins(path, values, model_of(x=(1, shape[1])))


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"header": "a b c"}, {"delimiter": "\t", "header": "x"}])
def test_what_numpy_writes(tmp_path, options):
    np.savetxt(tmp_path / "d.txt", noise(5, 3), **options)
    assert_twins(tmp_path / "d.txt", noise(5, 3), MODEL)


@pytest.mark.parametrize(
    ("dims", "rows", "clean"),
    [
        ((1, 8, 3), (5, 24), lambda x: x.reshape(5, 8, 3)),
        ((1, 8, 3), (16, 3), lambda x: x.reshape(2, 8, 3)),
        ((1, 8, 3, 1), (19, 3), lambda x: x[:16].reshape(2, 8, 3)),
        ((1, 3, 8), (16, 3), lambda x: x.reshape(2, 8, 3).transpose(0, 2, 1)),
        ((1, 8), (8, 1), lambda x: x.T),
        ((1, -1, 3), (11, 3), lambda x: x[None]),
        ((-1, 3), (11, 3), lambda x: x),
        ((4, 3), (8, 3), lambda x: x),
        ((3,), (8, 3), lambda x: x),
        ((1, 1), (8, 1), lambda x: x),
        ((), (8, 1), lambda x: x[:, 0]),
    ],
)
def test_rows_and_windows(tmp_path, dims, rows, clean):
    np.savetxt(tmp_path / "d.csv", noise(*rows), delimiter=",")
    assert_twins(tmp_path / "d.csv", clean(noise(*rows)), model_of(x=dims))


def test_class_folders_with_one_window_a_file(tmp_path):
    windows = noise(6, 8, 3)
    for number, window in enumerate(windows):
        frame = pd.DataFrame(window, columns=["x", "y", "z"]).assign(timestamp=range(8))
        order = ["z", "timestamp", "y", "x"] if number == 3 else frame.columns
        frame[order].to_csv(place(tmp_path / "abc"[number // 2] / f"{number}.CSV"), index=False)
    samples = assert_twins(tmp_path, windows, classifier((1, 8, 3), 3))
    assert (samples.labels.tolist(), samples.describe(3), samples.warnings) == ([0, 0, 1, 1, 2, 2], "b/3.CSV", [])
    assert "('x', 'y', 'z'), in windows of 8 rows" in samples.notes[0]


def test_columns_without_names_are_told_by_their_values(tmp_path):
    x, labels, time = noise(6, 3), np.array([2, 0, 1, 1, 0, 2]), np.arange(6) / 50
    for columns in (labels, x), (x, labels), (time, x, labels):
        np.savetxt(tmp_path / "d.csv", np.column_stack(columns), delimiter=",")
        samples = assert_twins(tmp_path / "d.csv", x, MODEL)
        assert (samples.labels.tolist(), "Left out" in samples.warnings[0]) == (labels.tolist(), True)
    np.savetxt(tmp_path / "d.csv", np.column_stack([labels, x[:, :2], labels[::-1]]), delimiter=",")
    with pytest.raises(InputError, match=r"4 columns of values .* takes 3 columns. Pick them with --columns"):
        load_samples(tmp_path / "d.csv", MODEL)


@pytest.mark.parametrize("columns", ["AX, ay,az", "4:2", "ax:az", ["ax", 3, "2"], "4-2"])
def test_columns_pick_and_order(tmp_path, columns):
    pd.DataFrame(X[:, ::-1], columns=["az", "ay", "ax"]).assign(gain=1.5).to_csv(tmp_path / "d.csv")
    assert assert_twins(tmp_path / "d.csv", X, MODEL, columns=columns).warnings == []


def test_axes_out_of_order_are_doubted(tmp_path):
    (warning,) = load_samples(saved(tmp_path, CLEAN.replace("ax,ay,az", "az,ay,ax")), MODEL).warnings
    assert "'az' before 'ay'" in warning


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("1.125", ""), {}, "row 3, column 'ay' is empty"),
        ("Title\n\n" + CLEAN.replace(",0.5,", ",#DIV/0!,"), {}, "row 4, column 'ax' holds '#DIV/0!'"),
        (CLEAN.replace("7.75", "nan"), {}, "row 4, column 'az' holds 'nan'"),
        (GERMAN.replace("7,75", "7.75"), {}, "holds '7.75'"),
        ("1\t2\t1,234\n3\t4\t5,678\n", {}, "decimals or thousands"),
        ("value\n0,5\n1,5\n", {}, "decimal commas"),
        ("1,2,3\n" * 200 + "1,2,3,4\n", {}, "too many cells.* line 201"),
        ("a,b,c\n", {}, "no rows of numbers"),
        ("\n\n", {}, "no rows of numbers"),
        ("time,ax,ay\n1,.5,.1\n2,.3,.4\n", {}, "2 columns of values"),
        (CLEAN, {"columns": "ax,bx"}, "names 'bx', but .* has the columns 'time', 'ax'"),
        (CLEAN, {"columns": "ax,ay"}, "2 columns named by --columns"),
        (CLEAN, {"columns": "ax,ay,label"}, "holds 'walk'"),
    ],
)
def test_faults(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        load_samples(saved(tmp_path, text), MODEL, **options)


def test_other_encodings(tmp_path):
    assert_twins(saved(tmp_path, CLEAN.replace("az", "°C"), encoding="cp1252"), X, MODEL)
    with pytest.raises(InputError, match="Save the table as CSV in UTF-8"):
        load_samples(saved(tmp_path, CLEAN, encoding="utf-16"), MODEL)


def test_a_table_past_the_limits_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_TABLE_CELLS", 10)
    with pytest.raises(InputError, match="over 10 cells"):
        load_samples(path := saved(tmp_path, CLEAN), MODEL)
    os.truncate(path, MAX_TABLE_BYTES + 1)
    monkeypatch.delattr(pd, "read_csv")
    with pytest.raises(InputError, match="over 512 MiB"):
        load_samples(path, MODEL)


def test_parquet_and_data_frames(tmp_path):
    pytest.importorskip("pyarrow")
    x, labels = noise(4, 3), ["b", "a", "c", "a"]
    for frame in pd.DataFrame(x, columns=["p", "q", "r"]), pd.DataFrame({"features": list(x)}):
        frame = frame.assign(label=pd.Categorical(labels), when=pd.date_range("2024", periods=4))
        frame.to_parquet(tmp_path / "d.parquet")
        for source in frame, tmp_path / "d.parquet":
            assert assert_twins(source, x, MODEL).labels.tolist() == [1, 0, 2, 0]


def test_columns_named_after_several_inputs(tmp_path):
    samples = load_samples(saved(tmp_path, CLEAN), model_of(az=(1, 1), ax=(1,)))
    assert np.ravel(fed(samples, "az:0")).tolist() == X[:, 2].tolist()
    assert np.ravel(fed(samples, "ax:0")).tolist() == X[:, 0].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_form_that_first_shows_far_down(tmp_path):
    text = "0,5;1;2,25\n" * 300_000 + "1.234,5;\u22121;3\n"
    samples = load_samples(saved(tmp_path, text), MODEL)
    assert [sample.feed["x:0"].tolist() for sample in samples.read([0, 300_000])] == [
        [[0.5, 1, 2.25]],
        [[1234.5, -1, 3]],
    ]


def test_a_table_that_names_files_is_no_list(tmp_path):
    assert_twins(saved(tmp_path, "Exported from run.csv\n" + CLEAN), X, MODEL)
    assert_twins(saved(tmp_path, CLEAN.replace("time", "file").replace(" 10:00:0", ".wav ")), X, MODEL)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0,5 1,25\n2,5 3,75\n", [[0.5, 1.25], [2.5, 3.75]]),
        ("when,level\n3 Jan 2024 10:00,0.5\n4 Jan 2024 10:00,1.5\n", [[0.5], [1.5]]),
        ("Run 7\nlevel (m)\n0.5\n1.5\n", [[0.5], [1.5]]),
        ("1, 2\n3, 4.5\n", [[1, 2], [3, 4.5]]),
        ("  0.5\n -1.5\n", [[0.5], [-1.5]]),
    ],
)
def test_spaces_that_separate_and_spaces_that_do_not(tmp_path, text, values):
    assert_twins(saved(tmp_path, text), np.array(values), model_of(x=(1, len(values[0]))))


def test_a_parquet_file_with_a_damaged_footer_never_aborts_the_process(tmp_path):
    arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    parquet.write_table(arrow.table({"x": [0.5, 1.5]}), path := tmp_path / "d.parquet", store_schema=False)
    content, refused = path.read_bytes(), 0
    for at in range(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        try:
            readers.read_table(path)
        except InputError:
            refused += 1
    assert refused > 20


def test_each_value_of_a_parquet_list_counts_as_a_cell(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"x": list(rows := noise(600, 3))}).to_parquet(path := tmp_path / "d.parquet")
    monkeypatch.setattr(readers, "MAX_TABLE_CELLS", 1800)
    assert_twins(path, rows, MODEL)
    monkeypatch.setattr(readers, "MAX_TABLE_CELLS", 1799)
    with pytest.raises(InputError, match="over 1,799 cells"):
        load_samples(path, MODEL)


@pytest.mark.filterwarnings("error")
def test_an_infinite_first_column_gets_its_message_alone(tmp_path):
    with pytest.raises(InputError, match="4 columns of values"):
        load_samples(saved(tmp_path, "inf,0.5,1.5,2.5\n" * 4), MODEL)
