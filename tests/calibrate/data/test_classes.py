"""Labels in their usual forms, and limits on data that is stored class by class."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from calibrate import calibrate, compare, example
from calibrate.cli.main import main
from calibrate.data import load_samples
from qtools.errors import InputError
from tests.calibrate.data.support import assert_twins, classifier, joined, model_of, noise, place

MODEL = classifier((1, 4), 3)
X, Y = noise(9, 4), np.array([0, 1, 0, 1, 0, 2, 2, 1, 2])
NAMES = np.array(["ant", "bee", "cat"])


@pytest.mark.parametrize(
    ("labels", "remark"),
    [
        (NAMES[Y], "order of their names: 'ant', 'bee', 'cat'"),
        (NAMES[Y].astype(bytes), "order of their names"),
        (Y.astype(str), None),
        (Y + 1, "counted from 1"),
        (np.eye(3)[Y] * 0.9 + 0.1 / 3, None),
        (np.eye(3, dtype=bool)[Y], None),
    ],
)
def test_labels_that_give_classes(tmp_path, labels, remark):
    np.savez_compressed(tmp_path / "d.npz", x=X, labels=labels)
    samples = load_samples(tmp_path / "d.npz", MODEL, limit=4)  # the first 4 alone would not tell
    assert_array_equal(samples.labels, Y[:4])
    assert remark in samples.label_remark if remark else samples.label_remark is None


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (Y[:7], "number 7, but there are 9 samples"),
        (Y + 0.25, "such as 0.25"),
        (Y * 5, "run from 0 to 10, but the model has 3 classes"),
        (NAMES[Y % 2], "name 2 classes .* --class-names"),
        (np.ones((9, 3)), "no class, or several"),
        (NAMES[Y].astype(object), r"astype\(str\)"),
    ],
)
def test_labels_that_give_none_say_why(tmp_path, labels, cause):
    np.savez(tmp_path / "d.npz", x=X, labels=labels)
    samples = load_samples(tmp_path / "d.npz", MODEL)
    assert samples.labels is None
    assert re.search(f"The labels 'labels' .*{cause}", samples.label_remark)


@pytest.mark.parametrize("pair", [(-1, 1), (0.05, 0.95), (1, 2), ("no", "yes")])
def test_two_classes_for_one_probability(pair):
    assert_array_equal(load_samples({"x": X, "y": np.array(pair)[Y % 2]}, classifier((1, 4), 1)).labels, Y % 2)


def test_hdf5_strings(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "d.h5", "w") as file:
        file["x"], file["labels"] = X, NAMES[Y].tolist()
    assert_array_equal(load_samples(tmp_path / "d.h5", MODEL).labels, Y)


def class_folders(root, values=X, labels=Y, names=NAMES):
    for number, (x, y) in enumerate(zip(values, labels, strict=True)):
        np.save(place(root / names[y] / f"{number}.npy"), x)
    return root


def test_class_folders_in_the_order_of_the_label_file(tmp_path):
    root = class_folders(tmp_path / "data")
    assert load_samples(root, MODEL).labels.tolist() == [0] * 3 + [1] * 3 + [2] * 3
    expected = [3] * 3 + [0] * 3 + [2] * 3
    assert load_samples(root, classifier((1, 4), 4, ["bee", "none", "Cat", "ant"])).labels.tolist() == expected
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbf0 bee\r\n1 none\r\n2 cat\r\n3 ant\r\n")
    assert load_samples(root, classifier((1, 4), 4), class_names=tmp_path / "names.txt").labels.tolist() == expected
    assert "include 'cat', which" in load_samples(root, MODEL, class_names=["ant", "bee", "cow"]).label_remark
    assert "among 3 class names" in load_samples(root, classifier((1, 4), 4), class_names=NAMES).label_remark


def test_folders_named_by_number(tmp_path):
    root = class_folders(tmp_path, noise(11, 4), range(11), list(map(str, range(11))))
    samples = load_samples(root, classifier((1, 4), 11))
    assert (samples.labels.tolist(), "10 before 2" in samples.label_remark) == (list(range(11)), True)


@pytest.mark.parametrize("form", ["files", "labelled files", "batches", "archives", "below the input's name"])
def test_a_limit_takes_from_every_folder(tmp_path, form):
    ordered = X[np.argsort(Y, kind="stable")]
    for name, rows in zip(NAMES, np.split(ordered, 3), strict=True):
        for number, x in enumerate([rows] if form == "batches" else rows):
            save = np.savez if form == "archives" else np.save
            save(place(tmp_path / ("x" if "input" in form else "") / name / str(number)), x)
    if form == "labelled files":
        np.save(tmp_path / "labels.npy", np.sort(Y))
    assert assert_twins(tmp_path, ordered[::3], MODEL, limit=3).labels.tolist() == [0, 1, 2]


def test_inputs_stay_paired_when_a_limit_is_spread(tmp_path):
    class_folders(tmp_path / "x", X, np.sort(Y))
    np.save(tmp_path / "gain.npy", np.arange(9.0))
    model = model_of(x=(1, 4), gain=(1,))
    assert_array_equal(joined(tmp_path, model, limit=3), X[::3])
    assert joined(tmp_path, model, "gain:0", limit=3).tolist() == [0, 3, 6]


@pytest.mark.parametrize("form", ["labelled", "bare", "compressed", "flat folder"])
def test_a_limit_on_sorted_rows_is_doubted(tmp_path, form):
    labels = np.arange(300) % 10
    images = noise(300, 6, 6) + noise(10, 6, 6, seed=1)[labels]
    for order, count in (np.argsort(labels), 1), (np.arange(300), 0):
        source = {"x": images[order], "y": labels[order]} if form == "labelled" else images[order]
        if form == "compressed":
            np.savez_compressed(source := tmp_path / "d.npz", images[order])
        elif form == "flat folder":
            source = class_folders(tmp_path, images[order], [0] * 300)
        warnings = load_samples(source, classifier((1, *images.shape[1:]), 10), limit=20).warnings
        assert ["Shuffle the data" in warning for warning in warnings] == [True] * count


@pytest.mark.slow
def test_the_commands_on_a_table_with_labels_from_one(tmp_path, capsys):
    files = example()
    with np.load(files.evaluation) as file:
        clean = {"image": file["image"][:16], "labels": file["labels"][:16]}
    table = pd.DataFrame(clean["image"].reshape(16, -1).astype(np.float32)).assign(Class=clean["labels"] + 1, gain=0.5)
    table.to_csv(path := tmp_path / "d.csv", sep=";", decimal=",")
    output = tmp_path / "out.tflite"
    assert main(["calibrate", *map(str, [files.model, path, "-o", output]), "--effort=fast", "--columns=2:785"]) == 0
    assert output.read_bytes() == calibrate(files.model, clean, effort="fast").model
    assert "784 columns" in capsys.readouterr().out

    summary = compare(files.model, output, path, columns="2:785").summary
    assert summary["accuracy"] == compare(files.model, output, clean).summary["accuracy"]
    assert "counted from 1" in summary["warnings"][-1]
    short = clean | {"labels": clean["labels"][:12]}
    assert (
        "No accuracy is given. The labels 'labels' number 12"
        in compare(files.model, output, short, samples=4).summary["warnings"][-1]
    )
    with pytest.raises(InputError, match="number 12, but there are 16"):
        calibrate(files.model, clean, eval_data=short, max_drop=1)


def test_class_names_in_utf16_are_told_so(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES), "utf-16")
    with pytest.raises(InputError, match="not UTF-8 text"):
        load_samples(X, MODEL, class_names=tmp_path / "names.txt")
