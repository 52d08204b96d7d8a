"""Whatever the graph, weights and ranges, the result of `calibrate` loads and runs on every kernel set.

QTOOLS_RANDOM_GRAPHS=300 widens the run.
"""

import os

import numpy as np
import pytest

from calibrate import calibrate
from tests.calibrate.rules.random_graphs import random_model
from tests.calibrate.rules.support import isolated, run
from tests.support import KERNELS


def mixed_recipe(content, data, seed, path):
    """A random precision for each type of operator that is left after the repairs."""
    rng, kinds = np.random.default_rng(seed), calibrate(content, data, effort="fast", jobs=1).operators.get("type", [])
    precisions = {kind: rng.choice(["int8", "int16", "float32"]) for kind in sorted(set(kinds))}
    entries = [f'[[operator]]\ntype = "{kind}"\nprecision = "{precision}"' for kind, precision in precisions.items()]
    path.write_text("\n".join(["version = 1", *entries]))
    return path


def run_everywhere(original, quantized, data):
    for kernels in KERNELS:
        try:
            wanted = run(original, data, kernels)
        except (RuntimeError, ValueError):  # some float operators have no reference kernel
            continue
        assert [values.shape for values in run(quantized, data, kernels)] == [values.shape for values in wanted]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("QTOOLS_RANDOM_GRAPHS", "12"))))
def test_result_loads_and_runs(seed, tmp_path):
    content, data = random_model(seed)
    scheme = {"activations": "int16" if seed % 3 == 1 else "int8"}
    if seed % 3 == 2:
        scheme["recipe"] = mixed_recipe(content, data, seed, tmp_path / "recipe.toml")
    result = calibrate(content, data, effort=["fast", "default"][seed // 3 % 2], jobs=1, **scheme)
    isolated(run_everywhere, content, result.model, data)
