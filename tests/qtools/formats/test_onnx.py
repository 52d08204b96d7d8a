import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrate.comparing import compare
from qtools import InputError
from qtools.formats import read_model, write_model
from qtools.inspection import inspect_model
from tests.qtools.formats.onnx_models import FLOAT, Net, helper, onnx, onnx_sqnr, run_onnx, small_cnn


def constants(source):
    return {t.name: t.values.tolist() for t in read_model(source).tensors() if t.is_constant}


def assert_same_after_rewriting(content, data):
    rewritten = write_model(read_model(content))
    onnx.checker.check_model(rewritten, full_check=True)
    np.testing.assert_array_equal(run_onnx(rewritten, data), run_onnx(content, data))
    return onnx.load_from_string(rewritten)


def test_a_model_keeps_its_results_interface_and_metadata():
    net, y = small_cnn(batch="batch")
    before = net.proto(y, producer_name="maker", doc_string="about")
    helper.set_model_props(before, {"labels": "chat, 犬"})
    after = assert_same_after_rewriting(before.SerializeToString(), net.samples(2))
    for field in ("producer_name", "doc_string", "metadata_props", "opset_import"):
        assert getattr(after, field) == getattr(before, field)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert read_model(before.SerializeToString()).graphs[0].ops[0].outputs[0].shape_signature == (-1, 8, 8, 8)


def test_raw_typed_and_external_values_read_alike(tmp_path):
    net, y = small_cnn()
    want, typed = constants(net.bytes(y)), net.proto(y)
    for tensor in typed.graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, FLOAT, tensor.dims, onnx.numpy_helper.to_array(tensor).ravel()))
    assert typed.graph.initializer[0].float_data
    onnx.save(net.proto(y), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert constants(typed.SerializeToString()) == constants(tmp_path / "m.onnx") == want
    with pytest.raises(InputError, match="Give its path"):
        read_model((tmp_path / "m.onnx").read_bytes())


@pytest.mark.parametrize("fault", ["missing", "short", "outside", "absolute"])
def test_external_data_must_be_whole_and_inside_the_folder(tmp_path, fault):
    net, y = small_cnn()
    (folder := tmp_path / "model").mkdir()
    onnx.save(net.proto(y), folder / "m.onnx", save_as_external_data=True, location="m.data")
    moved = (folder / "m.data").rename(tmp_path / "m.data")
    if fault == "short":
        (folder / "m.data").write_bytes(moved.read_bytes()[:100])
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data[:1]):
        entry.value = {"outside": "../m.data", "absolute": str(moved)}.get(fault, "m.data")
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match=r"external data|damaged"):
        read_model(folder / "m.onnx")


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "INT4", "BOOL", "DOUBLE", "UINT64", "FLOAT8E4M3FN"])
def test_every_element_type_keeps_its_values(kind):
    net = Net()
    net.constants.append(helper.make_tensor("c", getattr(onnx.TensorProto, kind), [3], [1, 0, 1]))
    content = net.bytes(net.op("Add", net.input("x", [1, 3]), net.op("Cast", "c", to=FLOAT)))
    assert constants(content) == constants(write_model(read_model(content))) == {"c": [1, 0, 1]}


def test_the_long_domain_name_constant_nodes_and_weights_among_the_inputs():
    net = Net()
    x = net.op("Add", net.input("x", [1, 2]), net.op("Constant", value_floats=[1.0, 2.0], name="c"))
    proto = net.proto(net.op("Mul", x, 3.0))
    proto.graph.input.append(helper.make_tensor_value_info("constant_0", FLOAT, []))
    for holder in [*proto.opset_import, *proto.graph.node]:
        holder.domain = "ai.onnx"
    model = read_model(proto.SerializeToString())
    assert [t.name for t in model.graphs[0].inputs] == ["x"]
    assert [op.kind for op in model.ops()] == ["Add", "Mul"]
    assert run_onnx(write_model(model), {"x": np.float32([[1, 1]])})[0].tolist() == [[6, 9]]


def test_omitted_outputs_and_attributes_of_every_kind_survive():
    net = Net()
    weights = net.weights(1, 4, 3), net.weights(1, 4, 4)
    net.op("RNN", net.input("x", [1, 1, 3]), *weights, hidden_size=4, activations=["Relu"], results=2, name="all")
    net.nodes[-1].output[0] = ""
    ones = net.op("ConstantOfShape", [4], value=onnx.numpy_helper.from_array(np.float32([1])))
    y = net.op("SequenceAt", net.op("SequenceConstruct", net.op("Add", "all_1", ones)), 0)
    after = assert_same_after_rewriting(net.bytes(y), net.samples(2))
    assert list(after.graph.node[0].output) == ["", "all_1"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_onnx_runtimes_own_quantized_files_are_read_written_and_compared(tmp_path, form):
    from onnxruntime import quantization

    net, y = small_cnn()
    data = net.samples(4)
    feeds = iter({"x": x[None]} for x in data["x"])
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    path = tmp_path / "q.onnx"
    quantization.quantize_static(net.proto(y), path, reader, quantization.QuantFormat[form], None, True, **unsigned)
    assert_same_after_rewriting(path.read_bytes(), data)
    report = compare(net.bytes(y), path, data, jobs=1)
    assert report.sqnr_db == pytest.approx(onnx_sqnr(net.bytes(y), path.read_bytes(), data), abs=0.01)
    conv = next(op for op in read_model(path).ops() if "Conv" in op.kind)
    if form == "QDQ":
        assert [t.dtype for t in [*conv.operands, *conv.outputs]] == ["uint8", "uint8", "int32", "uint8"]
        assert (conv.outputs[0].name, conv.input(1).quantization.scale.size) == ("conv_0", 8)
    else:
        assert conv.kind == "QLinearConv"


def test_one_tensor_read_in_two_encodings_stays_as_it_is():
    net = Net()
    stored = net.op("QuantizeLinear", net.input("x", [1, 4]), 0.1, np.uint8(128))
    both = [net.op("DequantizeLinear", stored, scale, np.uint8(128)) for scale in (0.1, 0.3)]
    content = net.bytes(net.op("Add", *both))
    assert not any(tensor.is_quantized for tensor in read_model(content).tensors())
    assert_same_after_rewriting(content, net.samples(2))


CONTENT = small_cnn()[0].bytes("y")
STRUCTURE = [*range(900), *range(len(CONTENT) - 80, len(CONTENT))]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(STRUCTURE), st.integers(0, 255))
def test_a_damaged_file_is_refused_or_shown(position, byte):
    with pytest.raises(InputError):
        read_model(CONTENT[:position])
    with suppress(InputError):
        assert inspect_model(CONTENT[:position] + bytes([byte]) + CONTENT[position + 1 :]).to_json()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"pip install .*onnx"):
        read_model(CONTENT)
