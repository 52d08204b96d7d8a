import numpy as np

from calibrate import calibrate
from tests.support import Builder, run_litert


def test_a_tensor_that_is_only_compared_spends_its_steps_near_the_threshold():
    b = Builder()
    content = b.bytes(b.op("GREATER", [b.input("x", (1, 256)), 0.3], dtype="bool"))
    given, unseen = ({"x": 10 * b.samples(count)["x"]} for count in (16, 64))
    result = calibrate(content, given, jobs=1)
    assert result.summary["operators"] == {"int8": 1}
    assert np.mean(run_litert(content, unseen)[0] != run_litert(result.model, unseen)[0]) < 5e-4
