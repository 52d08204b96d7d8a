"""A QDQ model, from a quantizer or from training, back to the float model that it stands for."""

from calibrate.dialects.onnx.fusing import respell_copies
from calibrate.rules.rule import FLOAT
from qtools.errors import InputError
from qtools.formats.onnx.stored import stored_weights
from qtools.graph import Model, Op, Tensor
from qtools.graph.encoding import range_of, real_values
from qtools.graph.splice import bypass

_INTEGER_KINDS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantize",
    "QLinear",
    "QGemm",
    "ConvInteger",
    "MatMulInt",
)
_NEVER_NEGATIVE = ("Relu", "Clip", "Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Abs", "Exp", "Sqrt")
_MAY_CHANGE_SIGN = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Neg", "Log")


def dequantize(model: Model) -> list[str]:
    """In place; returns notes. Constants behind a conversion of their own are left for folding."""
    graph = model.graphs[0]
    known = {tensor for tensor in graph.tensors() if tensor.is_constant}
    for op in graph.ops:
        known.update(op.outputs if known.issuperset(op.operands) else ())
    live = [op for op in graph.ops if not known.issuperset(op.operands)]
    kinds = sorted({op.label for op in live if op.extra.get("op_type", op.kind).startswith(_INTEGER_KINDS)})
    if kinds := kinds or ["MatMulInteger"] * any(map(_rounds_whole_input, live)):
        raise InputError(
            f"The model is already quantized and cannot be turned back: it uses {', '.join(kinds)}. "
            "Give the float model that it was made from."
        )
    producers = graph.producers()
    stored = {t for op in live for t in [*op.operands, *op.outputs] if t.is_quantized}
    if not stored:
        return []
    clamped = {t for t in stored - known if t in producers and _implies_clamp(t, producers)}
    weights, is_live = stored & known, set(live)
    ops: list[Op] = []
    for op in graph.ops:
        if op in is_live:  # a constant is read through a conversion, which folding then removes
            if own := stored_weights(op):
                op.inputs[op.inputs.index(own)] = Tensor.constant(own.name, real_values(own))
            ops += [_expand(op, index) for index, tensor in enumerate(op.inputs) if tensor in weights]
        ops += [op, *(_clamp(op, index) for index, tensor in enumerate(op.outputs) if tensor in clamped)]
    graph.ops = ops
    for tensor in stored - known:
        tensor.dtype, tensor.quantization = FLOAT, None
    bypass(graph, {op: op.input(0) for op in live if op.kind in ("QUANTIZE", "DEQUANTIZE")})
    respell_copies(graph)
    if stored <= known and not any(t.quantization and t.quantization.block for t in stored):
        return []
    return [
        "The model is already quantized: recalibrating it from its stored weights. "
        "Figures compare with those weights run in float."
    ]


def _rounds_whole_input(op: Op) -> bool:
    weights = stored_weights(op) if op.kind == "Gemm" else None
    return bool(weights and weights.quantization and not weights.quantization.block)


def _implies_clamp(tensor: Tensor, producers: dict[Tensor, Op]) -> bool:
    """Quantizers drop a Relu whose work the integer range already does."""
    op: Op | None = producers[tensor]
    if op and op.kind == "QUANTIZE" and not op.input(0).is_quantized:
        op = producers.get(op.input(0))
    if range_of(tensor)[0] != 0 or op is None or op.kind in _NEVER_NEGATIVE:
        return False
    sources = [t for t in op.operands if t.is_quantized or (t.dtype == FLOAT and not t.is_constant)]
    return op.kind in _MAY_CHANGE_SIGN or any(range_of(source)[0] < 0 for source in sources)


def _expand(op: Op, index: int) -> Op:
    stored = op.input(index)
    op.inputs[index] = stored.like(f"{stored.name}/{FLOAT}", dtype=FLOAT, quantization=None)
    return Op("DEQUANTIZE", [stored], [op.input(index)])


def _clamp(op: Op, index: int) -> Op:
    result = op.outputs[index]
    op.outputs = list(op.outputs)
    op.outputs[index] = result.like(f"{result.name}/unclamped", dtype=FLOAT, quantization=None)
    if abs(range_of(result)[1] - 6) > 0.03:
        return Op("Relu", [op.outputs[index]], [result])
    bounds = (Tensor.constant(f"{result.name}/bound", bound) for bound in (0.0, 6.0))
    return Op("Clip", [op.outputs[index], *bounds], [result])
