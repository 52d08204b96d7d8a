"""The operator table for .tflite models on LiteRT. An operator that is not here has no usable integer kernel."""

import math
from dataclasses import replace
from typing import Any

from calibrate.rules import slopes
from calibrate.rules.layer import Layer
from calibrate.rules.rule import (
    ABORTS,
    DYNAMIC,
    INT8,
    INT16,
    REJECTED,
    SILENT,
    Floor,
    Ignores,
    Limit,
    Ratio,
    Rule,
    Scales,
    Unusable,
)
from calibrate.rules.tflite import channels, layers, recurrent
from qtools.graph import Activation, Op

INF = math.inf
_BOTH = (INT8, INT16)


def _row(int8: int | None, int16: int | None, scales: Scales = Scales.FREE, **fields: Any) -> Rule:
    """A row from its int8 and int16 operator versions; None where there is no kernel."""
    versions = {precision: version for precision, version in ((INT8, int8), (INT16, int16)) if version}
    return Rule(versions, scales, **fields)


def _moves(int8: int | None, int16: int | None, **fields: Any) -> Rule:
    return _row(int8, int16, Scales.SELECTED, **fields)


def _layer(int8: int, int16: int, layer: Any, version: Any, **fields: Any) -> Rule:
    return _row(int8, int16, layer=layer, special_version=version, refuses=layers.refuses, **_FUSING | fields)


def _clamp(int8: int, int16: int | None, low: float, high: float) -> Rule:
    return _row(int8, int16, useful_input=(low, high), clamps=True, floor=_RESCALE, channels=channels.first_input)


def _sum(int16: int, overflow: str, adds: bool = False) -> Rule:
    ratio = Ratio("max(s_in) / s_out", max, {INT8: 2**19, "uint8": 2**19, INT16: 2**14}, overflow)
    options = {INT16: {"pot_scale_int16": False}}
    return _row(
        2,
        int16,
        data=None,
        floor=_SUM,
        ratio=ratio,
        options=options,
        adds=adds,
        channels=channels.every_input,
        **_FUSING,
    )


def _rounding(offset: float) -> Rule:
    return _row(2, 3, rounds=offset, floor=_SUM, options={INT16: {"pot_scale_int16": False}})


def _reshape(**fields: Any) -> Rule:
    return _moves(1, 1, rearranges=True, reshapes=True, channels=channels.reshaped, **fields)


def _comparison(int16: int) -> Rule:
    return _row(2, int16, Scales.SHARED, data=None, input_scales={INT8: (0, 0.99), INT16: (0, 0.99)}, grid=1 / 256)


def _softmax(int16: int | None, fixed: dict[str, tuple[float, int]], **fields: Any) -> Rule:
    return _row(2, int16, fixed=fixed, input_scales=_SOFTMAX_INPUT, input_gain=_beta, **fields)


def classes(op: Op) -> int:
    return (op.input(0).shape or (1,))[-1]


def _beta(op: Op) -> float:
    return float(op.options.get("beta", 1.0))


def _terms(op: Op) -> int:
    """How many input values are added up for one output value."""
    if op.kind != "AVERAGE_POOL_2D":
        return op.input(0).size // max(op.outputs[0].size, 1)
    return int(op.options["filter_height"] * op.options["filter_width"])


def _product_version(op: Op) -> int:
    left, right, out = (float(t.quantization.scale[0]) for t in [*op.operands, *op.outputs] if t.quantization)
    return 3 if left * right >= out else 1


