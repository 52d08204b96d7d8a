"""QDQ nodes -> integer tensors that carry their encoding, and operators that read and make them directly.

Nodes that say more than that (blocks, computed scales, two encodings of one tensor) stay as they are.
"""

from qtools.formats.onnx.shapes import UNKNOWN
from qtools.graph import Graph, Op, Quantization, Tensor

_STORED_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")
_REAL_TYPES = ("float32", UNKNOWN)
MAY_END_IN_FLOAT = ("Gemm", "MatMul")  # their integer kernels can leave the sum unrounded


def lift(graph: Graph) -> None:
    """In place."""
    producers, consumers = graph.producers(), graph.consumers()
    for tensor, readers in consumers.items():
        if tensor.dtype in _STORED_TYPES:
            _attach_encoding(tensor, producers.get(tensor), readers)
    sources = {op.outputs[0]: op.input(0) for op in graph.ops if op.kind == "DEQUANTIZE"}
    absorbed: set[Op] = set()
    for op in graph.ops:
        reals = [tensor for tensor in op.operands if tensor.dtype in _REAL_TYPES]
        if op in absorbed or op.extra.get("captures") or not any(tensor in sources for tensor in reals):
            continue
        has_float_weights = op.kind in ("Conv", "ConvTranspose", *MAY_END_IN_FLOAT)
        if any(tensor not in sources and (has_float_weights or not tensor.is_constant) for tensor in reals):
            continue
        results = [tensor for tensor in op.outputs if tensor.dtype in _REAL_TYPES]
        rounders = {t: consumers[t][0] for t in results if _is_only_rounded(t, consumers[t], graph)}
        if len(rounders) < len(results) and op.kind not in MAY_END_IN_FLOAT:
            continue
        op.inputs = [tensor and sources.get(tensor, tensor) for tensor in op.inputs]
        op.outputs = [rounders[tensor].outputs[0] if tensor in rounders else tensor for tensor in op.outputs]
        absorbed.update(rounders.values())
        for tensor, rounder in rounders.items():
            if rounder.outputs[0] not in graph.outputs:
                rounder.outputs[0].name = tensor.name
    read = {*graph.outputs, *(tensor for op in graph.ops if op not in absorbed for tensor in op.operands)}
    graph.ops = [op for op in graph.ops if op not in absorbed and (op.kind != "DEQUANTIZE" or op.outputs[0] in read)]


def _is_only_rounded(tensor: Tensor, readers: list[Op], graph: Graph) -> bool:
    return [op.kind for op in readers] == ["QUANTIZE"] and tensor not in graph.outputs


def _attach_encoding(tensor: Tensor, producer: Op | None, readers: list[Op]) -> None:
    readers = [op for op in readers if op.kind != "Shape"]
    if any(op.kind != "DequantizeLinear" or op.optional_input(0) is not tensor for op in readers):
        return
    if producer and producer.kind != "QuantizeLinear":
        return
    nodes = [producer, *readers] if producer else readers
    encodings = [_encoding(op, tensor) for op in nodes]
    if len({e and (e.scale.tobytes(), e.zero_point.tobytes(), e.axis) for e in encodings}) == 1 and encodings[0]:
        tensor.quantization = encodings[0]
        for op in nodes:
            op.kind, op.inputs, op.options = "QUANTIZE" if op is producer else "DEQUANTIZE", op.inputs[:1], {}


def _encoding(op: Op, stored: Tensor) -> Quantization | None:
    scale, zero_point = op.optional_input(1), op.optional_input(2)
    if not (op.optional_input(0) and len(op.outputs) == 1 and scale and scale.is_constant and scale.size):
        return None
    if scale.dtype != "float32" or len(scale.shape) > 1 or op.options.get("block_size"):
        return None
    if any(tensor.dtype not in (*_REAL_TYPES, stored.dtype) for tensor in [op.input(0), *op.outputs]):
        return None
    if zero_point and not (
        zero_point.is_constant and (zero_point.size, zero_point.dtype) == (scale.size, stored.dtype)
    ):
        return None
    axis = op.options.get("axis", 1) if scale.size > 1 else 0
    if not isinstance(axis, int):
        return None
    axis += len(stored.shape) if axis < 0 else 0
    return Quantization.of(scale.values, zero_point.values.ravel() if zero_point else 0, axis)
