"""The operator table for ONNX: the operators whose QDQ form ONNX Runtime runs on integers."""

from typing import Any

from calibrate.rules import slopes
from calibrate.rules.onnx import channels, layers
from calibrate.rules.onnx.packing import packs
from calibrate.rules.rule import BLOCKS, DYNAMIC, INT8, FloatKernels, Rule, Scales, Table
from qtools.formats.onnx.stored import AT_LOAD, PER_ROW
from qtools.graph import Op

STAYS_FLOAT = "stays_float"  # in `Op.extra`: why an operator that has an integer kernel is better off without
OUTLIER_CHANNELS = "it holds the few loudest channels of a layer"  # a node's doc_string, so that a file keeps it


def _row(scales: Scales = Scales.FREE, refuses: Any = lambda op: None, **fields: Any) -> Rule:
    return Rule({INT8: 1}, scales, refuses=lambda op: op.extra.get(STAYS_FLOAT) or refuses(op), **fields)


def _moves(**fields: Any) -> Rule:
    return _row(Scales.SELECTED, **fields)


def _refuses_resize(op: Op) -> str | None:
    plain = op.options.get("mode", "nearest") == "nearest" and "extrapolation_value" not in op.options
    return None if plain else "only nearest-neighbour resizing has an integer kernel"


def _refuses_max_pool(op: Op) -> str | None:
    return "its integer kernel gives no indices" if len(op.outputs) > 1 else None


def _refuses_average_pool(op: Op) -> str | None:
    is_plain = "dilations" not in op.options and not op.options.get("ceil_mode")
    return None if is_plain else "its integer kernel takes no dilations and no ceil_mode"


_PROBABILITY = {INT8: (1 / 256, -128)}
_NARROW = ("int4", "int2")
_STORED = dict.fromkeys((INT8, *_NARROW), 1)
_INT8_SUMS = 4  # an accuracy_level of MatMulNBits

RULES: dict[str, Rule] = {
    # Weights. A MatMul with a constant matrix has become a Gemm by now.
    "Conv": _row(layer=layers.convolution, refuses=layers.refuses_convolution, adds_pairs=layers.is_not_depthwise),
    "ConvTranspose": _row(layer=layers.transposed, refuses=layers.refuses_transposed),
    "Gemm": _row(
        layer=layers.dense,
        refuses=layers.refuses_dense,
        adds_pairs=lambda op: True,
        dynamic=_STORED,
        blocks=_NARROW,
        weight_only=_NARROW,
        options={DYNAMIC: {"accuracy_level": _INT8_SUMS}, BLOCKS: {"transB": 1}},
    ),
    # Arithmetic
    "MatMul": _row(data=None, refuses=lambda op: OUTLIER_CHANNELS if op.extra.get("doc") == OUTLIER_CHANNELS else None),
    "Add": _row(data=None, adds=True, channels=channels.every_input),
    "Mul": _row(data=None, channels=channels.one_factor, slopes=slopes.product),
    "AveragePool": _row(refuses=_refuses_average_pool, channels=channels.first_input),
    "GlobalAveragePool": _row(channels=channels.first_input),
    "LeakyRelu": _row(slopes=slopes.rectifier, channels=channels.first_input),
    "Sigmoid": _row(useful_input=(-6.4, 6.4), slopes=slopes.logistic),
    "Softmax": _row(fixed=_PROBABILITY, normalizes_rows=True),
    # Real values in, indices out
    "ArgMax": _row(),
    "Shape": _row(Scales.IGNORED),
    # One encoding throughout
    "Concat": _moves(data=None, joins=True, channels=channels.concatenated),
    "DepthToSpace": _moves(),
    "Expand": _moves(),
    "Flatten": _moves(channels=channels.flattened),
    "Gather": _moves(looks_up=True, dynamic=_STORED, blocks=_NARROW),
    "MaxPool": _moves(refuses=_refuses_max_pool, channels=channels.first_input),
    "Reshape": _moves(channels=channels.flattened),
    "Resize": _moves(refuses=_refuses_resize, channels=channels.first_input),
    "Slice": _moves(),
    "Split": _moves(),
    "Squeeze": _moves(channels=channels.flattened),
    "Tile": _moves(),
    "Transpose": _moves(channels=channels.transposed),
    "Unsqueeze": _moves(),
}

TABLE = Table(
    "ONNX Runtime",
    f"{__name__}:TABLE",
    RULES,
    packs=packs,
    channel_axis=channels.channel_axis,
    conversions=frozenset({"Cast", "QUANTIZE", "DEQUANTIZE"}),
    dequantizes_blocks=True,
    float_kernels=FloatKernels(
        "Mul",
        "Add",
        affine_norms=("LayerNormalization", "RMSNormalization"),
        expansion={AT_LOAD: 1},
        block_sizes=(32, 64, 128, 256),
        small_table=1 / 32,
        per_row=PER_ROW,
    ),
)
