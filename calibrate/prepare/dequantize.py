"""A model that is already quantized, or trained with FAKE_QUANT, back to the float model that it stands for."""

import numpy as np

from calibrate.rules.rule import FLOAT
from calibrate.rules.tflite import FUSING, RULES, layer_of
from qtools import dtypes
from qtools.dtypes import Array, Range
from qtools.errors import InputError
from qtools.graph import Activation, Graph, Model, Op, Quantization, Tensor
from qtools.graph.encoding import dequantized, range_of, spread
from qtools.graph.splice import bypass, reader_counts
from qtools.text import counted

_WIDE = ("int32", "int64")
_QUANTIZED_OPTIONS = ("asymmetric_quantize_inputs", "quantized_bias_type", "weights_format", "quant_spec")


def integer_interface(model: Model) -> str | None:
    """The type of the quantized inputs and outputs of a model as it was read; None if they are float."""
    ends = [t for entry in model.entry_points() for t in [*entry.inputs.values(), *entry.outputs.values()]]
    return next((t.dtype for t in ends if t.is_quantized and t.dtype in ("int8", "uint8", "int16")), None)


def dequantize_model(model: Model) -> list[str]:
    stored = {t.dtype for t in model.tensors() if _is_narrow(t)}
    fakes = sum(op.kind == "FAKE_QUANT" for op in model.ops())
    for op in model.ops():
        _check(op)
    notes = [f"Removed {counted(fakes, 'FAKE_QUANT operator')}; their ranges are measured anew."] if fakes else []
    if stored:
        inputs = [t for entry in model.entry_points() for t in entry.inputs.values() if _is_narrow(t)]
        units = "".join(
            f" Samples for {t.name!r} are read in real units, from {range_of(t)[0]:.3g} to {range_of(t)[1]:.3g}."
            for t in inputs[:1]
        )
        notes.append(
            f"The model is already quantized ({', '.join(sorted(stored))}): recalibrating it from its stored weights. "
            f"Figures compare with those weights run in float.{units}"
        )
    for graph in model.graphs if notes else []:
        _dequantize(graph)
    return notes


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.dtype not in _WIDE


def _check(op: Op) -> None:
    for tensor in [*op.operands, *op.outputs]:
        if not (encoding := tensor.quantization):
            continue
        if encoding.extra.get("details") is not None and "int" in tensor.dtype and not encoding.block:
            fault = f"{tensor.name!r} is quantized in a custom way"
        elif _is_narrow(tensor) and op.options.get("weights_format"):
            fault = f"the weights of {op.outputs[0].name!r} are shuffled"
        elif (
            _is_narrow(tensor)
            and op.kind in ("CAST", "BITCAST")
            and (encoding.scale[0], *encoding.zero_point) != (1, 0)
        ):
            fault = f"{op.kind} uses the raw integers of {tensor.name!r}"
        elif tensor.is_quantized and not encoding.block and encoding.scale.size not in (1, *tensor.shape):
            fault = f"the scales of {tensor.name!r} do not fit its shape"
        else:
            continue
        raise InputError(f"The model is already quantized and cannot be turned back: {fault}. Give the float model.")


