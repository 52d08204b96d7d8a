"""The nodes that `spelling` writes, or that ONNX Runtime's own quantizers do -> one operator on stored weights.

Any other use of such nodes stays as it is.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qtools.formats.onnx.stored import AT_LOAD, CONTRIB, PER_ROW, other_sign
from qtools.graph import Graph, Op, Quantization, Tensor

_BYTES = ("int8", "uint8")
_NARROW = {2: "int2", 4: "int4", 8: "int8"}
_NEGLIGIBLE = 1e-20


class _NoMatchError(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _NoMatchError


def match_stored_weights(graph: Graph) -> None:
    """In place."""
    matcher = _Matcher(graph)
    patterns = {
        "MatMulInteger": matcher.dynamic,
        f"{CONTRIB}.MatMulNBits": matcher.in_blocks,
        f"{CONTRIB}.GatherBlockQuantized": matcher.rows_in_blocks,
        "Gather": matcher.rows,
        "Cast": matcher.expanded,
    }
    found: dict[Tensor, Op] = {}  # by its result
    for op in (op for op in graph.ops if op.label in patterns and len(op.outputs) == 1):
        try:
            new = patterns[op.label](op)
        except _NoMatchError:
            continue
        found[new.outputs[0]] = replace(new, extra=new.extra | {"name": op.extra.get("name")})
    if not found:
        return
    # What only the matched nodes read goes with them. What was never read stays, as in any other file.
    unread = {op for op in graph.ops if not any(matcher.readers[tensor] for tensor in op.outputs)}
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if op in unread or needed.intersection(op.outputs):
            kept.append(found.get(op.outputs[0], op) if op.outputs else op)
            needed.update(kept[-1].operands)
    graph.ops = kept[::-1]


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.producers, self.readers, self.outputs = graph.producers(), graph.consumers(), set(graph.outputs)
        self.weights: dict[tuple[Tensor, tuple[int, ...], int, bytes, bytes], Tensor] = {}

    def dynamic(self, op: Op) -> Op:
        _need(len(op.operands) == len(op.inputs) > 2)
        rounding = self.maker(op.input(0), "DynamicQuantizeLinear", 1)
        _need(rounding.outputs[::2] == op.inputs[:3:2])
        result, scale = self.after(self.as_float(op.outputs[0]), "Mul")
        factors = [t for t in self.maker(scale, "Mul", 2).operands if t is not rounding.outputs[1]]
        matrix, options = op.input(1), {}
        if not matrix.is_constant:
            transposing = self.maker(matrix, "Transpose", 1)
            _need(transposing.options.get("perm", [1, 0]) == [1, 0])
            matrix, options = transposing.input(0), {"transB": 1}
        _need(len(factors) == 1 and len(matrix.shape) == 2 and len(factors[0].shape) < 2)
        weights = self.by_channel(matrix, factors[0], op.optional_input(3), 0 if options else 1)
        source = rounding.input(0)
        try:
            source, result = self.around_rows(source, result)
            options[PER_ROW] = 1
        except _NoMatchError:
            pass
        return self.layer(source, weights, None, result, options)

    def around_rows(self, divided: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
        source, sizes = self.maker(divided, "Div", 2).operands
        result, factor = self.after(product, "Mul")
        peaks, floor = self.maker(sizes, "Max", 2).operands
        _need(factor is sizes and floor.is_constant and not floor.shape and 0 < floor.values < _NEGLIGIBLE)
        reduction = self.maker(peaks, "ReduceMax")
        axes = reduction.optional_input(1)
        _need((axes.values.tolist() if axes and axes.is_constant else reduction.options.get("axes")) == [-1])
        _need(reduction.options.get("keepdims", 1) and self.maker(reduction.input(0), "Abs", 1).input(0) is source)
        return source, result

    def in_blocks(self, op: Op) -> Op:
        _need(all(op.inputs[:3]) and len(op.inputs) > 2 and not any(op.inputs[3:5]) and op.input(0).dtype == "float32")
        _need(set(op.options) <= {"K", "N", "bits", "block_size", "accuracy_level"})
        weights = self.unpacked(op, op.input(1), op.options.get("N", 0), op.options.get("K", 0))
        options = {"transB": 1, "accuracy_level": op.options.get("accuracy_level", 0)}
        return self.layer(op.input(0), weights, op.optional_input(5), op.outputs[0], options)

    def rows_in_blocks(self, op: Op) -> Op:
        _need(len(op.operands) == 3 == len(op.inputs) and len(op.input(0).shape) == 2)
        _need(not op.options.get("gather_axis") and op.options.get("quantize_axis", 1) in (1, -1))
        _need(op.options.get("bits", 4) in _NARROW)
        rows, width = op.input(0).shape
        table = self.unpacked(op, op.input(0), rows, width * 8 // op.options.get("bits", 4))
        return Op("Gather", [table, op.input(1)], [_float(op.outputs[0])])

    def rows(self, op: Op) -> Op:
        _need(len(op.operands) == 2 and not op.options.get("axis") and len(op.input(0).shape) == 2)
        readers = self.readers[op.outputs[0]]
        if [reader.kind for reader in readers] == ["DequantizeLinear"]:
            result, scale, zero_point = readers[0].outputs[0], *map(readers[0].optional_input, (1, 2))
            _need(scale and scale.size == 1 and op.outputs[0] not in self.outputs)
        else:
            result, scale, zero_point = self.scaled(self.as_float(op.outputs[0]))
            _need(not zero_point or not zero_point.shape)
            if not scale.is_constant:
                picking = self.maker(scale, "Gather", 2)
                _need(picking.input(1) is op.input(1) and not picking.options.get("axis"))
                scale = picking.input(0)
                _need(scale.shape == (op.input(0).shape[0], 1))
            else:
                _need(not scale.shape)
        assert scale
        return Op("Gather", [self.by_channel(op.input(0), scale, zero_point, 0), op.input(1)], [result])

    def expanded(self, op: Op) -> Op:
        _need(len(op.operands) == 1 and op.options.get("to") == TensorProto.FLOAT)
        stored = op.input(0)
        _need(stored.is_constant and len(stored.shape) > 1)
        result = op.outputs[0]
        if stored.dtype != "float16":
            result, scale, zero_point = self.scaled(result)
            _need(len(scale.shape) <= len(stored.shape) and not (zero_point and zero_point.shape))
            axis = len(stored.shape) - len(scale.shape) + int(np.argmax(scale.shape)) if scale.size > 1 else 0
            _need(scale.size == max(scale.shape, default=1))
            stored = self.by_channel(stored, scale, zero_point, axis)
        return Op("DEQUANTIZE", [stored], [result], {AT_LOAD: 1})

    def layer(
        self, source: Tensor, weights: Tensor, bias: Tensor | None, result: Tensor, options: dict[str, int]
    ) -> Op:
        channels = weights.shape[0 if options.get("transB") else 1]
        try:
            total, addend = self.after(result, "Add")
            _need(not bias and addend.is_constant and addend.shape == (channels,))
            result, bias = total, addend
        except _NoMatchError:
            pass
        inputs: list[Tensor | None] = [source, weights, *[bias] * bool(bias)]
        return Op("Gemm", inputs, [_float(result)], options, extra={"any_rank": True})

    def by_channel(self, stored: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
        _need(stored.is_constant and stored.dtype in _BYTES and scale.is_constant and scale.dtype == "float32")
        _need(stored.size and (not zero_point or zero_point.is_constant))
        scales, zeros = scale.values.ravel(), zero_point.values.ravel() if zero_point else np.zeros(1)
        _need({scales.size, zeros.size} <= {1, stored.shape[axis]} and (zeros == np.rint(zeros)).all())
        scales, zeros = np.broadcast_arrays(scales, zeros)
        return self.shared(
            stored, replace(stored, quantization=Quantization.of(scales, zeros, axis * (scales.size > 1)))
        )

    def unpacked(self, op: Op, packed: Tensor, rows: int, columns: int) -> Tensor:
        bits, block, scales = op.options.get("bits", 4), op.options.get("block_size", 128), op.input(2)
        if not packed.is_constant:
            packed = self.maker(packed, "Reshape", 2).input(0)
        if not scales.is_constant:
            scales = self.maker(scales, "Cast", 1).input(0)
        _need(all(isinstance(n, int) and n > 0 for n in (bits, block, rows, columns)) and bits in _NARROW)
        _need(packed.dtype == "uint8" and packed.size * 8 == rows * columns * bits and not columns % block)
        _need(op.input(2).dtype == "float32" and scales.dtype in ("float16", "float32"))
        _need(packed.is_constant and scales.is_constant and scales.size * block == rows * columns)
        data = other_sign(packed.values.ravel(), _NARROW[bits])
        quantization = Quantization.in_blocks(scales.values.reshape(rows, -1), block)
        return self.shared(packed, Tensor(packed.name, _NARROW[bits], (rows, columns), data, quantization))

    def shared(self, stored: Tensor, weights: Tensor) -> Tensor:
        """One tensor for all readers that give the same meaning to the stored values."""
        own = weights.quantization
        assert own
        key = stored, weights.shape, own.axis, own.scale.tobytes(), own.zero_point.tobytes()
        return self.weights.setdefault(key, weights)

    def scaled(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The result, scale and zero point of `(values - zero_point) * scale`."""
        zero_point = None
        if [(op.kind, op.optional_input(0)) for op in self.readers[values]] == [("Sub", values)]:
            values, zero_point = self.after(values, "Sub")
        return *self.after(values, "Mul"), zero_point

    def as_float(self, integers: Tensor) -> Tensor:
        cast = self.only_reader(integers, "Cast")
        _need(cast.options.get("to") == TensorProto.FLOAT)
        return cast.outputs[0]

    def after(self, tensor: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        """The result of the tensor's only reader, and that one's other operand."""
        op = self.only_reader(tensor, kind)
        others = [other for other in op.operands if other is not tensor]
        _need(len(others) == 1)
        return op.outputs[0], others[0]

    def only_reader(self, tensor: Tensor, kind: str) -> Op:
        readers = self.readers[tensor]
        _need([(op.kind, len(op.outputs)) for op in readers] == [(kind, 1)] and tensor not in self.outputs)
        return readers[0]

    def maker(self, tensor: Tensor, kind: str, operands: int | None = None) -> Op:
        op = self.producers.get(tensor)
        if not (op and op.kind == kind and op.optional_input(0) and operands in (None, len(op.operands))):
            raise _NoMatchError
        return op


def _float(result: Tensor) -> Tensor:
    """Inference knows nothing of another domain's results."""
    result.dtype = "float32"
    return result