_FUSED = Limit("a fused activation that only clamps", lambda op: op.activation > Activation.RELU6, effect=SILENT)
_FUSING: dict[str, Any] = {"fuses": True, "limits": (_FUSED,)}
_ALWAYS, _IN_INT8 = (INT8, "uint8", INT16), (INT8,)
_NOT_FUSED = Limit("no fused activation", lambda op: bool(op.activation))
_RANK_4 = Limit("rank 4 at most", lambda op: len(op.input(0).shape) > 4)
_FEW_TERMS = Limit("at most 65,536 values in each sum", lambda op: _terms(op) > 65536, (INT16,), SILENT)
_SOFTMAX_LIMITS = (
    Limit("a positive beta", lambda op: _beta(op) <= 0),
    # Its table stops at exp(-10), so each unlikely class takes a step of probability from the likely ones.
    Limit("at most 1,024 classes to be as accurate as int8", lambda op: classes(op) > 1024, (INT16,)),
)
_SUM = Floor(
    "the output scale is at least 1/64 (int16: 2^-13) of the coarser input's",
    lambda scales, precision: max(scales) / (64 if precision == INT8 else 2**13),
)
_PRODUCT = Floor(
    "s1 * s2 / s_out is below 2^14 (int16: 1)",
    lambda scales, precision: math.prod(scales) / (2**14 if precision == INT8 else 1),
)
_DOT_PRODUCT = Floor(
    "s1 * s2 / s_out is at most 1 (int16: 2^-9)",
    lambda scales, precision: math.prod(scales) * (1 if precision == INT8 else 2**9),
)
_SQUARES = Floor("max(s_in)^2 / s_out is below 4096", lambda scales, _: max(scales) ** 2 / 4000)
_QUOTIENT = Floor("s1 / (s2 * s_out) is below 2^14", lambda scales, _: scales[0] / scales[1] / 2**14)
_RESCALE = Floor("s_in / s_out is below 128", lambda scales, _: scales[0] / 127)
_PROBABILITY = {INT8: (1 / 256, -128), INT16: (2**-15, 0)}
_SOFTMAX_INPUT = {INT8: (2**-16, 2**24), INT16: (0, 1.0)}
_SIGMOID: dict[str, Any] = {"input_scales": {INT8: (2**-20, INF), INT16: (2**-20, 5.0)}, "coarsest_int16_input": 16 / 3}

