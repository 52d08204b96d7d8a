import numpy as np
import pytest

from calibrate import calibrate
from tests.calibrate.support import command, imbalanced, save
from tests.support import Builder, worst_sqnr


def with_faint_branches():
    """Of four equal layers, the two faint ones hardly reach the output."""
    b = Builder()
    x = b.input("x", (1, 128))
    for name in ("loud1", "faint1", "loud2", "faint2"):
        gain = 0.02 if name.startswith("faint") else 1
        x = b.op("ADD", [x, b.dense(x, 128, weights=gain * b.weights((128, 128), 128), bias=np.zeros(128), name=name)])
    return b.bytes(x), b.samples(64)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"activations": "dynamic"}, {"target": "tflm"}, {"min_sqnr": 25}])
def test_the_layers_that_matter_least_get_the_narrow_weights(options, tmp_path):
    model, data = with_faint_branches()
    limit = len(calibrate(model, data, **options).model) - 15_000
    result = calibrate(model, data, max_size=limit, **options)
    weights = result.operators.set_index("name").weights
    assert result.goal_met and len(result.model) <= limit and worst_sqnr(model, result.model, data) > 27
    assert weights["loud1"] == weights["loud2"] == "int8"
    (tmp_path / "saved.toml").write_text(result.recipe)
    options = {name: value for name, value in options.items() if name != "min_sqnr"}
    assert calibrate(model, data, recipe=tmp_path / "saved.toml", **options).model == result.model


@pytest.mark.slow
def test_narrowed_layers_are_equalized_for_their_width():
    model, data = imbalanced()
    assert calibrate(model, data, max_size=100).model == calibrate(model, data, weights="int4").model


def test_a_size_that_is_met_changes_nothing():
    assert calibrate(*with_faint_branches(), max_size=10**6).model == calibrate(*with_faint_branches()).model


@pytest.mark.slow
@pytest.mark.parametrize(("size", "goal"), [("2kB", "2,000"), ("0.004 MB", "4,000"), ("3KiB", "3,072")])
def test_out_of_reach_exits_1_with_the_smallest_model(size, goal, tmp_path, capsys):
    model, data = with_faint_branches()
    status, out, _ = command(capsys, "calibrate", *save(tmp_path, model, data), "--max-size", size, "--effort", "fast")
    assert status == 1 and f"(goal {goal})" in out and "FULLY_CONNECTED is int8 with int4 weights" in out
    assert (tmp_path / "model_int8.tflite").stat().st_size == len(
        calibrate(model, data, weights="int4", effort="fast").model
    )
