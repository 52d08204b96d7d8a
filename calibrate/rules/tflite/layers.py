"""The four .tflite operators with weights: their layouts, and the options that change their version."""

from calibrate.rules.layer import Layer, Window
from qtools.graph import SAME, Op


def convolution(op: Op) -> Layer:
    groups = max(op.input(0).shape[-1] // max(op.input(1).shape[3], 1), 1) if op.input(0).shape else 1
    return Layer(0, 1, 2, out_axis=0, in_axis=3, groups=groups, window=_window(op), needs_bias=True)


def depthwise(op: Op) -> Layer:
    groups = op.input(0).shape[-1] if op.input(0).shape else 1
    return Layer(0, 1, 2, out_axis=3, in_axis=0, groups=groups, window=_window(op), needs_bias=True)


def transposed(op: Op) -> Layer:
    return Layer(2, 1, 3, out_axis=0, in_axis=3, window=_window(op, transposed=True))


def dense(op: Op) -> Layer:
    return Layer(0, 1, 2, out_axis=0, in_axis=1)


def refuses(op: Op) -> str | None:
    weights, bias = op.input(1), op.optional_input(3 if op.kind == "TRANSPOSE_CONV" else 2)
    if weights.dtype != "float32" or len(weights.shape) != (2 if op.kind == "FULLY_CONNECTED" else 4):
        return "its weights are not a float32 tensor of the usual rank"
    if bias and not bias.is_constant:
        return "its bias is computed at run time"
    if not weights.is_constant and op.kind != "FULLY_CONNECTED":
        return "its weights are computed at run time"
    return None


def convolution_version(op: Op) -> int:
    return 7 if op.input(1).dtype == "int4" else 6 if convolution(op).groups > 1 else 1


def depthwise_version(op: Op) -> int:
    """Upstream says 7 for int4, which the reference kernels of LiteRT 2.3 refuse."""
    return 6 if op.input(1).dtype == "int4" else 1


def transposed_version(op: Op) -> int:
    return 4 if op.activation else 3 if op.optional_input(3) else 1


def dense_version(op: Op) -> int:
    if op.input(1).dtype == "int4":
        return 13 if op.input(0).dtype == "int16" else 10
    return 6 if len(op.inputs) == 2 else 5 if op.options.get("keep_num_dims") else 1


def _window(op: Op, transposed: bool = False) -> Window:
    options = op.options
    return Window(
        (options.get("stride_h", 1), options.get("stride_w", 1)),
        (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)),
        None if options.get("padding", SAME) == SAME else (0, 0),
        transposed,
    )
