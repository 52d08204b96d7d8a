"""Forms that converters write and some target cannot take as they are. Each is as in `cases`, for a tensor of SHAPE."""

import numpy as np

from qtools.graph import Tensor
from tests.calibrate.rules.cases import RELU, SHAPE, other, positive, reshape, several, subgraph
from tests.support import SAME, VALID

SIX = (1, 2, 2, 2, 4, 2)


def concatenation(b, x, count=23):
    parts = [b.op("MUL", [x, 1 + n / count]) if n < 3 else x for n in range(count)]
    return b.op("CONCATENATION", parts, (*x.shape[:-1], count * x.shape[-1]), axis=-1)


def softplus(b, x):
    return b.op("LOG", [b.op("ADD", [b.op("EXP", [x]), 1.0])])


def mish(b, x):
    return b.op("MUL", [x, b.op("TANH", [softplus(b, x)])])


def selu(b, x):
    below = b.op("MUL", [b.op("SUB", [b.op("EXP", [x]), 1.0]), 1.7581])
    return b.op("SELECT_V2", [b.op("GREATER", [x, 0.0], dtype="bool"), b.op("MUL", [x, 1.0507]), below], x.shape)


def convolution_3d(b, x, size=(2, 2, 2), padding=SAME, strides=(1, 1, 1), dilations=(1, 1, 1), channels=3):
    sides = np.array(x.shape[1:4]) - (padding == VALID) * (np.array(size) - 1) * dilations
    shape = (x.shape[0], *(-(-sides // strides)).tolist(), channels)
    weights = b.weights((*size, x.shape[4], channels), np.prod(size) * x.shape[4])
    y = b.op("CONV_3D", [x, weights, None], shape, padding=padding, **_window(strides, dilations))
    return b.op("ADD", [y, b.weights(channels, 9)], fused_activation_function=RELU)


def transposed_3d(b, x, size=(3, 2, 2), padding=SAME, strides=(2, 1, 2), channels=2):
    sides = np.array(x.shape[1:4]) * strides + (padding == VALID) * np.maximum(np.subtract(size, strides), 0)
    shape = (x.shape[0], *sides.tolist(), channels)
    inputs = [shape, b.weights((*size, channels, x.shape[4]), 8), x, b.weights(channels, 9)]
    return b.op("CONV_3D_TRANSPOSE", inputs, shape, padding=padding, **_window(strides, (1, 1, 1)))


def _window(strides, dilations):
    options = {f"stride_{axis}": stride for axis, stride in zip("dhw", strides, strict=True)}
    return options | {f"dilation_{axis}_factor": factor for axis, factor in zip("dhw", dilations, strict=True)}


def dilated(b, x, rate=2, pads=(2, 2), depthwise=False, size=3):
    """Along the axes between the first and the last, of which there may be one or two."""
    sides, width = np.array(x.shape[1:-1]), x.shape[-1]
    count, extra = len(sides), -(sides + sum(pads)) % rate
    blocks, batch, inner = [rate] * count, x.shape[0] * rate**count, ((sides + sum(pads) + extra) // rate).tolist()
    y = b.op("SPACE_TO_BATCH_ND", [x, blocks, [[pads[0], pads[1] + n] for n in extra]], (batch, *inner, width))
    y = b.op("EXPAND_DIMS", [y, -3], (batch, 1, *inner, width)) if count == 1 else y
    window, inner = (size if count == 2 else 1, size), [side - size + 1 for side in inner]
    weights = b.weights((1 if depthwise else width, *window, width), size**count * (1 if depthwise else width))
    options = {"padding": VALID, "stride_h": 1, "stride_w": 1} | ({"depth_multiplier": 1} if depthwise else {})
    shape = (batch, *[1] * (count == 1), *inner, width)
    y = b.op("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", [y, weights, np.zeros(width)], shape, **options)
    y = reshape(b, y, batch, *inner, width) if count == 1 else y
    shape = (x.shape[0], *(np.array(inner) * rate - extra).tolist(), width)
    y = b.op("BATCH_TO_SPACE_ND", [y, blocks, [[0, n] for n in extra]], shape)
    return b.op("ADD", [y, b.weights(width, 9)], fused_activation_function=RELU)


def lstm_cell(b, x, hidden, cell):
    width = hidden.shape[1]
    total = b.op(
        "ADD", [b.op("ADD", [_product(b, x, 4 * width), _product(b, hidden, 4 * width)]), b.weights(4 * width, 4)]
    )
    gates = several(b, "SPLIT", [1, total], [hidden.shape] * 4, num_splits=4)
    entry, forget, new, out = (b.op("TANH" if n == 2 else "LOGISTIC", [gate]) for n, gate in enumerate(gates))
    cell = b.op("ADD", [b.op("MUL", [forget, cell]), b.op("MUL", [entry, new])])
    return b.op("MUL", [out, b.op("TANH", [cell])]), cell


def gru_cell(b, x, hidden):
    now, before = (
        several(b, "SPLIT", [-1, b.dense(source, 3 * hidden.shape[1])], [hidden.shape] * 3, num_splits=3)
        for source in (x, hidden)
    )
    keep, reset = (b.op("LOGISTIC", [b.op("ADD", [now[n], before[n]])]) for n in range(2))
    new = b.op("TANH", [b.op("ADD", [now[2], b.op("MUL", [reset, before[2]])])])
    return (b.op("ADD", [b.op("MUL", [keep, hidden]), b.op("MUL", [b.op("SUB", [1.0, keep], keep.shape), new])]),)


def _product(b, x, units):
    return b.op("FULLY_CONNECTED", [x, b.weights((units, x.shape[1]), x.shape[1]), None], (x.shape[0], units))


def recurrent(b, x, cell=lstm_cell, width=6, sequences=True, flex=False, start=0.0, with_state=False):
    """As Keras 3 converts a recurrent layer. `x` and the result are [time, batch, features]."""
    steps, batch, _ = x.shape
    states = [b.constant(np.full((batch, width), start)) for _ in range(1 + (cell is lstm_cell))]
    shape = (steps if sequences else 1, batch, width)
    results = _flex(b, "Reserve", [[batch, width], shape[0]]) if flex else b.constant(np.zeros(shape))
    operands = [b.constant(0), results, *states, x]

    def step(inner, time, results, *carried):
        following = inner.op("ADD", [time, 1], dtype="int32")
        after = cell(inner, inner.op("GATHER", [carried[-1], time], x.shape[1:]), *carried[:-1])
        if flex:
            results = _flex(inner, "SetItem", [results, time if sequences else 0, after[0]])
        else:
            row = reshape(inner, after[0], 1, batch, width)
            results = _splice(inner, results, row, time, following) if sequences else row
        return [following, results, *after, carried[-1]]

    condition = subgraph(b, operands, lambda inner, time, *_: [inner.op("LESS", [time, steps], dtype="bool")])
    options = {"cond_subgraph_index": condition, "body_subgraph_index": subgraph(b, operands, step)}
    after = several(b, "WHILE", operands, [t.shape for t in operands], [t.dtype for t in operands], **options)
    results = _flex(b, "Stack", [after[1], [batch, width]], shape, "float32") if flex else after[1]
    return [results, after[-2]] if with_state else results


def _flex(b, name, inputs, shape=(), dtype="variant"):
    result = b.op("CUSTOM", inputs, shape, dtype)
    b.ops[-1].custom_code = f"FlexTensorList{name}"
    return result


def _splice(b, whole, row, index, following):
    size, start = (
        b.op("CONCATENATION", [b.op("RESHAPE", [first, [1]], (1,), "int32"), [rest] * 2], (3,), "int32")
        for first, rest in ((index, -1), (following, 0))
    )
    head, tail = b.op("SLICE", [whole, [0] * 3, size], (1, 1, 1)), b.op("SLICE", [whole, start, [-1] * 3], row.shape)
    head.shape_signature, tail.shape_signature = (-1, -1, -1), (-1, *row.shape[1:])
    return b.op("CONCATENATION", [head, row, tail], whole.shape)


def indices(b, x, dtype="int32"):
    return b.op("ARG_MAX", [x, 3], x.shape[:3], dtype, output_type=2 if dtype == "int32" else 4)


def looked_up(b, ids):
    return b.op("GATHER", [b.weights((8, 4), 1), ids], (*ids.shape, 4))


def wrapped(b, ids, count=8):
    """As Keras 3 treats negative ids."""
    moved = b.op("ADD", [ids, count], dtype="int32")
    return b.op("SELECT_V2", [b.op("LESS", [ids, 0], dtype="bool"), moved, ids], ids.shape, "int32")


def _on_ids(kind, *operands):
    return lambda b, x: looked_up(b, b.op(kind, [indices(b, x), *operands], dtype="int32"))


def _on_mask(kind, operands, shape, **options):
    def build(b, x):
        mask = b.op(kind, [b.op("GREATER", [x, 0.5], dtype="bool"), *operands], shape, "bool", **options)
        return b.op("SELECT_V2", [mask, x, other(b, x)], np.broadcast_shapes(shape, x.shape))

    return build


def _at_rank(shape, kind, operands, result, **options):
    return lambda b, x: b.op(kind, [reshape(b, x, *shape), *operands], result, **options)


def _int64(values):
    return Tensor.constant("wide", values, "int64")


def _in_steps(**options):
    return lambda b, x: recurrent(b, reshape(b, x, 4, 1, -1), **options)


AWKWARD = {
    "many inputs": concatenation,
    "softplus": softplus,
    "mish": mish,
    "selu": selu,
    "exact gelu": lambda b, x: b.op("GELU", [x]),
    "square": lambda b, x: b.op("SQUARE", [x]),
    "negation": lambda b, x: b.op("NEG", [x]),
    "sine": lambda b, x: b.op("SIN", [x]),
    "sign": lambda b, x: b.op("SIGN", [x]),
    "fifth power": lambda b, x: b.op("POW", [x, 5.0]),
    "gamma": lambda b, x: b.op("POW", [positive(b, x), 2.2]),
    "running sum": lambda b, x: b.op("CUMSUM", [x, 1]),
    "3-d": lambda b, x: convolution_3d(b, reshape(b, x, 1, 4, 2, 4, 2)),
    "3-d transposed": lambda b, x: transposed_3d(b, reshape(b, x, 1, 2, 2, 4, 4)),
    "dilated": dilated,
    "dilated causal": lambda b, x: dilated(b, reshape(b, x, 1, 16, 4), 3, (6, 0)),
    "padded blocks": lambda b, x: b.op("SPACE_TO_BATCH_ND", [x, [2, 2], [[1, 1], [0, 2]]], (4, 3, 3, 4)),
    "lstm loop": _in_steps(),
    "gru loop": _in_steps(cell=gru_cell, sequences=False),
    "slice of rank 5": _at_rank(
        (1, 2, 2, 4, 4), "STRIDED_SLICE", [[0, 1, 0, 3, 0], [1, 2, 2, 0, 4], [1, 1, 1, -1, 2]], (1, 1, 2, 3, 2)
    ),
    "ellipsis": _at_rank(SHAPE, "STRIDED_SLICE", [[0, 1], [0, 3], [1, 1]], (1, 4, 4, 2), ellipsis_mask=1),
    "new axis": _at_rank((1, 64), "STRIDED_SLICE", [[0, 0, 2], [1, 0, 9], [1, 1, 1]], (1, 1, 7), new_axis_mask=2),
    "transpose of rank 6": _at_rank(SIX, "TRANSPOSE", [[0, 4, 2, 5, 1, 3]], (1, 4, 2, 2, 2, 2)),
    "prelu of rank 5": _at_rank((1, 2, 2, 4, 4), "PRELU", [np.array([0.1, 0.2, -0.3, 0.4])], (1, 2, 2, 4, 4)),
    "sum of rank 6": _at_rank(SIX, "ADD", [np.arange(4.0).reshape(2, 1, 2, 1, 1)], SIX),
    "mean of rank 5": _at_rank((1, 2, 2, 4, 4), "MEAN", [[1, 2, 3]], (1, 4)),
    "negative axis": lambda b, x: b.op("REVERSE_V2", [x, [-2]]),
    "int64 indices": lambda b, x: b.op("GATHER", [x, _int64([2, 3, 0])], (1, 4, 3, 4), axis=2),
    "int64 paddings": lambda b, x: b.op("PAD", [x, _int64([[0, 0], [1, 0], [0, 0], [0, 0]])], (1, 5, 4, 4)),
    "int64 classes": lambda b, x: looked_up(b, indices(b, x, "int64")),
    "wrapped ids": lambda b, x: looked_up(b, wrapped(b, b.op("SUB", [indices(b, x), 2], dtype="int32"))),
    "transposed ids": _on_ids("TRANSPOSE", [0, 2, 1]),
    "hashed ids": _on_ids("FLOOR_MOD", 3),
    "one-hot": lambda b, x: b.op("ONE_HOT", [indices(b, x), 4, 1.0, 0.0], SHAPE, axis=-1),
    "any": _on_mask("REDUCE_ANY", [[3]], (1, 4, 4, 1), keep_dims=True),
    "expanded mask": _on_mask("EXPAND_DIMS", [0], (1, *SHAPE)),
    "transposed mask": _on_mask("TRANSPOSE", [[0, 2, 1, 3]], SHAPE),
    "cast to bool": lambda b, x: b.op("SELECT_V2", [b.op("CAST", [b.op("RELU", [x])], dtype="bool"), x, 0.5], SHAPE),
}
