"""A use of every row of the table. Each takes a builder and a tensor, and returns the float graph's result."""

import numpy as np

from qtools.graph import Graph, Model, Op, Signature, Tensor
from tests.support import SAME, VALID, Builder

SHAPE = (1, 4, 4, 4)
RELU, TANH = 1, 4


def reshape(b, x, *shape):
    shape = np.empty(x.size).reshape(shape).shape
    return b.op("RESHAPE", [x, np.array(shape, np.int32)], shape)


def several(b, kind, inputs, shapes, dtypes=None, **options):
    b.op(kind, inputs, (), **options)
    dtypes = dtypes or ["float32"] * len(shapes)
    b.ops[-1].outputs = [Tensor(b.name(kind.lower()), *pair) for pair in zip(dtypes, shapes, strict=True)]
    return b.ops[-1].outputs


def other(b, x):
    """A second activation of the same shape, with another range."""
    return b.op("MUL", [x, b.rng.uniform(0.5, 1.5, x.shape[-1:]) * b.rng.choice([-1, 1], x.shape[-1:])])


def positive(b, x):
    return b.op("ADD", [b.op("ABS", [x]), 0.5])


def mask(b, x):
    return b.rng.random(x.shape) < 0.5


def resized(x, axis, size):
    shape = list(x.shape)
    shape[axis] = size
    return tuple(shape)


def state(b, *shape):
    return Tensor(b.name("state"), shape=shape, is_variable=True)


