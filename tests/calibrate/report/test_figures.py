"""The figures against plain NumPy on a plain LiteRT run, and the forms that a report is saved in."""

import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibrate import calibrate, compare
from qtools.errors import InputError
from tests.calibrate.report.support import chain, plainly_quantized, reencoded, small_cnn
from tests.support import ROOT, Builder, run_command, run_litert, sqnr


@pytest.fixture(scope="module")
def case():
    model, data = small_cnn(("=1+1", "second\x1b[2J", "out"))
    quantized = reencoded(plainly_quantized(model, data), "=1+1", 40)
    (want,), (got,) = run_litert(model, data), run_litert(quantized, data)
    return model, quantized, data | {"labels": want.argmax(1)}, want, got


@pytest.fixture(scope="module")
def report(case):
    return compare(*case[:3], try_fixes=False, metric=lambda want, got: np.abs(want["out"] - got["out"]).max())


def test_output_figures(case, report):
    want, got = case[3:]
    error, top = np.abs(want - got), want.argmax(1)
    assert report.outputs.set_index("name").loc["out"].to_dict() == pytest.approx(
        {
            "sqnr_db": sqnr(want, got),
            "mse": np.mean(error**2),
            "mae": error.mean(),
            "mape": np.mean((error / np.abs(want))[np.abs(want) > np.abs(want).max(1, keepdims=True) / 1000]),
            "peak_error": error.max() / np.ptp(want),
            "cosine": np.vdot(want, got) / np.linalg.norm(want) / np.linalg.norm(got),
            "top1_agreement": np.mean(got.argmax(1) == top),
            "top5_agreement": np.mean((np.argsort(-got, kind="stable")[:, :5] == top[:, None]).any(1)),
        }
    )
    assert list(report.slices["sqnr_db"]) == pytest.approx([sqnr(want[:, n], got[:, n]) for n in range(6)])
    assert list(report.worst_samples["index"]) == list(np.argsort(-np.sum(error**2, 1))[:16])
    assert report.summary["metric"] == pytest.approx(error.max(1).mean())


def test_accuracy_and_classes(case, report):
    labels, right = case[2]["labels"], case[4].argmax(1) == case[2]["labels"]
    accuracy = report.summary["accuracy"]
    assert (accuracy["float_accuracy"], accuracy["quantized_accuracy"]) == (1, right.mean())
    assert -1 < accuracy["change_low"] < right.mean() - 1 < accuracy["change_high"] < 0.1
    by_class = {label: right[labels == label].mean() for label in set(labels)}
    assert report.classes.set_index("label")["quantized_accuracy"].to_dict() == by_class
    assert report.classes["change"].is_monotonic_increasing


def test_shares_follow_the_noise_that_each_layer_adds():
    """Rotations pass noise on unchanged, so each tensor's share is that of its squared step."""
    model = chain(6)[0]
    data = {"x": np.random.default_rng(1).normal(size=(64, 16)).astype(np.float32)}
    layers = compare(model, reencoded(plainly_quantized(model, data), "block_2/dense", 4), data, try_fixes=False).layers
    assert list(layers["share"]) == pytest.approx(list(layers["scale"] ** 2 / np.sum(layers["scale"] ** 2)), abs=0.1)
    rounding_db = 10 * np.log10(np.mean(data["x"] ** 2) * 12 / layers["scale"][0] ** 2)
    assert layers["own_sqnr_db"][0] == pytest.approx(rounding_db, abs=1)
    assert layers["levels"][0] == len(np.unique(np.rint(data["x"] / np.float32(layers["scale"][0]))))


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_workers(case):
    with ThreadPoolExecutor(2) as executor:
        assert compare(*case[:3], executor=executor).to_dict() == compare(*case[:3], jobs=1).to_dict()


def test_csv_and_json_hold_the_same_figures_and_names_stay_text(report, tmp_path):
    for name in ("report.csv", "report.json"):
        report.save(tmp_path / name)
    stored = json.loads((tmp_path / "report.json").read_text())
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    for table in ("layers", "outputs", "slices", "classes", "worst_samples", "findings"):
        for row, expected in zip((row for row in rows if row["table"] == table), stored[table], strict=True):
            numbers = {key: value for key, value in expected.items() if type(value) in (int, float)}
            assert {key: float(row[key]) for key in numbers} == numbers
    assert (stored["layers"][1]["name"], rows[1]["name"]) == ("=1+1", "'=1+1")
    assert "\x1b" not in str(report)


def test_the_json_keeps_every_key_of_version_1(report):
    old, new = json.loads((ROOT / "tests/samples/report_v1.json").read_text()), report.to_dict()
    assert new["format_version"] == old["format_version"]
    for key, value in old.items():
        if value and isinstance(value, list):
            assert value[0].keys() <= new[key][0].keys()
    assert old.keys() <= new.keys()
    assert old["accuracy"].keys() <= new["accuracy"].keys()


@pytest.fixture
def files(case, tmp_path):
    paths = [tmp_path / name for name in ("float.tflite", "int8.html", "data.npz")]
    paths[0].write_bytes(case[0])
    paths[1].write_bytes(case[1])
    np.savez(paths[2], **case[2])
    return paths


@pytest.mark.slow
def test_the_command(files, report, tmp_path):
    done = run_command(
        "compare", *files, "--no-trials", "--json", "--report", tmp_path / "r.html", "--csv", tmp_path / "r.csv"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == report.to_dict() | {"metric": None}
    assert "int8.html against float.tflite" in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r.csv").read_text().startswith("table,name,")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("int8.html", "also an input"), ("r.pdf", "End its name with")])
def test_a_bad_report_path_is_refused(files, tmp_path, name, message):
    done = run_command("compare", *files, "--report", tmp_path / name)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.slow
def test_findings_need_no_heavy_package(files):
    code = "import calibrate, sys; print(calibrate.compare(*sys.argv[1:]).findings[0].cause, *sys.modules)"
    words = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True, check=True).stdout
    assert words.startswith("wide_range")
    assert not {"pandas", "matplotlib", "jinja2"} & set(words.split())


def test_models_that_do_not_belong_together(case):
    model, quantized, data = case[:3]
    with pytest.raises(InputError, match="float model first"):
        compare(quantized, model, data)
    with pytest.raises(InputError, match=r"has shape \[1, 6, 6, 3\] in the float model"):
        compare(model, plainly_quantized(*chain(1)), data)


@pytest.mark.slow
def test_a_model_against_itself_and_an_output_of_indices():
    net = Builder()
    model = net.bytes(net.op("ARG_MAX", [net.dense(net.input("x", (1, 8)), 4), 1], (1,), "int32", output_type=2))
    data = net.samples(8)
    same = compare(model, model, data)
    assert (same.findings, same.classes.empty) == ([], True)
    assert "exact" in same._repr_html_()
    assert len(compare(model, calibrate(model, data, effort="fast").model, data).layers) == 2
