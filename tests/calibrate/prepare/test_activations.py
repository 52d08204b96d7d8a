import pytest

from calibrate import calibrate
from tests.calibrate.support import kinds
from tests.support import Builder, worst_sqnr


@pytest.mark.parametrize("clamp", ["RELU", "RELU6"])
def test_a_lone_clamp_is_fused_unless_its_input_is_needed(clamp, tmp_path):
    b = Builder()
    first = b.op(clamp, [b.conv(b.input("x", (1, 6, 6, 3)), 4)])
    shared = b.conv(b.op(clamp, [b.op("ADD", [first, b.conv(first, 4)])]), 4)
    model, data = b.bytes(b.op(clamp, [shared]), shared), b.samples(40)
    result = calibrate(model, data, effort="fast")
    assert kinds(result.model).count(clamp) == 1 and worst_sqnr(model, result.model, data) > 28
    (tmp_path / "recipe.toml").write_text(f'[[operator]]\nname = "{b.ops[0].outputs[0].name}"\nprecision = "float32"')
    assert kinds(calibrate(model, data, effort="fast", recipe=tmp_path / "recipe.toml").model).count(clamp) == 3
