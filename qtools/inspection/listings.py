"""Each listing as rows of plain values and arrays, from which the tables, the JSON and the text are all made."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from qtools import dtypes
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import circle
from qtools.formats.flatbuffer.schema import Schema, table_name
from qtools.graph import Graph, Model, Op, Quantization, Tensor
from qtools.graph.sparsity import densify
from qtools.inspection.options import describe_custom_options, describe_options, describe_record, named
from qtools.selection import INDEX_LIST, Indices, parse_indices

Row = dict[str, Any]

COLUMNS = {
    "operators": [
        "subgraph", "index", "kind", "custom_code", "version", "inputs", "outputs", "intermediates", "options",
        "custom_options",
    ],
    "tensors": [
        "subgraph", "index", "name", "type", "shape", "shape_signature", "buffer", "bytes", "constant", "variable",
        "scale", "zero_point", "quantized_dimension", "min", "max", "quantization_details", "sparsity", "compression",
    ],
    "constants": ["subgraph", "index", "name", "type", "shape", "values"],
    "buffers": ["index", "bytes", "offset", "tensors"],
    "codes": ["index", "operator", "version", "uses"],
    "metadata": ["name", "source", "bytes", "text"],
}  # fmt: skip
_MAX_TEXT_BYTES = 1 << 20


def tensor_indices(graph: Graph) -> dict[Tensor, int]:
    """As the file numbers them, unused ones included."""
    return {tensor: index for index, tensor in enumerate(dict.fromkeys([*graph.declared, *graph.tensors()]))}


def tensor_bytes(tensor: Tensor) -> int | None:
    """What a constant stores or an activation needs; None where only a run can tell."""
    if tensor.data is not None:
        return len(tensor.data)
    return dtypes.byte_size(tensor.dtype, tensor.shape) if min(tensor.shape, default=0) >= 0 else None


def constant_values(tensor: Tensor) -> Array:
    """Compressed constants, and types with blocks of their own (Circle's GGML and MX), are given as their bytes."""
    assert tensor.data is not None
    is_opaque = tensor.extra.get("compressionType") or tensor.dtype not in (*dtypes.BITS, "string")
    return tensor.data if is_opaque else densify(tensor)


class Listings:
    def __init__(self, model: Model, subgraph: int | None, ops: Indices | None, tensors: Indices | None) -> None:
        self.model = model
        self.indices = [tensor_indices(graph) for graph in model.graphs]
        graphs = (
            range(len(model.graphs)) if subgraph is None else parse_indices(subgraph, len(model.graphs), "subgraph")
        )
        self.ops = [(g, index, op) for g in graphs for index, op in enumerate(model.graphs[g].ops)]
        self.tensors = [(g, index, tensor) for g in graphs for tensor, index in self.indices[g].items()]
        chosen_ops, chosen_tensors = _choose(self.ops, ops, "operator"), _choose(self.tensors, tensors, "tensor")
        self.ops, self.tensors = chosen_ops, chosen_tensors
        if ops is not None:
            touched = {tensor for _, _, op in chosen_ops for tensor in _touched(op)}
            self.tensors = [entry for entry in chosen_tensors if entry[2] in touched]
        if tensors is not None:
            wanted = {tensor for _, _, tensor in chosen_tensors}
            self.ops = [entry for entry in chosen_ops if not wanted.isdisjoint(_touched(entry[2]))]
        self.is_filtered = not (subgraph is ops is tensors is None)

    def rows(self, listing: str) -> list[Row]:
        if listing not in COLUMNS:
            raise InputError(f"There is no listing {listing!r}. Choose from {', '.join(COLUMNS)}.")
        return [dict(zip(COLUMNS[listing], row, strict=True)) for row in getattr(self, "_" + listing)()]

    @cached_property
    def _schema(self) -> Schema | None:
        if self.model.format == "tflite":
            from qtools.formats.tflite import SCHEMA

            return SCHEMA
        return circle.schema() if self.model.format == "circle" else None

    def _operators(self) -> Iterator[tuple[Any, ...]]:
        for graph, position, op in self.ops:
            index = self.indices[graph]
            sides = (
                [-1 if t is None else index[t] for t in side] for side in (op.inputs, op.outputs, op.intermediates)
            )
            options = describe_options(op, self._schema), describe_custom_options(op.custom_options)
            yield graph, position, op.kind, op.custom_code, op.version, *sides, *options

    def _tensors(self) -> Iterator[tuple[Any, ...]]:
        for graph, position, t in self.tensors:
            compression = t.extra.get("compressionType") or None
            yield (
                *(graph, position, t.name, t.dtype, t.shape, t.shape_signature),
                *(t.buffer_index, tensor_bytes(t), t.is_constant, t.is_variable),
                *self._quantization(t.quantization, self.indices[graph]),
                describe_record(t.sparsity, self._schema, {}),
                named("Tensor", "compression_type", compression, self._schema),
            )

    def _quantization(self, q: Quantization | None, index: dict[Tensor, int]) -> tuple[Any, ...]:
        if q is None:
            return (None,) * 6
        details = q.extra.get("details")
        described = details and {"kind": table_name(details), **describe_record(details, self._schema, index)}
        scale, zero_point = (vector if vector.size and not q.block else None for vector in (q.scale, q.zero_point))
        return scale, zero_point, q.axis, q.min, q.max, described

    def _constants(self) -> Iterator[tuple[Any, ...]]:
        return ((g, i, t.name, t.dtype, t.shape, constant_values(t)) for g, i, t in self.tensors if t.is_constant)

    def _buffers(self) -> Iterator[tuple[Any, ...]]:
        users = defaultdict(list)
        for graph, index, tensor in self.tensors:
            users[tensor.buffer_index].append((graph, index))
        for index, (size, offset) in enumerate(self.model.stored_buffers):
            if index in users or not self.is_filtered:
                yield index, size, offset if offset > 1 else None, users[index] if size else []

    def _codes(self) -> Iterator[tuple[Any, ...]]:
        uses = Counter((op.label, op.version) for _, _, op in self.ops)
        for index, code in enumerate(self.model.stored_codes or dict.fromkeys(_codes_in_use(self.model))):
            if (count := uses.pop(code, 0)) or not self.is_filtered:
                yield index, *code, count

    def _metadata(self) -> Iterator[tuple[Any, ...]]:
        unnamed = [("", content) for content in self.model.extra.get("unnamed_metadata", [])]
        sources = {"metadata": self.model.metadata + unnamed, "zip": list(self.model.attached_files.items())}
        for source, entries in sources.items():
            for name, content in entries:
                body = content.rstrip(b"\0")  # min_runtime_version is padded
                is_text = b"\0" not in body and len(body) <= _MAX_TEXT_BYTES
                yield name, source, len(content), body.decode(errors="backslashreplace") if is_text else None


def _codes_in_use(model: Model) -> Iterator[tuple[str, int]]:
    return ((op.label, op.version) for op in model.ops())


def _touched(op: Op) -> list[Tensor]:
    return [*op.operands, *op.outputs, *op.intermediates]


def _choose(entries: list[tuple[int, int, Any]], given: Indices | None, what: str) -> list[tuple[int, int, Any]]:
    """By index in each listed subgraph; or operators by kind, and tensors by part of their name."""
    if given is None:
        return entries
    if not isinstance(given, str) or INDEX_LIST.fullmatch(given):
        indices = set(parse_indices(given, max((index + 1 for _, index, _ in entries), default=0), what))
        return [entry for entry in entries if entry[1] in indices]
    if what == "tensor":
        found = [entry for entry in entries if given in entry[2].name]
        if not found:
            raise InputError(f"No tensor's name contains {given!r}. List the names with --tensors.")
        return found
    kinds = {kind.strip().lower() for kind in given.split(",")}
    found = [entry for entry in entries if kinds & {entry[2].kind.lower(), entry[2].label.lower()}]
    if not found:
        present = ", ".join(sorted({op.label for _, _, op in entries}))
        raise InputError(f"No operator is of the kind {given!r}. Give indices, such as 3-9,12, or some of: {present}.")
    return found
