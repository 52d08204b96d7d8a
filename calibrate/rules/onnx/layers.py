"""The ONNX operators with weights: their layouts, and the cases that stay float."""

from calibrate.rules.layer import Layer, Window
from qtools.graph import Op


def convolution(op: Op) -> Layer:
    groups = op.options.get("group", 1)
    return Layer(0, 1, 2, out_axis=0, in_axis=1, groups=groups, window=_window(op), channel_axis=1)


def transposed(op: Op) -> Layer:
    return Layer(0, 1, 2, out_axis=1, in_axis=0, window=_window(op, transposed=True), channel_axis=1)


def dense(op: Op) -> Layer:
    in_axis = int(bool(op.options.get("transB")))
    return Layer(0, 1, 2, out_axis=1 - in_axis, in_axis=in_axis)


def is_not_depthwise(op: Op) -> bool:
    channels, per_group = op.input(1).shape[:2]
    return not (per_group == 1 < channels == op.options.get("group", 1))


def refuses_convolution(op: Op) -> str | None:
    if op.options.get("auto_pad") == "SAME_LOWER":
        return "its SAME_LOWER padding depends on a size that is not known"
    return _refuses_constants(op, op.input(1).shape[:1])


def refuses_transposed(op: Op) -> str | None:
    if op.options.get("group", 1) > 1:
        return "its groups would have to share their weight scales"
    if "output_shape" in op.options or op.options.get("auto_pad", "").startswith("SAME"):
        return "its padding is not given in `pads`"
    return _refuses_constants(op, op.input(1).shape[1:2])


def refuses_dense(op: Op) -> str | None:
    if op.options.get("transA") or op.options.get("alpha", 1) != 1 or op.options.get("beta", 1) != 1:
        return "it transposes or scales its input"
    return _refuses_constants(op, op.input(1).shape[dense(op).out_axis :][:1])


def _refuses_constants(op: Op, channels: tuple[int, ...]) -> str | None:
    weights, bias = op.input(1), op.optional_input(2)
    if not weights.is_constant or (bias and not bias.is_constant):
        return "its weights or its bias are computed at run time"
    if weights.dtype != "float32" or len(weights.shape) < 2 or not weights.size:
        return "its weights are not a float32 matrix or kernel"
    return "its bias is not one value for each channel" if bias and bias.shape != channels else None


def _window(op: Op, transposed: bool = False) -> Window:
    ones = [1] * (len(op.input(1).shape) - 2)
    pads = tuple(op.options.get("pads", [0] * len(ones))[: len(ones)])
    strides, dilations = (tuple(op.options.get(key, ones)) for key in ("strides", "dilations"))
    return Window(strides, dilations, None if op.options.get("auto_pad") == "SAME_UPPER" else pads, transposed)
