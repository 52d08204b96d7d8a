"""Arrays as they are often saved, each held to its clean twin."""

import pickle
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from calibrate.data import load_samples
from qtools.errors import InputError
from tests.calibrate.data.support import assert_twins, classifier, joined, model_of, noise, place

MODEL = classifier((1, 8, 3), 3)
X, Y = noise(12, 8, 3), np.arange(12) % 3


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("parts", [X, X[:, None], X.reshape(12, -1), np.split(X, [5, 6])], ids=range(4))
def test_one_array_a_sample(tmp_path, save, parts):
    save(tmp_path / "d.npz", *parts, labels=Y)
    assert_array_equal(assert_twins(tmp_path / "d.npz", X, MODEL).labels, Y)


def test_two_unnamed_stacks_may_be_two_splits(tmp_path):
    np.savez(tmp_path / "d.npz", X[:8], X[8:])
    with pytest.raises(InputError, match="Save all the samples as one array"):
        load_samples(tmp_path / "d.npz", MODEL)


@pytest.mark.parametrize(
    "names",
    ["x_train y_train x_test y_test", "trainX trainY valX valY", "train_images train_labels test_images test_labels"],
)
def test_splits(tmp_path, names):
    arrays = dict(zip(names.split(), [X[:6], Y[:6], X[6:], Y[:5:-1]], strict=True))
    np.savez(tmp_path / "d.npz", **arrays)
    for name, values in arrays.items():
        np.save(place(tmp_path / "folder" / name), values)
    for source in tmp_path / "d.npz", tmp_path / "folder":
        samples = assert_twins(source, X[:6], MODEL)
        assert (samples.labels.tolist(), names.split()[0] in samples.notes[0]) == (Y[:6].tolist(), True)
        assert_array_equal(assert_twins(source, X[6:], MODEL, evaluating=True).labels, Y[:5:-1])


def test_a_folder_of_one_split(tmp_path):
    np.save(tmp_path / "x_val.npy", X)
    np.save(tmp_path / "y_val.npy", Y)
    samples = assert_twins(tmp_path, X, MODEL)
    assert (samples.labels.tolist(), samples.notes, samples.warnings) == (Y.tolist(), [], [])


@pytest.mark.parametrize("dims", [(1, 8, 3), (-1, 8, 3), (4, 8, 3), (8, 3)])
@pytest.mark.parametrize("order", "CF")
def test_flattened_rows(tmp_path, dims, order):
    np.savez(tmp_path / "d.npz", rows=np.asarray(X.reshape(12, 24), order=order), subject=Y)
    assert "last axis changing fastest" in assert_twins(tmp_path / "d.npz", X, model_of(x=dims)).notes[0]


def test_one_raw_file_of_all_samples(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, X.shape, np.uint8)
    for values in X, pixels, pixels.astype(np.int32):
        values.tofile(tmp_path / "all.bin")
        samples = assert_twins(tmp_path / "all.bin", values, model_of(x=((1, 8, 3), values.dtype.name)))
        assert f"12 samples of little-endian {values.dtype.name}" in samples.notes[0]
    wrong = [(X.astype(float), "float32"), (pixels.astype(float), "float32"), (pixels, "float32")]
    for values, dtype in [*wrong, (X.astype(">f4"), "float32"), (X, "uint8"), (pixels.astype(np.int64), "int32")]:
        values.tofile(tmp_path / "all.bin")
        with pytest.raises(InputError, match=f"do not look like little-endian {dtype}"):
            load_samples(tmp_path / "all.bin", model_of(x=((1, 8, 3), dtype)))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("in/b 2.npy\nin/a.npy\n", None),
        ('\ufeff# two\r\n"in\\b 2.npy" \r\n\r\n./in/a.npy', None),
        ("{root}/in/b 2.npy\n{root}/in/a.npy\n", None),
        ("in/b 2.npy 2\nin/a.npy\t0\n", [2, 0]),
        ("file,label\nin/b 2.npy,2\nin/a.npy,0\n", [2, 0]),
    ],
)
def test_a_list_of_files(tmp_path, text, labels):
    np.save(place(tmp_path / "in/b 2.npy"), X[0])
    np.save(tmp_path / "in/a.npy", X[1])
    (tmp_path / "list.txt").write_bytes(text.format(root=tmp_path).encode())
    found = assert_twins(tmp_path / "list.txt", X[:2], MODEL).labels
    assert (found if found is None else found.tolist()) == labels


def test_a_list_for_two_inputs_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        X[number].tofile(f"{number}.bin")
    place(path := tmp_path / "lists/all.txt").write_text("0.bin 1.bin\n2.bin 3.bin\n")
    two = model_of(b=(1, 8, 3), a=(1, 8, 3))
    assert_array_equal(joined(path, two, "a:0"), X[[1, 3]])
    for text, message in {"0.bin 1.bin\n2.bin": "line 2 has 1 path,", "0.bin 9.bin": "no file '9.bin'"}.items():
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            load_samples(path, two)


def test_the_line_that_converts_a_pickle_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's.pkl").write_bytes(pickle.dumps(list(X)))
    for source in "it's.pkl", ".":
        with pytest.raises(InputError, match="is a pickle") as refused:
            load_samples(source, MODEL)
    exec(str(refused.value).splitlines()[-1])
    assert_twins("data.npz", X, MODEL)
    with zipfile.ZipFile("d.pt", "w") as archive:
        archive.writestr("d/data.pkl", b"")
    with pytest.raises(InputError, match=r"numpy.savez\('data.npz', torch.load\("):
        load_samples("d.pt", MODEL)


def test_a_lone_array_may_have_a_name_that_labels_have():
    assert assert_twins({"target": X}, X, MODEL).labels is None
