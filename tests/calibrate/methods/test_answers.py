import re

import numpy as np
import pytest

from calibrate import calibrate
from tests.support import Builder


@pytest.mark.slow
@pytest.mark.parametrize("is_logit", [True, False])
def test_a_single_score_is_a_logit_or_a_probability(is_logit):
    b = Builder()
    logit = b.dense(b.input("x", (1, 4)), 1, weights=np.full((1, 4), 0.3), bias=np.zeros(1))
    model, data = b.bytes(logit if is_logit else b.op("LOGISTIC", [logit])), b.samples(200)
    result = calibrate(model, data, eval_data=data | {"labels": (data["x"].sum(1) > 0).astype(int)}, max_drop=5)
    assert re.search(r"points from 100\.00%", result.summary["goal"]["sentence"])
    assert (result.report().classes["float_accuracy"] == 1).all()
