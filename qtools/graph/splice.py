"""Splice new operators into a graph, and others out of it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from qtools.graph import Graph, Op, Tensor


class Ops(list[Op]):
    """New operators, in order, whose tensors are named after `stem`."""

    def __init__(self, stem: Tensor) -> None:
        super().__init__()
        self.stem = stem

    def constant(self, values: Any, dtype: str = "float32") -> Tensor:
        return Tensor.constant(f"{self.stem.name}/constant", values, dtype)

    def add(self, kind: str, *inputs: Any, like: Tensor | None = None, **options: Any) -> Tensor:
        """Its result has the shape of `like`, or else of the stem. Inputs that are numbers become constants."""
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        output = (like or self.stem).like(f"{self.stem.name}/{kind.lower()}", quantization=None)
        self.append(Op(kind, operands, [output], options))
        return output

    def finish(self, activation: int = 0) -> "Ops":
        """Make the last operator write the stem itself."""
        self[-1].outputs = [self.stem]
        if activation:
            self[-1].options["fused_activation_function"] = activation
        return self


def replace_ops(graph: Graph, replacements: Mapping[Op, Iterable[Op]]) -> None:
    graph.ops = [new for op in graph.ops for new in replacements.get(op, [op])]


def bypass(graph: Graph, identities: Mapping[Op, Tensor]) -> None:
    """Remove operators whose result equals the given tensor. The graph's outputs keep their names."""
    ends = {*graph.inputs, *graph.outputs}
    same: dict[Tensor, Tensor] = {}
    renamed: dict[Tensor, Tensor] = {}
    kept = []
    for op in graph.ops:
        op.inputs = [tensor and same.get(tensor, tensor) for tensor in op.inputs]
        if op not in identities:
            kept.append(op)
            continue
        source, result = same.get(identities[op], identities[op]), op.outputs[0]
        if result not in ends:
            same[result] = source
        elif source in ends or source in renamed or source.is_constant:
            kept += _copy(source, result)
        else:
            renamed[source] = result
    for op in kept if renamed else []:
        op.inputs = [tensor and renamed.get(tensor, tensor) for tensor in op.inputs]
        op.outputs = [renamed.get(tensor, tensor) for tensor in op.outputs]
    graph.ops = kept


def _copy(source: Tensor, result: Tensor) -> Ops:
    ops = Ops(result)
    if source.is_dynamic:
        shape = ops.add("SHAPE", source, like=Tensor("", "int32", (len(source.shape),)), out_type=2)
    else:
        shape = ops.constant(source.shape, "int32")
    ops.add("RESHAPE", source, shape)
    return ops.finish()


def reader_counts(graph: Graph) -> Counter[Tensor]:
    """How often each tensor is read; being an output counts."""
    return Counter([*(tensor for op in graph.ops for tensor in op.operands), *graph.outputs])
