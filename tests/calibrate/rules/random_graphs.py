"""Seeded random graphs from the table's operators, with extreme weights and ranges among them."""

import numpy as np

from qtools.formats import write_model
from qtools.graph import Tensor
from tests.calibrate.rules.cases import CASES, SHAPE, model_of, reshape
from tests.support import Builder

SIZE = int(np.prod(SHAPE))


def random_model(seed, cases=CASES, count=6, extreme=True):
    """A float model's bytes, and `count` samples for it."""
    b = Builder(seed)
    rng, pool = b.rng, [b.input("x", SHAPE)]
    outputs = []
    for _ in range(rng.integers(2, 7)):
        x = _distort(b, pool[-1] if rng.random() < 0.6 else rng.choice(pool), pool, extreme)
        kind = str(rng.choice(sorted(cases))) if rng.random() < 0.75 else rng.choice(["CONV_2D", "FULLY_CONNECTED"])
        first = len(b.ops)
        result = cases[kind](b, x)
        result = result[0] if isinstance(result, list) else result
        if rng.random() < 0.4 and extreme:
            _distort_constants(rng, b.ops[first:])
        if rng.random() < 0.3:
            outputs.append(result)
        pool.append(_as_input(b, result))
    for op in b.ops:
        op.version = 2 if op.kind == "BROADCAST_TO" else 1
    data = b.samples(count)["x"]
    data = data * _magnitude(rng) + rng.choice([0, 0, 0, 5, -300]) if extreme else data
    model = model_of(b, *dict.fromkeys([*outputs, pool[-1]]))
    return write_model(model), {"x": data.astype(np.float32)}


def _magnitude(rng):
    return 10.0 ** rng.choice([0, 0, 0, -2, 2, -5, 5, -12, 12])


def _distort(b, x, pool, extreme):
    match b.rng.integers(8):
        case 0 if extreme:
            return b.op("MUL", [x, _magnitude(b.rng) * b.rng.choice([1, 1, -1, 0])])
        case 1 | 2:
            kind = str(b.rng.choice(["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "DIV"]))
            return b.op(kind, [x, b.rng.choice(pool)])
    return x


def _distort_constants(rng, ops):
    for op in ops:
        for index, tensor in enumerate(op.inputs):
            if tensor and tensor.is_constant and tensor.dtype == "float32" and rng.random() < 0.6:
                by_row = [_magnitude(rng) * rng.choice([1, 1, 0]) for _ in range((tensor.shape or (1,))[0])]
                factor = np.reshape(by_row, (-1, *[1] * len(tensor.shape[1:]))) if rng.random() < 0.5 else by_row[0]
                op.inputs[index] = Tensor.constant(tensor.name, (tensor.values * factor).reshape(tensor.shape))


def _as_input(b, x):
    """Any result as a float tensor of the usual shape."""
    x = x if x.dtype == "float32" else b.op("CAST", [x])
    if x.shape == SHAPE:
        return x
    x = reshape(b, x, -1)
    if x.size < SIZE:
        x = b.op("PAD", [x, [[0, SIZE - x.size]]], (SIZE,))
    elif x.size > SIZE:
        x = b.op("SLICE", [x, [0], [SIZE]], (SIZE,))
    return reshape(b, x, *SHAPE)
