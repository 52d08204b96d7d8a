"""One random graph through `calibrate`, judged on the target's own runtime, on samples that it was not given."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import numpy as np

from calibrate import calibrate
from calibrate.runtime import RuntimeFailure
from calibrate.targets.ethos_u import EthosU
from calibrate.targets.target import Verification
from qtools.errors import QtoolsError
from qtools.formats import read_model
from tests.calibrate.rules.awkward import AWKWARD
from tests.calibrate.rules.cases import CASES
from tests.calibrate.rules.random_graphs import random_model
from tests.calibrate.rules.support import isolated, run
from tests.support import sqnr

NEEDS = {"litert": "ai_edge_litert", "tflm": "tflite_micro", "ethos-u": "ethosu", "onnxruntime": "onnxruntime"}
TARGETS = tuple(NEEDS)
SAMPLES = 128  # to calibrate on, and as many to judge on
_EXACT_DB = 100  # above it, float32's own rounding decides


@dataclass(frozen=True)
class Outcome:
    kind: str  # "result", "message", or what went wrong
    detail: str = ""
    gain_db: float = 0.0

    @property
    def holds(self):
        return self.kind in ("result", "message")


def target_of(seed):
    return TARGETS[seed % len(TARGETS)]


def can_run(seed):
    return bool(find_spec(NEEDS[target_of(seed)]))


def graph_of(seed):
    """One graph in four has weights and data of extreme sizes."""
    if target_of(seed) == "onnxruntime":
        from tests.calibrate.dialects.random_nets import random_net

        return random_net(seed, 2 * SAMPLES)
    return random_model(seed, CASES | AWKWARD, 2 * SAMPLES, extreme=seed // len(TARGETS) % 4 == 3)


def trial(seed):
    target, (content, data) = target_of(seed), graph_of(seed)
    given, unseen = ({"x": half} for half in np.split(data["x"], 2))
    options = {"jobs": 1} | ({} if target == "onnxruntime" else {"target": target})
    try:
        result = calibrate(content, given, **options)
    except QtoolsError as error:
        return Outcome("message" if _is_true(str(error), content, given) else "false message", str(error))
    if given_up := [
        warning for warning in result.summary["warnings"] if warning.startswith(("Left out", "The refined"))
    ]:
        return Outcome("gave up", given_up[0])
    with mock.patch.object(EthosU, "verify", return_value=Verification()):  # Vela has seen the result that counts
        plain = calibrate(content, given, effort="fast", **options)
    # Vela's result cannot be run, and the NPU has kernels that TFLite Micro lacks.
    kernels = {"tflm": "tflm", "onnxruntime": "onnx"}.get(target, "xnnpack")
    try:
        ours, baseline = isolated(_scores, content, [result.model, plain.model], unseen, kernels)
    except (RuntimeFailure, RuntimeError, ValueError) as error:
        return Outcome("does not run", str(error))
    return Outcome(
        "result" if ours >= baseline - 1 else "worse", f"{ours:.1f} dB, min/max {baseline:.1f}", ours - baseline
    )


def _scores(original, results, data, kernels):
    if kernels == "onnx":
        from tests.qtools.formats.onnx_models import run_onnx

        wanted, *others = (run_onnx(content, data) for content in (original, *results))
    else:
        wanted, others = run(original, data, "xnnpack"), [run(content, data, kernels) for content in results]
    with np.errstate(all="ignore"):
        return [min(_EXACT_DB, *map(_finite_sqnr, wanted, got)) for got in others]


def _finite_sqnr(want, got):
    finite = np.isfinite(want)
    return sqnr(want[finite], np.nan_to_num(got.reshape(want.shape)[finite], nan=1e30, posinf=1e30, neginf=-1e30))


def _is_true(message, content, data):
    """Each message that a valid graph may get, held to the runtime that it speaks of."""
    if lacking := re.match(r"(\w+) .* cannot run on this target", message):
        return any(op.kind == lacking[1] for op in read_model(content).ops()) and not _runs(content, data, "tflm")
    return message.startswith("The float model does not run") and not _runs(content, data, "xnnpack")


def _runs(content, data, kernels):
    try:
        isolated(run, content, data, kernels)
    except (RuntimeFailure, RuntimeError, ValueError):
        return False
    return True