def lstm(b, x, cells=6, cifg=False, peephole=False, projection=0, norm=False, gain=1, bias=0, **options):
    """`x` is [batch, time, features], [time, batch, features] or, for the single-step operator, [batch, features]."""
    width, batch = projection or cells, x.shape[bool(options.get("time_major"))]

    def gates(make, count=4):
        return [None if cifg and gate == 0 else make() for gate in range(count)]

    inputs = [
        x,
        *gates(lambda: b.weights((cells, x.shape[-1]), x.shape[-1]) * gain),
        *gates(lambda: b.weights((cells, width), width)),
        *gates(lambda: b.weights(cells, 4) if peephole else None, 3),
        *gates(lambda: b.weights(cells, 4) + bias),
        *([b.weights((width, cells), cells), b.weights(width, 50)] if projection else [None, None]),
        state(b, batch, width),
        state(b, batch, cells),
        *gates(lambda: b.rng.uniform(0.5, 1.5, cells) if norm else None),
    ]
    kind = "LSTM" if len(x.shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return b.op(kind, inputs, (*x.shape[:-1], width), **{"fused_activation_function": TANH} | options)


def svdf(b, x, activation=RELU):
    x = reshape(b, x, 1, -1)
    inputs = [x, b.weights((12, x.size), x.size), b.weights((12, 3), 3), b.weights(6, 9), state(b, 1, 36)]
    return b.op("SVDF", inputs, (1, 6), rank=2, fused_activation_function=activation)


def subgraph(b, inputs, body):
    """Adds the graph that `body` builds from inputs like those given, and returns its index."""
    inner = Builder(b.rng.integers(1 << 30))
    inner.graphs = b.graphs = getattr(b, "graphs", [])
    results = body(inner, *(inner.input(inner.name("argument"), t.shape, t.dtype) for t in inputs))
    b.graphs.append(inner.graph(*results))
    return len(b.graphs)


def branch(b, condition, x, then, otherwise):
    indices = [subgraph(b, [x], lambda inner, y, body=body: [body(inner, y)]) for body in (then, otherwise)]
    return b.op("IF", [condition, x], x.shape, then_subgraph_index=indices[0], else_subgraph_index=indices[1])


def loop(b, x, body, times=3):
    start = b.constant([0])
    condition = subgraph(b, [start, x], lambda inner, n, _: [inner.op("LESS", [n, [times]], dtype="bool")])
    step = subgraph(b, [start, x], lambda inner, n, y: [inner.op("ADD", [n, [1]], dtype="int32"), body(inner, y)])
    options = {"cond_subgraph_index": condition, "body_subgraph_index": step}
    return several(b, "WHILE", [start, x], [(1,), x.shape], ["int32", "float32"], **options)[1]


def handle(b, name):
    return b.op("VAR_HANDLE", [], (), "resource", container="", shared_name=name)


def assign(b, name, value):
    b.ops.append(Op("ASSIGN_VARIABLE", [handle(b, name), value], []))


def initialize(b, name, values):
    index = subgraph(b, [], lambda inner: assign(inner, name, inner.constant(values)) or [])
    b.ops.insert(0, Op("CALL_ONCE", [], [], {"init_subgraph_index": index}))


def running_mean(b, x, name=None):
    if not name:
        initialize(b, name := b.name("variable"), np.full(x.shape, 0.25))
    before = b.op("READ_VARIABLE", [handle(b, name)], x.shape)
    after = b.op("ADD", [b.op("MUL", [before, 0.5]), x])
    assign(b, name, after)
    return after


def model_of(b, *outputs):
    signature = Signature("serving_default", 0, {t.name: t for t in b.inputs}, {t.name: t for t in outputs})
    return Model([Graph(b.inputs, list(outputs), b.ops), *getattr(b, "graphs", [])], [signature])


def _unary(kind, **options):
    return lambda b, x: b.op(kind, [x], **options)


def _of_positive(kind):
    return lambda b, x: b.op(kind, [positive(b, x)])


def _rounding(kind):
    return lambda b, x: b.op(kind, [b.op("MUL", [x, 30.0])])


def _binary(kind, dtype="float32"):
    return lambda b, x: b.op(kind, [x, other(b, x)], dtype=dtype)


def _compare(kind):
    return lambda b, x: b.op(kind, [x, 0.0 if "EQUAL" in kind else 0.3], dtype="bool")


def _equality(kind):
    return lambda b, x: _compare(kind)(b, b.op("RELU", [x]))


def _reduce(kind, prepare=lambda b, x: x):
    return lambda b, x: b.op(kind, [prepare(b, x), [len(x.shape) - 1]], resized(x, -1, 1), keep_dims=True)


def _index(kind):
    return lambda b, x: b.op(kind, [x, [len(x.shape) - 1]], x.shape[:-1], "int32", output_type=2)


def _pool(kind):
    window = {"padding": SAME, "stride_h": 1, "stride_w": 1, "filter_height": 2, "filter_width": 2}
    return _unary(kind, **window)


def _resize(kind):
    return lambda b, x: b.op(kind, [x, [2 * x.shape[1], 2 * x.shape[2]]], np.multiply(x.shape, (1, 2, 2, 1)).tolist())


def _pad(kind, *fill):
    return lambda b, x: b.op(
        kind, [x, [[0, 0]] * (len(x.shape) - 1) + [[1, 1]], *fill], resized(x, -1, x.shape[-1] + 2)
    )


def _select(kind):
    return lambda b, x: b.op(kind, [mask(b, x), x, other(b, x)], x.shape)


def _blocks(kind, shape, *inputs, **options):
    return lambda b, x: b.op(kind, [x, *inputs], shape, **options)


def _halves(kind, operands):
    return lambda b, x: several(b, kind, operands(x), [resized(x, -1, x.shape[-1] // 2)] * 2, num_splits=2)


def _slice(kind, *strides):
    return lambda b, x: b.op(
        kind,
        [x, [0] * len(x.shape), resized(x, -1, 2), *([stride] * len(x.shape) for stride in strides)],
        resized(x, -1, 2),
    )


def _transposed_convolution(b, x):
    shape = (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], 3)
    inputs = [shape, b.weights((3, 2, 2, x.shape[3]), x.shape[3]), x, b.weights(3, 9)]
    return b.op("TRANSPOSE_CONV", inputs, shape, padding=VALID, stride_h=2, stride_w=2)


def _scalar(b, x):
    return b.op("REDUCE_MAX", [x, np.arange(len(x.shape))], ())


def _if(b, x):
    condition = b.op("GREATER", [reshape(b, _slice("SLICE")(b, reshape(b, x, -1)), 2), 0.0], dtype="bool")
    first = b.op("REDUCE_ALL", [condition, [0]], (1,), "bool", keep_dims=True)
    return branch(b, first, x, other, lambda inner, y: inner.op("TANH", [y]))


_PLAIN = "ABS ELU EXP GELU HARD_SWISH L2_NORMALIZATION LOGISTIC LOG_SOFTMAX RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 TANH"

CASES = {
    **{kind: _unary(kind) for kind in _PLAIN.split()},
    **{kind: _rounding(kind) for kind in ("CEIL", "FLOOR", "ROUND")},
    **{kind: _of_positive(kind) for kind in ("LOG", "RSQRT", "SQRT")},
    **{kind: _binary(kind) for kind in ("ADD", "MAXIMUM", "MINIMUM", "MUL", "SQUARED_DIFFERENCE", "SUB")},
    **{kind: _compare(kind) for kind in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")},
    **{kind: _equality(kind) for kind in ("EQUAL", "NOT_EQUAL")},
    **{kind: _reduce(kind) for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM")},
    **{kind: _index(kind) for kind in ("ARG_MAX", "ARG_MIN")},
    **{kind: _pool(kind) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{kind: _resize(kind) for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
    **{kind: _select(kind) for kind in ("SELECT", "SELECT_V2")},
    **dict.fromkeys(("ASSIGN_VARIABLE", "READ_VARIABLE"), running_mean),
    "BATCH_MATMUL": lambda b, x: b.op("BATCH_MATMUL", [x, other(b, x)], resized(x, -1, x.shape[-2]), adj_y=True),
    "BATCH_TO_SPACE_ND": lambda b, x: _blocks("BATCH_TO_SPACE_ND", SHAPE, [2, 2], [[0, 0]] * 2)(
        b, reshape(b, x, 4, 2, 2, 4)
    ),
    "BROADCAST_TO": lambda b, x: b.op("BROADCAST_TO", [x, resized(x, 0, 2)], resized(x, 0, 2)),
    "CONCATENATION": lambda b, x: b.op("CONCATENATION", [x, other(b, x)], resized(x, -1, 2 * x.shape[-1]), axis=-1),
    "CONV_2D": lambda b, x: b.conv(x, 4, activation=RELU),
    "DEPTHWISE_CONV_2D": lambda b, x: b.depthwise(x),
    "DEPTH_TO_SPACE": _blocks("DEPTH_TO_SPACE", (1, 8, 8, 1), block_size=2),
    "DIV": lambda b, x: b.op("DIV", [x, positive(b, other(b, x))]),
    "DYNAMIC_UPDATE_SLICE": lambda b, x: b.op(
        "DYNAMIC_UPDATE_SLICE", [x, _slice("SLICE")(b, other(b, x)), [0] * (len(x.shape) - 1) + [1]]
    ),
    "EMBEDDING_LOOKUP": lambda b, x: b.op("EMBEDDING_LOOKUP", [[2, 0], reshape(b, x, 4, -1)], (2, x.size // 4)),
    "EXPAND_DIMS": lambda b, x: b.op("EXPAND_DIMS", [x, [0]], (1, *x.shape)),
    "FILL": lambda b, x: b.op("FILL", [[1, 4], _scalar(b, x)], (1, 4)),
    "FULLY_CONNECTED": lambda b, x: b.dense(x, 8),
    "GATHER": lambda b, x: b.op("GATHER", [x, [3, 0]], resized(x, -1, 2), axis=len(x.shape) - 1),
    "GATHER_ND": lambda b, x: b.op("GATHER_ND", [x, [[0]]]),
    "IF": _if,
    "LEAKY_RELU": _unary("LEAKY_RELU", alpha=0.2),
    "LSTM": lambda b, x: lstm(b, reshape(b, x, 4, -1)),
    "MATRIX_SET_DIAG": lambda b, x: b.op("MATRIX_SET_DIAG", [x, b.weights(x.shape[:-1], 1)]),
    "MIRROR_PAD": _pad("MIRROR_PAD"),
    "PACK": lambda b, x: b.op("PACK", [x, other(b, x)], (2, *x.shape), values_count=2, axis=0),
    "PAD": _pad("PAD"),
    "PADV2": _pad("PADV2", -5.0),
    "PRELU": lambda b, x: b.op("PRELU", [x, b.rng.uniform(-0.5, 0.5, x.shape[-1:])]),
    "RANK": lambda b, x: b.op("RANK", [other(b, x)], (), "int32"),
    "REDUCE_PROD": _reduce("REDUCE_PROD", lambda b, x: b.op("ADD", [b.op("LOGISTIC", [x]), 0.5])),
    "RESHAPE": lambda b, x: reshape(b, x, 1, -1),
    "REVERSE_SEQUENCE": lambda b, x: b.op("REVERSE_SEQUENCE", [x, [3]], seq_dim=len(x.shape) - 1, batch_dim=0),
    "REVERSE_V2": lambda b, x: b.op("REVERSE_V2", [x, [len(x.shape) - 1]]),
    "SHAPE": lambda b, x: b.op("SHAPE", [other(b, x)], (len(x.shape),), "int32", out_type=2),
    "SLICE": _slice("SLICE"),
    "SOFTMAX": _unary("SOFTMAX", beta=1.0),
    "SPACE_TO_BATCH_ND": _blocks("SPACE_TO_BATCH_ND", (4, 2, 2, 4), [2, 2], [[0, 0]] * 2),
    "SPACE_TO_DEPTH": _blocks("SPACE_TO_DEPTH", (1, 2, 2, 16), block_size=2),
    "SPARSE_TO_DENSE": lambda b, x: b.op(
        "SPARSE_TO_DENSE", [np.arange(x.size) * 2, [2 * x.size], reshape(b, x, -1), 0.5], (2 * x.size,)
    ),
    "SPLIT": _halves("SPLIT", lambda x: [len(x.shape) - 1, x]),
    "SPLIT_V": _halves("SPLIT_V", lambda x: [x, [x.shape[-1] // 2] * 2, len(x.shape) - 1]),
    "SQUEEZE": lambda b, x: b.op("SQUEEZE", [x], x.shape[1:], squeeze_dims=np.array([0], np.int32)),
    "STRIDED_SLICE": _slice("STRIDED_SLICE", 1),
    "SVDF": svdf,
    "TILE": lambda b, x: b.op("TILE", [x, [1] * (len(x.shape) - 1) + [2]], resized(x, -1, 2 * x.shape[-1])),
    "TOPK_V2": lambda b, x: several(b, "TOPK_V2", [x, 2], [resized(x, -1, 2)] * 2, ["float32", "int32"])[0],
    "TRANSPOSE": lambda b, x: b.op("TRANSPOSE", [x, np.arange(len(x.shape))[::-1]], x.shape[::-1]),
    "TRANSPOSE_CONV": _transposed_convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda b, x: lstm(b, reshape(b, x, 1, 8, -1)),
    "UNPACK": lambda b, x: several(b, "UNPACK", [x], [x.shape[:-1]] * x.shape[-1], num=x.shape[-1], axis=-1),
    "WHILE": lambda b, x: loop(b, x, lambda inner, y: inner.op("ADD", [inner.op("TANH", [y]), y]), times=2),
}


def case_model(kind, shape=SHAPE, samples=8):
    """The model and its data."""
    b = Builder(1)
    result = CASES[kind](b, b.input("x", shape))
    for op in b.ops:
        op.version = 2 if op.kind == "BROADCAST_TO" else 1  # it has no version 1
    return model_of(b, *(result if isinstance(result, list) else [result])), b.samples(samples)
