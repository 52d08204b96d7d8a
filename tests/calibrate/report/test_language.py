"""Reports on language models, and on weights beside float activations."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from scipy.special import log_softmax

from calibrate import calibrate, compare
from qtools.errors import InputError
from tests.calibrate.report.language import SLOTS, WIDTH, cached, passages, plain
from tests.calibrate.support import cnn, command, save
from tests.support import worst_sqnr

BLOCKS = {"activations": "dynamic", "weights": "int4", "block": 32}


def decoded(content, tokens):
    interpreter = Interpreter(model_content=content)
    prefill, decode = map(interpreter.get_signature_runner, ("prefill_8", "decode"))
    for row in tokens.astype(np.int32):
        empty = np.zeros((1, SLOTS, WIDTH), np.float32)
        out = prefill(tokens=row[None, :8], input_pos=np.arange(8, dtype=np.int32), kv_cache_0=empty)
        for at in range(8, len(row) - 1):
            out = decode(tokens=row[None, at : at + 1], input_pos=np.int32([at]), kv_cache_0=out["kv_cache_0"])
            yield log_softmax(out["logits"].ravel().astype(np.float64))


@pytest.mark.slow
def test_the_figures_are_those_of_decoding_from_the_models_own_cache():
    model, data = cached(), passages(4)
    quantized = calibrate(model, **BLOCKS).model
    report = compare(model, quantized, data, try_fixes=False)
    wanted, got = (np.array([*decoded(content, data["tokens"])]) for content in (model, quantized))
    following = np.arange(len(got)), data["tokens"][:, 9:].ravel()
    assert report.summary["language"] == pytest.approx(
        {
            "tokens": 60,
            "kl": (np.exp(wanted) * (wanted - got)).sum(1).mean(),
            "agreement": (wanted.argmax(1) == got.argmax(1)).mean(),
            "perplexity": np.exp(-got[following].mean()),
            "float_perplexity": np.exp(-wanted[following].mean()),
        },
        rel=1e-4,
    )
    assert report.layers["share"].sum() == pytest.approx(1)
    assert report.layers["weight_sqnr_db"].dropna().between(15, 30).tolist() == [True] * 3
    assert "KL divergence" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("build", [plain, cached])
def test_the_report_of_a_run_has_the_summarys_figures(build, tmp_path, capsys):
    paths, report = save(tmp_path, build(), passages(16)), tmp_path / "report.json"
    status, out, _ = command(capsys, "calibrate", *paths, "--activations", "dynamic", "--report", report, "--json")
    saved = json.loads(report.read_text())
    assert (status, saved["findings"], saved["warnings"]) == (0, [], [])
    assert saved["language"] == pytest.approx(json.loads(out)["language"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activations", "weights", "low", "high"),
    [("dynamic", "int8", 40, 55), ("float32", "int4", 15, 30), ("float32", "float16", 65, 85)],
)
def test_the_weights_of_every_form_are_compared(activations, weights, low, high):
    model, data = cnn(8)
    quantized = calibrate(model, activations=activations, weights=weights).model
    report = compare(model, quantized, data, try_fixes=False)
    assert report.sqnr_db == pytest.approx(worst_sqnr(model, quantized, data), abs=0.01)
    assert low < report.layers.set_index("name").loc["y", "weight_sqnr_db"] < high
    assert report.layers["weight_sqnr_db"].count() == 4


def test_a_dynamic_model_in_first_place_is_refused():
    model, data = cnn(4)
    with pytest.raises(InputError, match="float model first"):
        compare(calibrate(model, activations="dynamic").model, model, data)
