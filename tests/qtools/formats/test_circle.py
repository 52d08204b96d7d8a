import sys
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as api

from qtools import InputError
from qtools.extraction import extract
from qtools.formats import circle, read_model, write_model
from qtools.graph import Quantization, Tensor
from qtools.inspection import inspect_model
from tests.qtools.formats.models import meaning, rich_model
from tests.support import ROOT, Builder, run_litert

pytest.importorskip("circle_schema")
SAMPLES = ROOT / "tests" / "samples"


def as_circle(model):
    return write_model(replace(model, format="circle"))


def as_tflite(content):
    return write_model(replace(read_model(content), format="tflite"))


def stored(content):
    return circle.schema().api.ModelT.InitFromPackedBuf(content, 0)


def edited(content, edit):
    tree = stored(content)
    edit(tree)
    builder = flatbuffers.Builder()
    builder.Finish(tree.Pack(builder), b"CIR0")
    return bytes(builder.Output())


def one_op(kind, *constants, **options):
    net = Builder()
    return net.model(net.op(kind, [net.input("x", (1, 2, 2)), *constants], **options))


def test_tflite_to_circle_and_back_loses_nothing():
    content = as_circle(rich_model())
    assert (content[4:8], stored(content).version, read_model(content).format) == (b"CIR0", 0, "circle")
    assert meaning(as_tflite(content)) == meaning(write_model(rich_model()))


def test_a_file_from_tico_gives_pytorchs_result():
    data = np.load(SAMPLES / "tico_cnn.npz")
    (got,) = run_litert(as_tflite(SAMPLES / "tico_cnn.circle"), {"tico::input": data["x"]})
    np.testing.assert_allclose(got, data["y"], atol=1e-5)


def test_additions_in_a_file_from_tico_are_shown_cut_out_and_refused_as_tflite():
    path = SAMPLES / "tico_instance_norm.circle"
    (row,) = inspect_model(path, ops="instance_norm").operators.itertuples()
    assert row.options == {"epsilon": pytest.approx(1e-5), "fused_activation_function": "RELU"}
    assert read_model(extract(path, row.index)).stored_codes == [("INSTANCE_NORM", 1)]
    with pytest.raises(InputError, match="INSTANCE_NORM"):
        as_tflite(path)


@pytest.mark.parametrize(
    ("kind", "number"),
    {"INSTANCE_NORM": -2, "BCQ_FULLY_CONNECTED": -3, "BCQ_GATHER": -4, "GRU": -5, "RMS_NORM": -6, "ROPE": -7}.items(),
)
@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
def test_negative_codes_read_from_either_field(kind, number, unset):
    content = as_circle(one_op(kind))
    code = stored(content).operatorCodes[0]
    assert (code.builtinCode, code.deprecatedBuiltinCode) == (number, number)
    half_filled = edited(content, lambda tree: setattr(tree.operatorCodes[0], unset, 0))
    assert inspect_model(half_filled).summary["operator_counts"] == {kind: 1}
    with pytest.raises(InputError, match=f"the operator {kind}, which the .tflite format does not have"):
        as_tflite(content)


def test_batch_matmul_keeps_its_transposes_under_tflites_names():
    content = as_circle(one_op("BATCH_MATMUL", np.eye(2), adj_y=True))
    options = stored(content).subgraphs[0].operators[0].builtinOptions
    assert (options.adjointLhs, options.adjointRhs) == (False, True)
    assert api.ModelT.InitFromPackedBuf(as_tflite(content)).subgraphs[0].operators[0].builtinOptions.adjY


def test_types_and_quantization_tags_are_renumbered():
    details = api.BlockwiseQuantizationT(Tensor.constant("scales", [0.5]), -1, 32)
    weights = Tensor.constant("w", [1, 15], "uint4", Quantization(extra={"details": details}))
    content = as_circle(one_op("ADD", weights))
    for tree, want in (stored(content), (-1, 3)), (api.ModelT.InitFromPackedBuf(as_tflite(content)), (20, 2)):
        tensor = tree.subgraphs[0].tensors[1]
        assert (tensor.type, tensor.quantization.detailsType) == want


def compress(tree):
    tensor = tree.subgraphs[0].tensors[1]
    tensor.compressionType, tensor.shape = 1, [1000]


def use_ggml(tree):
    tree.subgraphs[0].tensors[1].type = -2


def use_mx(tree):
    generated = circle.schema().api
    encoding = tree.subgraphs[0].tensors[1].quantization = generated.QuantizationParametersT()
    encoding.detailsType, encoding.details = 2, generated.MXQuantizationT()


def shuffle(tree):
    tree.subgraphs[0].operators[0].builtinOptions.weightsFormat = 127


@pytest.mark.parametrize(
    ("edit", "shown", "refused"),
    [
        (compress, "compression=HUFFMAN", "compression_type"),
        (use_ggml, "ggml_q4_0", "ggml_q4_0"),
        (use_mx, "kind=MXQuantization axis=0", "MXQuantization"),
        (shuffle, "SHUFFLED16x1FLOAT32", "weights_format 127"),
    ],
)
def test_other_additions_are_shown_kept_and_never_leak_into_tflite(edit, shown, refused):
    content = write_model(read_model(edited(as_circle(one_op("FULLY_CONNECTED", np.eye(2))), edit)))
    assert shown in inspect_model(content).to_text(listings=["operators", "tensors", "constants"])
    with pytest.raises(InputError, match=refused):
        as_tflite(content)


def test_an_old_channels_first_graph_is_not_taken_for_debug_metadata():
    model = one_op("RELU")
    model.graphs[0].extra = {"debugMetadataIndex": 1}  # TFLite's slot 5
    old_file = write_model(model).replace(b"TFL3", b"CIR0")
    assert "channels first" in repr(inspect_model(old_file))
    with pytest.raises(InputError, match="data_format"):
        as_tflite(old_file)
    assert "channels first" not in repr(inspect_model(as_circle(model)))


def test_a_type_that_circle_lacks_is_named():
    with pytest.raises(InputError, match=r"type int2 \(tensor 'w'\)"):
        as_circle(one_op("ADD", Tensor.constant("w", [1], "int2")))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    circle.schema.cache_clear()
    monkeypatch.setitem(sys.modules, "circle_schema", None)
    with pytest.raises(InputError, match=r"pip install .*circle"):
        read_model(SAMPLES / "tico_cnn.circle")