def _dequantize(graph: Graph) -> None:
    producers, readers = graph.producers(), reader_counts(graph)
    identities: dict[Op, Tensor] = {}
    real: dict[Tensor, Array] = {}
    touched = [op for op in graph.ops if op.kind == "FAKE_QUANT" or any(map(_is_narrow, [*op.operands, *op.outputs]))]
    for op in touched:
        real |= _real_constants(op)
        if op.kind not in ("QUANTIZE", "DEQUANTIZE", "FAKE_QUANT"):
            if op.kind in FUSING and not op.activation and _is_narrow(op.outputs[0]):
                op.options["fused_activation_function"] = _implied_activation(range_of(op.outputs[0]))
            continue
        source, result = op.input(0), op.outputs[0]
        identities[op] = source
        if op.kind == "DEQUANTIZE" or _is_narrow(source):
            continue
        span = range_of(result) if op.kind == "QUANTIZE" else (op.options.get("min", 0), op.options.get("max", 0))
        if source.is_constant and source.dtype == FLOAT:  # training saw the rounded weights
            identities[op] = Tensor.constant(source.name, _rounded(op, source.values))
        elif (maker := producers.get(source)) and maker.kind in FUSING and (clamp := _implied_activation(span)):
            if readers[source] == 1 and not maker.activation:
                maker.options["fused_activation_function"] = clamp
            elif maker.activation != clamp:
                op.kind, op.options, op.options_type = Activation(clamp).name, {}, None
                del identities[op]
    for tensor in graph.tensors():
        if tensor in real:
            tensor.dtype, tensor.data = FLOAT, dtypes.encode(real[tensor], FLOAT)
        elif _is_narrow(tensor) and not tensor.is_constant:
            tensor.dtype = FLOAT
        tensor.quantization = None
    for op in touched:
        op.options = {key: value for key, value in op.options.items() if key not in _QUANTIZED_OPTIONS}
        op.intermediates, op.version = [], _float_version(op)
        if op.kind == "CAST":
            op.options = {}
    bypass(graph, identities)


def _real_constants(op: Op) -> dict[Tensor, Array]:
    """Wide integers are real values only as biases: old converters left scales on shapes and indices too."""
    layer = layer_of(op)
    has_biases = bool(layer) or op.kind.endswith(("LSTM", "SVDF", "RNN", "DEQUANTIZE"))
    real = {}
    for index, tensor in enumerate(op.inputs):
        if not (tensor and tensor.is_constant):
            continue
        values, encoding = tensor.values, tensor.quantization if tensor.is_quantized else None
        if layer and tensor.dtype in _WIDE:
            data, weights = op.input(layer.data).quantization, op.input(layer.weights).quantization
            is_bias = index == layer.bias
            # The kernels assume this scale, whatever the file says.
            encoding = Quantization.of(data.scale * weights.scale) if is_bias and data and weights else None
        if not encoding or (tensor.dtype in _WIDE and not has_biases):
            continue
        is_hybrid = op.kind != "DEQUANTIZE" and has_biases and op.outputs[0].dtype == FLOAT
        if is_hybrid and tensor.dtype == "uint8" and not encoding.zero_point.any():
            values = values.view(np.int8)  # the first hybrid models stored int8 under this type
        real[tensor] = dequantized(values, encoding)
    return real


def _rounded(op: Op, values: Array) -> Array:
    result = op.outputs[0]
    if op.kind == "QUANTIZE" and result.quantization:
        (least, most), (scale, zero) = dtypes.integer_limits(result.dtype), spread(result.quantization, values.shape)
    else:
        least, most = int(op.options.get("narrow_range", 0)), 2 ** op.options.get("num_bits", 8) - 1
        low, high = np.array([op.options.get("min", 0), op.options.get("max", 0)], np.float32)  # as in the kernel
        scale = np.asarray((high - low) / np.float32(max(most - least, 1)) or 1)
        zero = np.clip(np.floor(float(least - low / scale) + 0.5), least, most)
    return np.asarray(np.clip(np.rint(values / scale), least - zero, most - zero) * scale)


def _implied_activation(span: Range) -> int:
    """Converters drop a ReLU whose work the integer range already does."""
    low, high = span
    if low == 0:
        return Activation.RELU6 if abs(high - 6) < 0.03 else Activation.RELU
    return Activation.RELU_N1_TO_1 if abs(low + 1) < 0.01 and abs(high - 1) < 0.01 else Activation.NONE


def _float_version(op: Op) -> int:
    """The version that the operator's options and rank need by themselves."""
    options = op.options
    if op.kind == "DEPTHWISE_CONV_2D":
        return 2 if max(options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)) > 1 else 1
    if layer_of(op):
        return RULES[op.kind].special_version(op)
    special = ("half_pixel_centers", "align_corners", "batch_dims", "ellipsis_mask", "new_axis_mask", "offset")
    if any(options.get(key) for key in special) or any(len(tensor.shape) > 4 for tensor in op.operands):
        return op.version
    return 2 if op.kind == "BROADCAST_TO" else 1
