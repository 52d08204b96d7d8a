"""HDF5 files and ONNX test data."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from calibrate.data import load_samples
from qtools.errors import InputError
from tests.calibrate.data.support import fed, joined, model_of, noise

h5py = pytest.importorskip("h5py")
onnx = pytest.importorskip("onnx")

A, B = noise(12, 4), noise(12, 4, seed=1)
TWO = model_of(b=(1, 4), a=(1, 4))


@pytest.mark.parametrize("options", [{}, {"dtype": ">f8"}, {"compression": "gzip", "shuffle": True}])
def test_plain_hdf5(tmp_path, options):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("train/images", data=A, **options)
        file.create_dataset("labels", data=np.arange(12), **options)
        file["title"] = "a string"
    samples = load_samples(tmp_path / "d.h5", model_of(x=(1, 4)), limit=7)
    assert_array_equal(np.concatenate(fed(samples)), A[:7])
    assert_array_equal(samples.labels, range(7))


@pytest.mark.parametrize("form", ["typed", "compressed", "raw"])
def test_ones_hdf5_layout(tmp_path, form):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for number in range(12):
            for index, values in enumerate((B[number, None], A[number, None])):
                data = bytearray(values.tobytes()) if form == "raw" else values
                file.create_dataset(f"value/{number}/{index}", data=data, compression=form == "compressed" or None)
        if form == "raw":
            file["value"].attrs["rawData"] = "1"
    assert_array_equal(joined(tmp_path / "d.h5", TWO, "a:0"), A)


def test_hdf5_names_that_are_not_utf8(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file[b"caf\xe9"] = A
    assert_array_equal(joined(tmp_path / "d.h5", model_of(x=(1, 4))), A)


def test_hdf5_that_claims_far_more_than_it_holds(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", (500, 2**18), "f4")
    with pytest.raises(InputError, match="expands"):
        load_samples(tmp_path / "d.h5", model_of(x=(1, 2**18)))


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    h5py.File(tmp_path / "d.h5", "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"pip install '\.\[hdf5\]'"):
        load_samples(tmp_path / "d.h5", TWO)


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data(tmp_path, named):
    for number in range(12):
        folder = tmp_path / f"test_data_set_{number}"
        folder.mkdir()
        a = onnx.numpy_helper.from_array(A[number, None], "a" if named else "")
        b = onnx.helper.make_tensor("b" if named else "", onnx.TensorProto.FLOAT, (1, 4), B[number].tolist())
        for name, tensor in zip(("input_0", "input_1", "output_0"), (a, b, b) if named else (b, a, a), strict=True):
            onnx.save_tensor(tensor, folder / f"{name}.pb")
    samples = load_samples(tmp_path, TWO)
    assert_array_equal(np.concatenate(fed(samples, "a:0")), A)
    assert_array_equal(np.concatenate(fed(samples, "b:0")), B)
    assert samples.describe(11) == "test_data_set_11"
    assert_array_equal(joined(tmp_path / "test_data_set_3", TWO, "a:0"), A[3:4])
