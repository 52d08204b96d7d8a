import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrate import calibrate
from calibrate.prepare.norms.algebra import find_norms
from qtools.formats import read_model, write_model
from tests.calibrate.prepare.transformers import EPSILON, SPELLINGS, kinds, mean, norm, plain, prepared, rms, rsqrt
from tests.support import KERNELS, Builder, run_litert, sqnr, worst_sqnr


def one_norm(spelling=plain, width=24, seed=0, **options):
    b = Builder(seed)
    x = b.input("x", (1, 6, width))
    return b, b.bytes(norm(b, b.dense(x, width, bias=np.zeros(width)), spelling, **options))


def quantized(content, data, **options):
    result = calibrate(content, data, jobs=1, **options).model
    floats = {op.kind for op in read_model(result).ops() if op.outputs[0].dtype == "float32"}
    assert floats <= {"DEQUANTIZE"}
    return result


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_accurate_integer_norm(spelling):
    b, content = one_norm(spelling)
    data = b.samples(24)
    model, notes = prepared(content, data, effort="fast")
    assert "1 norm" in notes
    assert " ".join(kinds(model)) == "FULLY_CONNECTED RESHAPE BATCH_MATMUL ADD RSQRT MUL DEPTHWISE_CONV_2D RESHAPE"
    result = quantized(content, data, effort="fast")
    assert min(worst_sqnr(content, result, data, kernels) for kernels in KERNELS) > 32


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(SPELLINGS), st.integers(2, 40), st.floats(-2, 2), st.floats(0, 2), st.integers(0, 99))
def test_the_function_is_unchanged_at_any_size_of_row(spelling, width, magnitude, spread, seed):
    b, content = one_norm(spelling, width + 1, seed)
    x = b.samples(4)["x"] * np.logspace(magnitude - spread, magnitude, 6, dtype=np.float32)[:, None]
    assert "1 norm" in prepared(content, {"x": x})[1]


@pytest.mark.slow
def test_rows_of_very_different_size_get_a_second_stage():
    b, content = one_norm(epsilon=1e-6)
    data = {"x": b.samples(32)["x"] * np.geomspace(1, 30, 6, dtype=np.float32)[:, None]}
    assert "second stage" in prepared(content, data)[1]
    one, two = (worst_sqnr(content, quantized(content, data, effort=effort), data) for effort in ("fast", "default"))
    assert two > max(one + 4, 15)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("spread", [1, 30])
def test_a_row_of_zeros_gives_the_offset(activations, spread):
    b = Builder()
    beta = np.linspace(-1, 1, 16)
    content = b.bytes(plain(b, b.input("x", (1, 6, 16)), np.ones(16), beta, epsilon=1e-12))
    data = {"x": b.samples(16)["x"] * np.geomspace(1, spread, 6, dtype=np.float32)[:, None]}
    result = quantized(content, data, activations=activations)
    for kernels in KERNELS:
        [got] = run_litert(result, {"x": np.zeros((1, 6, 16), np.float32)}, kernels)
        assert np.abs(got - beta).max() < 0.15


def test_dynamic_batch_and_length_stay_dynamic():
    b = Builder()
    model = b.model(norm(b, b.input("x", (1, 1, 16))))
    for tensor in (tensor for tensor in model.tensors() if not tensor.is_constant):
        tensor.shape_signature = (-1, -1, tensor.shape[-1])
    content, x = write_model(model), b.rng.normal(size=(3, 5, 16)).astype(np.float32)
    result = quantized(content, {"x": b.rng.normal(size=(32, 7, 16)).astype(np.float32)})
    want, got = (Interpreter(model_content=c).get_signature_runner()(x=x).popitem()[1] for c in (content, result))
    assert got.shape == x.shape
    assert sqnr(want, got) > 30


def test_a_row_too_long_for_an_int32_dot_product_is_summed_by_a_dense_layer():
    b = Builder()
    content, data = b.bytes(norm(b, b.input("x", (1, 40_000)))), b.samples(4)
    assert "BATCH_MATMUL" not in kinds(prepared(content, data)[0])
    assert worst_sqnr(content, quantized(content, data, effort="fast"), data, "reference") > 28


def test_a_norm_over_other_axes_is_all_integer():
    b = Builder()
    x = b.input("x", (1, 6, 6, 4))
    centred = b.op("SUB", [x, b.op("MEAN", [x, [1, 2]], (1, 1, 1, 4), keep_dims=True)])
    variance = b.op("MEAN", [b.op("MUL", [centred, centred]), [1, 2]], (1, 1, 1, 4), keep_dims=True)
    content, data = b.bytes(b.op("MUL", [centred, rsqrt(b, variance)])), b.samples(24)
    assert worst_sqnr(content, quantized(content, data), data) > 30


def epsilon_outside_the_root(b, x):
    return b.op("DIV", [x, b.op("ADD", [b.op("SQRT", [mean(b, b.op("SQUARE", [x]))]), EPSILON])])


def variance_without_centring(b, x):
    return b.op("MUL", [x, rsqrt(b, mean(b, b.op("SQUARED_DIFFERENCE", [x, mean(b, x)])))])


def factors_along_the_wrong_axis(b, x):
    return b.op("MUL", [x, rsqrt(b, b.op("MEAN", [b.op("SQUARE", [x]), [-1]], x.shape[:-1]))])


def weighted_squares(b, x):
    return b.op("MUL", [x, rsqrt(b, mean(b, b.op("MUL", [b.op("SQUARE", [x]), np.arange(1.0, 9)])))])


@pytest.mark.parametrize(
    "build", [epsilon_outside_the_root, variance_without_centring, factors_along_the_wrong_axis, weighted_squares]
)
def test_what_only_looks_like_a_norm_is_left_alone(build):
    b = Builder()
    assert not find_norms(b.graph(build(b, b.input("x", (1, 8, 8)))))


def test_norms_in_a_row_and_side_by_side_and_their_parts_as_outputs():
    b = Builder()
    x = b.dense(b.input("x", (1, 6, 8)), 8)
    first = norm(b, x)
    outputs = [norm(b, first, rms), first, norm(b, x), b.ops[1].outputs[0]]
    model, _ = prepared(b.bytes(*outputs), b.samples(4))
    assert kinds(model).count("RSQRT") == kinds(model).count("BATCH_MATMUL") == 2
    assert [tensor.name for tensor in model.graphs[0].outputs] == [tensor.name for tensor in outputs]
