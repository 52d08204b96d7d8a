"""Dense layers with one scale."""

import numpy as np
import pytest

from calibrate import calibrate
from qtools.formats import read_model
from tests.calibrate.support import RELU6, cnn, kinds
from tests.support import Builder, worst_sqnr

pytestmark = pytest.mark.slow


def scale_counts(content):
    return {op.kind: op.input(1).quantization.scale.size for op in read_model(content).ops() if len(op.inputs) == 3}


@pytest.mark.parametrize(
    ("options", "convolution", "dense"),
    [
        ({}, 8, 5),
        ({"target": "tflm"}, 8, 1),
        ({"target": "tflm", "dense_scales": "per-channel"}, 8, 5),
        ({"dense_scales": "per-tensor"}, 8, 1),
        ({"dense_scales": "per-channel", "per_tensor": True}, 1, 5),
    ],
)
def test_dense_layers_have_a_choice_of_their_own(options, convolution, dense):
    counts = scale_counts(calibrate(*cnn(4), effort="fast", **options).model)
    assert (counts["CONV_2D"], counts["FULLY_CONNECTED"]) == (convolution, dense)


def test_a_recipe_chooses_for_single_layers(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(
        '[[operator]]\nname = "y"\nscales = "per-channel"\n[[operator]]\nname = "depthwise"\nscales = "per-tensor"'
    )
    result = calibrate(*cnn(8), effort="fast", target="tflm", recipe=path)
    assert scale_counts(result.model) == {"CONV_2D": 8, "DEPTHWISE_CONV_2D": 1, "FULLY_CONNECTED": 5}
    assert 'scales = "per-channel"' in result.recipe


def uneven(activation=0):
    """One row is far larger than the rest, and a TANH lets no factor through."""
    b, gains = Builder(), np.array([30, *[1] * 15])
    x = b.input("x", (1, 24))
    hidden = b.dense(x, 16, activation, weights=b.weights((16, 24), 24) * gains[:, None], name="hidden")
    return b.bytes(b.op("TANH", [hidden])), b.samples(80), b.samples(200)


@pytest.mark.parametrize(("activations", "activation"), [("int16", 0), ("int16", RELU6), ("int8", 0)])
def test_equal_rows_win_back_what_one_scale_costs(activations, activation):
    model, data, unseen = uneven(activation)

    def result(**options):
        return calibrate(model, data, activations=activations, jobs=1, **options).model

    one, each = result(dense_scales="per-tensor"), result()
    assert "MUL" in kinds(one) and "MUL" not in kinds(each) and scale_counts(one) == {"FULLY_CONNECTED": 1}
    plain = result(dense_scales="per-tensor", skip="equalization")
    got, wanted, before = (worst_sqnr(model, content, unseen) for content in (one, each, plain))
    assert got > before + 3 and got > wanted - (3.5 if activations == "int16" else 6)


def test_to_recipes_and_reports_the_layer_keeps_its_name(tmp_path):
    model, data, _ = uneven()
    (tmp_path / "recipe.toml").write_text('[[operator]]\nname = "hidden"\nprecision = "int16"')
    result = calibrate(model, data, dense_scales="per-tensor", recipe=tmp_path / "recipe.toml", method="mse", jobs=1)
    wide = result.operators.query("precision == 'int16'")
    assert list(wide.type) == ["FULLY_CONNECTED", "MUL"] and set(wide.name) == {"hidden"}
    assert "hidden" in set(result.report().layers.name)