RULES: dict[str, Rule] = {
    # Weights
    "CONV_2D": _layer(3, 4, layers.convolution, layers.convolution_version, int4_weights=_BOTH, dynamic={INT8: 5}),
    "DEPTHWISE_CONV_2D": _layer(3, 5, layers.depthwise, layers.depthwise_version, int4_weights=(INT8,)),
    "FULLY_CONNECTED": _layer(
        4,
        7,
        layers.dense,
        layers.dense_version,
        int4_weights=_BOTH,
        dynamic={INT8: 12, "int4": 12, "int2": 14},
        blocks=("int4",),
        options={DYNAMIC: {"asymmetric_quantize_inputs": True}},
        limits=(replace(_FUSED, effect=REJECTED),),
    ),
    "TRANSPOSE_CONV": _layer(2, 3, layers.transposed, layers.transposed_version, data=(2,), dynamic={INT8: 3}),
    # A fixed output encoding
    "SOFTMAX": _softmax(3, _PROBABILITY, normalizes_rows=True, limits=_SOFTMAX_LIMITS, coarsest_int16_input=6.0),
    "LOG_SOFTMAX": _softmax(None, {INT8: (1 / 16, 127)}),
    "LOGISTIC": _row(2, 3, fixed=_PROBABILITY, useful_input=(-6.4, 6.4), slopes=slopes.logistic, **_SIGMOID),
    "TANH": _row(
        2, 3, fixed={INT8: (1 / 128, 0), INT16: (2**-15, 0)}, useful_input=(-3.2, 3.2), slopes=slopes.tanh, **_SIGMOID
    ),
    "L2_NORMALIZATION": _row(2, None, fixed={INT8: (1 / 128, 0)}, limits=(_RANK_4, _NOT_FUSED)),
    # Arithmetic
    "ADD": _sum(3, ABORTS, adds=True),
    "SUB": _sum(5, SILENT),
    "MUL": _row(
        2,
        4,
        data=None,
        floor=_PRODUCT,
        special_version=_product_version,
        ratio=Ratio("s1 * s2 / s_out", math.prod, {INT8: 2**15, "uint8": 2**15, INT16: 2}, SILENT),
        channels=channels.first_factor,
        slopes=slopes.product,
        **_FUSING,
    ),
    "DIV": _row(
        1,
        1,
        data=None,
        floor=_QUOTIENT,
        nonzero_input=1,
        symmetric_inputs=(1,),
        channels=channels.numerator,
        limits=(_FUSED,),
    ),
    "SQUARED_DIFFERENCE": _row(
        2,
        None,
        data=None,
        floor=_SQUARES,
        ratio=Ratio("max(s_in)^2 / s_out", lambda s: max(s) ** 2, {INT8: 4096}, ABORTS),
    ),
    "BATCH_MATMUL": _row(
        2,
        3,
        data=None,
        floor=_DOT_PRODUCT,
        symmetric_inputs=(1,),
    ),
    "PRELU": _row(
        1, 1, data=None, floor=_RESCALE, int8_inputs=(1,), channels=channels.first_input, slopes=slopes.rectifier
    ),
    "MEAN": _row(2, 3, limits=(_FEW_TERMS,), floor=_RESCALE, channels=channels.reduced),
    "SUM": _row(2, 1, limits=(_FEW_TERMS,), floor=_RESCALE, channels=channels.reduced),
    "REDUCE_PROD": _row(2, 2),
    # Functions of one value
    "RELU": _clamp(2, 3, 0, INF),
    "RELU6": _clamp(2, 3, 0, 6),
    "RELU_N1_TO_1": _clamp(1, None, -1, 1),
    "RELU_0_TO_1": _clamp(1, None, 0, 1),
    "LEAKY_RELU": _row(1, 2, floor=_RESCALE, slopes=slopes.rectifier, channels=channels.first_input),
    "HARD_SWISH": _row(
        1,
        None,
        floor=_RESCALE,
        useful_input=(-3, INF),
        slopes=slopes.hard_swish,
        ratio=Ratio("s_in / s_out", max, {INT8: 128, "uint8": 128}, REJECTED),
    ),
    "ELU": _row(1, None, useful_input=(-6.4, INF), slopes=slopes.rectifier),
    "GELU": _row(2, 1, useful_input=(-3.6, INF), slopes=slopes.rectifier),
    "ABS": _row(2, 3, floor=_RESCALE, channels=channels.first_input),
    "EXP": _row(2, 2),
    "LOG": _row(2, 2, nonzero_input=0, nonnegative_input=0),
    "SQRT": _row(2, 2, nonnegative_input=0),
    "RSQRT": _row(2, 3, nonzero_input=0, nonnegative_input=0),
    # To whole numbers. Just under a half, so that a whole number stays as it is.
    "ROUND": _rounding(0.0),
    "FLOOR": _rounding(-0.495),
    "CEIL": _rounding(0.495),
    # Real values in, indices or truth values out
    "ARG_MAX": _row(2, None),
    "ARG_MIN": _row(2, None),
    "EQUAL": _comparison(5),
    "NOT_EQUAL": _comparison(4),
    "GREATER": _comparison(1),
    "GREATER_EQUAL": _comparison(3),
    "LESS": _comparison(3),
    "LESS_EQUAL": _comparison(1),
    "SHAPE": _row(1, 1, Scales.IGNORED),
    "RANK": _row(1, 1, Scales.IGNORED),
    # One encoding throughout
    "AVERAGE_POOL_2D": _row(2, 3, Scales.SHARED, limits=(_FEW_TERMS,), channels=channels.first_input),
    "RESIZE_BILINEAR": _row(2, 4, Scales.SHARED, channels=channels.first_input, checks_sharing=_IN_INT8),
    "BATCH_TO_SPACE_ND": _moves(2, 4, channels=channels.first_input, checks_sharing=_ALWAYS),
    "BROADCAST_TO": _moves(3, 3, channels=channels.first_input),
    "CONCATENATION": _moves(2, 3, data=None, joins=True, channels=channels.concatenated, checks_sharing=_IN_INT8),
    "DEPTH_TO_SPACE": _moves(1, None, highest_reference_version=1, checks_sharing=_IN_INT8),  # upstream says 2
    "DYNAMIC_UPDATE_SLICE": _moves(1, 4, data=(0, 1)),
    "EMBEDDING_LOOKUP": _moves(
        1, 1, data=(1,), looks_up=True, dynamic={INT8: 4, "int4": 4, "int2": 5}, blocks=("int4",)
    ),
    "EXPAND_DIMS": _reshape(checks_sharing=_ALWAYS),
    "FILL": _moves(3, 3, data=(1,), checks_sharing=_ALWAYS),
    "GATHER": _moves(2, 4, looks_up=True),
    "GATHER_ND": _moves(1, 3),
    "MATRIX_SET_DIAG": _moves(1, 1, data=None),
    "MAXIMUM": _moves(2, 4, data=None, bounds=True, channels=channels.every_input),
    "MAX_POOL_2D": _moves(2, 3, channels=channels.first_input, checks_sharing=_IN_INT8),
    "MINIMUM": _moves(2, 4, data=None, bounds=True, channels=channels.every_input),
    "MIRROR_PAD": _moves(2, 3, checks_sharing=_ALWAYS),
    "PACK": _moves(2, 3, data=None, joins=True, checks_sharing=_ALWAYS),
    "PAD": _moves(2, 3, channels=channels.padded, checks_sharing=_IN_INT8),
    "PADV2": _moves(2, 3, data=(0, 2), channels=channels.padded, checks_sharing=_IN_INT8),
    "REDUCE_MAX": _moves(2, 3, channels=channels.reduced, checks_sharing=_ALWAYS),
    "REDUCE_MIN": _moves(2, 3, channels=channels.reduced, checks_sharing=_ALWAYS),
    "RESHAPE": _reshape(),
    "RESIZE_NEAREST_NEIGHBOR": _moves(2, 4, channels=channels.first_input),
    "REVERSE_SEQUENCE": _moves(None, 1),
    "REVERSE_V2": _moves(3, 1),
    "SELECT": _moves(1, 1, data=(1, 2)),
    "SELECT_V2": _moves(1, 1, data=(1, 2)),
    "SLICE": _moves(2, 4, checks_sharing=_IN_INT8),
    "SPACE_TO_BATCH_ND": _moves(2, 4, channels=channels.first_input, checks_sharing=_ALWAYS),
    "SPACE_TO_DEPTH": _moves(2, None, checks_sharing=_IN_INT8),
    "SPARSE_TO_DENSE": _moves(3, None, data=(2, 3)),
    "SPLIT": _moves(2, 4, data=(1,), checks_sharing=_IN_INT8),
    "SPLIT_V": _moves(2, 1),
    "SQUEEZE": _reshape(),
    "STRIDED_SLICE": _moves(2, 1, highest_reference_version=4, checks_sharing=_IN_INT8),
    "TILE": _moves(2, 1, highest_reference_version=2),  # upstream says 3
    "TOPK_V2": _moves(2, 3),
    "TRANSPOSE": _moves(2, 5, rearranges=True, channels=channels.transposed, checks_sharing=_IN_INT8),
    "UNPACK": _moves(2, 4, checks_sharing=_ALWAYS),
    # State and control flow
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _row(
        1, None, recurrent=True, limits=recurrent.LSTM_LIMITS, highest_reference_version=3
    ),
    "LSTM": _row(1, None, recurrent=True, limits=recurrent.LSTM_LIMITS),
    "SVDF": _row(3, None, recurrent=True, limits=recurrent.SVDF_LIMITS),
    "ASSIGN_VARIABLE": _row(1, 1, Scales.COPIED, data=(1,), checks_sharing=_IN_INT8),
    "READ_VARIABLE": _row(1, 1, Scales.COPIED, data=(), checks_sharing=_IN_INT8),
    "IF": _row(1, 1, Scales.COPIED, data=None),
    "WHILE": _row(1, 1, Scales.COPIED, data=None),
}

# What is in neither table is left to the real runtime.
UNUSABLE: dict[str, Unusable] = {
    **dict.fromkeys(("SQUARE", "POW", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "SIGN"), Unusable()),
    **dict.fromkeys(("L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "CONV_3D"), Unusable()),
    **dict.fromkeys(("FLOOR_DIV", "FLOOR_MOD"), Unusable(SILENT, Ignores.ENCODING)),
    **dict.fromkeys(("SCATTER_ND", "MATRIX_DIAG"), Unusable(SILENT, Ignores.ZERO_POINT)),
    **dict.fromkeys(("ADD_N", "CUMSUM", "ZEROS_LIKE"), Unusable(REJECTED, Ignores.ZERO_POINT)),
    "NEG": Unusable(SILENT, Ignores.RESCALING),
}

RESHAPES = frozenset(kind for kind, rule in RULES.items() if rule.reshapes)
FUSING = frozenset(kind for kind, rule in RULES.items() if rule.fuses)


def layer_of(op: Op) -> Layer | None:
    """Where a layer has its operands, whatever their types."""
    rule = RULES.get(op.kind)
    return rule.layer(op) if rule and rule.layer else None
