import numpy as np
import pytest

from calibrate import calibrate
from tests.calibrate.prepare.repair_support import kinds, repaired
from tests.calibrate.support import kinds as kinds_in
from tests.support import Builder


def turned(b, x, order):
    return b.op("TRANSPOSE", [x, order], tuple(x.shape[axis] for axis in order))


def patches(b, between=None, back=(0, 2, 1)):
    """A convolution's result goes channels-first, is flattened, and goes channels-last again."""
    first = turned(b, b.conv(b.input("x", (1, 4, 4, 3)), 16), [0, 3, 1, 2])
    flat = b.op("RESHAPE", [b.op(between, [first]) if between else first, [1, 16, 16]], (1, 16, 16))
    return first, b.dense(turned(b, flat, list(back)), 4)


@pytest.mark.parametrize("between", [None, "GELU", "TANH"])
def test_a_round_trip_is_removed(between):
    b = Builder()
    model, notes = repaired(b.bytes(patches(b, between)[1]), b.samples(8))
    assert "TRANSPOSE" not in kinds(model) and "Removed 2 TRANSPOSEs that undo each other." in notes
    assert kinds(model).count(between) == bool(between)


def test_transposes_that_move_values_stay():
    b = Builder()
    model, _ = repaired(b.bytes(patches(b, back=(1, 0, 2))[1]), b.samples(8))
    assert kinds(model).count("TRANSPOSE") == 2


def test_a_turned_tensor_that_is_needed_stays():
    b = Builder()
    model, _ = repaired(b.bytes(*patches(b)), b.samples(8))
    assert kinds(model).count("TRANSPOSE") == 2


@pytest.mark.parametrize("seed", range(10))
def test_any_chain_of_transposes_keeps_its_function(seed):
    b, rng = Builder(), np.random.default_rng(seed)
    x = b.input("x", (1, 2, 2, 3))
    for _ in range(6):
        x = turned(b, b.op("TANH", [x]) if rng.random() < 0.3 else x, [0, *(1 + rng.permutation(3)).tolist()])
    model, _ = repaired(b.bytes(x), b.samples(4))
    assert model.graphs[0].outputs[0].shape == x.shape


def test_a_recipe_that_names_one_keeps_it(tmp_path):
    b = Builder()
    first, result = patches(b)
    (tmp_path / "recipe.toml").write_text(f'[[operator]]\nname = "{first.name}"\nprecision = "float32"')
    model = calibrate(b.bytes(result), b.samples(16), effort="fast", recipe=tmp_path / "recipe.toml").model
    assert kinds_in(model).count("TRANSPOSE") == 2
