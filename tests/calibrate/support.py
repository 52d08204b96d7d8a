"""Small models with their data, and the command run in this process."""

import numpy as np

from calibrate.cli.main import main
from qtools.formats import read_model
from qtools.graph import Activation
from tests.support import Builder

RELU, RELU6 = int(Activation.RELU), int(Activation.RELU6)


def cnn(count=40, seed=0):
    """The model's bytes and that many samples."""
    b = Builder(seed)
    x = b.conv(b.input("x", (1, 6, 6, 3)), 8, activation=RELU, name="stem")
    x = b.conv(b.depthwise(x, activation=RELU, name="depthwise"), 8, size=1, name="pointwise")
    return b.bytes(b.dense(flatten(b, x), 5, name="y")), b.samples(count)


def imbalanced(count=60):
    """A net whose depthwise channels span 500 times, which the next layer undoes."""
    b, gains = Builder(), np.geomspace(0.002, 1, 8)
    x = b.conv(b.input("x", (1, 8, 8, 3)), 8, activation=RELU)
    x = b.depthwise(x, weights=b.weights((1, 3, 3, 8), 9) * gains, bias=gains / 10, activation=RELU)
    return b.bytes(b.conv(x, 8, weights=b.weights((8, 1, 1, 8), 8) / gains)), b.samples(count)


def flatten(b, x):
    return b.op("RESHAPE", [x, [1, x.size]], (1, x.size))


def with_float_operator(count=20):
    b = Builder()
    x = b.op("SIN", [b.dense(b.input("x", (1, 8)), 8)], name="wave")
    return b.bytes(b.dense(x, 4, name="y")), b.samples(count)


def kinds(content):
    return [op.kind for op in read_model(content).ops()]


def observed(result):
    return {row.name: (row.min, row.max) for row in result.tensors.itertuples()}


def save(folder, model, data):
    (folder / "model.tflite").write_bytes(model)
    np.savez(folder / "data.npz", **data)
    return folder / "model.tflite", folder / "data.npz"


def command(capsys, *arguments):
    """Exit status, stdout and stderr."""
    status = main(list(map(str, arguments)))
    return status, *capsys.readouterr()
