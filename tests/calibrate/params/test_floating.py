"""Parameter files and the summary of `inspect`, for weights beside float activations."""

import json

import numpy as np
import pytest

from calibrate import calibrate
from qtools.formats import read_model
from qtools.graph.encoding import real_values
from qtools.inspection import inspect_model
from tests.calibrate.support import command
from tests.support import Builder

BLOCKS = {"activations": "dynamic", "weights": "int4", "block": 32}


def dense():
    b = Builder()
    return b.bytes(b.dense(b.input("x", (1, 64)), 16))


def weights_of(content):
    return next(tensor for tensor in read_model(content).tensors() if tensor.is_quantized)


@pytest.fixture
def exported(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "float.tflite").write_bytes(dense())

    def export(**options):
        content = calibrate(dense(), **options).model
        (tmp_path / "model.tflite").write_bytes(content)
        assert command(capsys, "params", "export", "model.tflite", "-o", "p.json")[0] == 0

        def load(document, into="model.tflite"):
            (tmp_path / "p.json").write_text(json.dumps(document))
            status, _, error = command(capsys, "params", "import", into, "p.json", "-o", "out.tflite")
            return error if status else (tmp_path / "out.tflite").read_bytes()

        return content, json.loads((tmp_path / "p.json").read_text()), load

    return export


def test_blocks_are_exported_exactly_and_cannot_be_edited(exported):
    content, document, load = exported(**BLOCKS)
    (row,) = document["tensors"]
    assert row["block"] == 32
    assert np.array_equal(np.float16(row["scale"]).reshape(16, 2), weights_of(content).quantization.scale)
    assert load(document) == content
    assert "float activations" in load(document, "float.tflite")
    row["scale"][3] *= 2
    assert "changes the blocks" in load(document)


def test_an_edited_row_leaves_the_others_their_lowest_level(exported):
    content, document, load = exported(activations="dynamic", weights="int2")
    document["tensors"][0]["scale"][0] *= 1.1
    before, after = weights_of(content), weights_of(load(document))
    assert before.values[1:].min() == -2
    assert np.array_equal(real_values(before)[1:], real_values(after)[1:])


@pytest.mark.parametrize(
    ("options", "form", "line"),
    [
        (BLOCKS, ("int4", "block", 32, "dynamic"), "int4 blocks of 32 dynamic activations 1 tensor 1,024 values"),
        ({"activations": "float32"}, ("int8", "channel", None, "dequantized"), "int8 per channel dequantized"),
        ({"activations": "float32", "weights": "float16"}, ("float16", None, None, "dequantized"), "float16 dequ"),
    ],
)
def test_inspect_names_the_form(options, form, line):
    inspection = inspect_model(calibrate(dense(), **options).model)
    assert [tuple(row.values()) for row in inspection.summary["weights"]] == [(*form, 1, 1024)]
    assert line in " ".join(str(inspection).split())
