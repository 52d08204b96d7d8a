"""The printed SQNR against the true one, on classifiers that are sure of most samples."""

import numpy as np
import pytest

from calibrate import calibrate
from tests.calibrate.support import RELU, cnn
from tests.support import Builder, run_litert, worst_sqnr


def classifier(seed):
    b = Builder(seed)
    hidden = b.dense(b.input("x", (1, 16)), 32, activation=RELU)
    return b, b.bytes(b.op("SOFTMAX", [b.dense(hidden, 6, weights=12 * b.weights((6, 32), 32))], beta=1.0))


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_the_estimate_is_near_the_truth_and_the_bound_below_it(effort):
    rows = []
    for seed in range(8):
        b, model = classifier(seed)
        result = calibrate(model, b.samples(96), effort=effort)
        rows.append((result.sqnr_db, result.summary["sqnr_low_db"], worst_sqnr(model, result.model, b.samples(1000))))
    printed, low, true = np.array(rows).T
    assert np.median(np.abs(printed - true)) < 2 and (printed - true > 6).sum() <= 1
    assert (low <= true).sum() >= 7 and np.median(true - low) < 6


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_too_few_samples_are_named_with_how_many_would_do(count):
    model, data = cnn(400)
    (warning,) = (w for w in calibrate(model, data["x"][:count]).warnings if "uncertain" in w)
    enough = int(warning.split("about ")[1].split()[0])
    assert not calibrate(model, data["x"][:enough]).warnings


def test_each_kind_of_output_leads_with_its_own_figure():
    b = Builder()
    hidden = b.dense(b.input("x", (1, 16)), 64)
    ends = b.op("SOFTMAX", [b.dense(hidden, 8)], beta=1.0), b.op("TANH", [hidden]), b.dense(hidden, 3)
    model, data = b.bytes(*ends), b.samples(64)
    result = calibrate(model, data, eval_data=data)
    want, got = (run_litert(content, data) for content in (model, result.model))
    classes, embedding, columns = ({row["output"]: row for row in result.summary["task"]}[end.name] for end in ends)
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (want[1], got[1])]
    by_column = 10 * np.log10(np.square(want[2]).sum(0) / np.square(want[2] - got[2]).sum(0))
    assert classes["top1_agreement"] == np.mean(want[0].argmax(1) == got[0].argmax(1))
    assert embedding == {"output": ends[1].name, "cosine": pytest.approx((unit[0] * unit[1]).sum(1).mean())}
    assert columns["worst_column_sqnr_db"] == pytest.approx(by_column.min(), abs=0.01)
