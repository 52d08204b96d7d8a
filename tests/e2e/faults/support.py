"""Small models on disk, and ways to watch a process and its children."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from qtools.formats import write_model
from tests.calibrate.rules.cases import RELU, loop, model_of
from tests.support import ROOT, Builder

linux_only = pytest.mark.skipif(sys.platform != "linux" or not hasattr(os, "fork"), reason="needs /proc and fork")
EARLIER = b"an earlier output"


def network(folder, count=40, save=np.savez):
    b = Builder()
    x = b.depthwise(b.conv(b.input("x", (1, 8, 8, 3)), 8, activation=RELU), activation=RELU)
    y = b.op("SOFTMAX", [b.dense(b.op("RESHAPE", [x, [1, -1]], (1, 512)), 16)], beta=1.0)
    return _saved(folder, b.bytes(y), b.samples(count), save)


def endless(folder):
    """A WHILE whose condition is always true."""
    b = Builder()
    model = model_of(b, loop(b, b.input("x", (1, 4)), lambda inner, y: inner.op("TANH", [y])))
    condition = model.graphs[1].ops[0]
    condition.kind, condition.inputs[1] = "LESS_EQUAL", condition.inputs[0]
    return _saved(folder, write_model(model), b.samples(8), np.savez)


def _saved(folder, content, arrays, save):
    (folder / "model.tflite").write_bytes(content)
    save(folder / "data.npz", **arrays)
    return folder / "model.tflite", folder / "data.npz"


def start(*arguments, before="", **options):
    """The command in a session of its own, after the Python code `before`."""
    code = f"import os, signal, sys\n{before}\nfrom calibrate.cli.main import main\nsys.exit(main())"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options)


def living(session):
    """The processes of a session that have not ended."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
            found += [int(path.parent.name)] * (int(its_session) == session and state != "Z")
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
