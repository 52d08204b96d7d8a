"""The benchmark's yardstick for memory, and what keeps a large model's memory low."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.processes import ratio, run_in_turn
from qtools import formats
from tests.e2e.faults.support import linux_only
from tests.support import Builder

pytestmark = linux_only


@pytest.mark.slow
def test_memory_is_summed_over_the_process_tree_and_a_failure_is_shown():
    # Forked first, so the three share none of it.
    tree = "import os, time\nos.fork() and os.fork()\nheld = b'x' * 2**28\ntime.sleep(2)"
    commands = {"tree": [sys.executable, "-c", tree], "broken": [sys.executable, "-c", "raise SystemExit(1)"]}
    found = run_in_turn(commands, rounds=2, patience=1)
    assert len(found["tree"].seconds) == 1
    assert found["tree"].mebibytes[0] > 1.5 * 256
    assert (found["broken"].shown("seconds"), ratio(*found.values())) == ("fails", None)


def test_a_large_models_pages_are_released_and_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_WORTH_RELEASING", 1 << 20)
    b = Builder()
    (path := tmp_path / "large.tflite").write_bytes(b.bytes(b.dense(b.input("x", (1, 1024)), 1024)))

    def resident_kibibytes():
        return int(re.search(r"Rss: +(\d+)", Path("/proc/self/smaps").read_text().split(str(path))[1])[1])

    weights = formats.read_model(path).graphs[0].ops[0].inputs[1].values
    before = weights.copy()
    assert resident_kibibytes() >= 4096
    formats.release_mapped_pages()
    assert resident_kibibytes() == 0
    assert np.array_equal(weights, before)
