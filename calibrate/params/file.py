"""The JSON file of a model's scales and zero points. docs/inspect.md describes it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qtools.dtypes import BITS, Array, integer_limits
from qtools.errors import InputError
from qtools.files import PathLike
from qtools.graph import Model, Quantization, Tensor
from qtools.text import shorten

FORMAT, VERSION = "qtools-params", 1
_FIELDS = {"subgraph": int, "index": int, "name": str, "type": str, "shape": list, "made_by": str, "axis": int}
_LARGEST_SCALE = 3.4028235e38  # still rounds to the largest float32


@dataclass(frozen=True)
class Entry:
    place: tuple[int, int]  # subgraph and tensor index: names may be empty or repeated
    name: str
    dtype: str
    shape: tuple[int, ...]
    made_by: str  # an operator's type, "input" or "constant"
    quantization: Quantization

    def describes(self, tensor: Tensor) -> bool:
        return tensor.is_quantized and (self.name, self.dtype, self.shape) == (tensor.name, tensor.dtype, tensor.shape)


@dataclass(frozen=True)
class Parameters:
    source: str
    fingerprint: str
    entries: list[Entry]


def quantized_tensors(model: Model) -> dict[tuple[int, int], Tensor]:
    """Of a model as it was read."""
    return {
        (number, index): tensor
        for number, graph in enumerate(model.graphs)
        for in_use in [set(graph.tensors())]
        for index, tensor in enumerate(graph.declared or graph.tensors())
        if tensor.is_quantized and tensor in in_use
    }


def fingerprint(model: Model) -> str:
    """Tells apart models of one architecture. Biases are left out, as they change with their input's scale."""
    digest = hashlib.sha256(" ".join(op.label for op in model.ops()).encode(errors="replace"))
    for tensor in quantized_tensors(model).values():
        if tensor.data is not None and BITS[tensor.dtype] <= 8 and len(tensor.shape) > 1:
            digest.update(tensor.data.data)
    return digest.hexdigest()[:32]


def parameters_text(model: Model) -> str:
    """One tensor a line, for editors and for diffs."""
    makers = {tensor: "input" for graph in model.graphs for tensor in graph.inputs}
    makers |= {tensor: op.label for op in model.ops() for tensor in [*op.outputs, *op.intermediates]}
    rows = []
    for (subgraph, index), tensor in quantized_tensors(model).items():
        assert tensor.quantization
        row = {
            "subgraph": subgraph,
            "index": index,
            "name": tensor.name,
            "type": tensor.dtype,
            "shape": tensor.shape,
            "made_by": makers.get(tensor, "constant" if tensor.is_constant else "state"),
            "axis": tensor.quantization.axis,
            **({"block": tensor.quantization.block} if tensor.quantization.block else {}),
            "scale": _shortest(tensor.quantization.scale),
            "zero_point": tensor.quantization.zero_point.tolist(),
        }
        if not np.isfinite(tensor.quantization.scale).all():
            raise InputError(f"Tensor {tensor.name!r} has a scale that is not finite. See `qtools check`.")
        rows.append("  " + json.dumps(row))
    if not rows and any(tensor.dtype == "float16" for tensor in model.tensors()):
        raise InputError("The model's weights are float16, which has no scales, so there is nothing to export.")
    if not rows:
        raise InputError("The model has no quantized tensor. Export from the result of `qtools calibrate`.")
    head = json.dumps({"format": FORMAT, "version": VERSION, "model": fingerprint(model)})
    return f'{head[:-1]}, "tensors": [\n' + ",\n".join(rows) + "\n]}\n"


def _shortest(scales: Array) -> list[float]:
    """With the digits that are exact for their type. Blocks have millions of scales, and few distinct ones."""
    distinct, places = np.unique(scales.ravel(), return_inverse=True)
    digits = 5 if scales.dtype == np.float16 else 9
    return list(np.array([float(f"{scale:.{digits}g}") for scale in distinct.tolist()], object)[places])


def read_parameters(path: PathLike) -> Parameters:
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=_once_each)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or export it again.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a file of parameters. Make one with `qtools params export`.")
    if document.get("version") != VERSION:
        raise InputError(
            f"{path} has version {document.get('version')!r}. This qtools reads {VERSION}; correct it or upgrade."
        )
    rows = document.get("tensors")
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{path} has no list of tensors. Export it again.")
    entries = [_entry(row, f"{path}, tensor {shorten(str(row.get('name')))!r}") for row in rows]
    if len({entry.place for entry in entries}) < len(entries):
        raise InputError(f"{path} lists one tensor twice. Keep one line for each subgraph and index.")
    return Parameters(str(path), str(document.get("model")), entries)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} stands twice in one object")
    return dict(pairs)


def _entry(row: dict[str, Any], place: str) -> Entry:
    if odd := sorted((row.keys() - {"block"}) ^ {*_FIELDS, "scale", "zero_point"}):
        raise InputError(f"{place}: {odd[0]!r} is {'unknown' if odd[0] in row else 'missing'}. Edit only the values.")
    for key, kind in _FIELDS.items():
        if type(row[key]) is not kind or (key == "type" and row[key] not in BITS):
            raise InputError(f"{place}: {key} cannot be {row[key]!r}. Edit only `scale` and `zero_point`.")
    scales, zeros = (value if isinstance(value, list) else [value] for value in (row["scale"], row["zero_point"]))
    if type(block := row.get("block", 0)) is not int or block < 0:
        raise InputError(f"{place}: block cannot be {block!r}. Edit only `scale` and `zero_point`.")
    lowest = -_LARGEST_SCALE if block else 0
    if not scales or not all(type(scale) in (int, float) and lowest <= scale <= _LARGEST_SCALE for scale in scales):
        raise InputError(f"{place}: each scale must be a positive number that fits float32, without quotes.")
    least, most = integer_limits(row["type"])
    if not all(type(zero) in (int, float) and least <= zero <= most and zero == int(zero) for zero in zeros):
        raise InputError(f"{place}: each zero point must be a whole number from {least} to {most}, without quotes.")
    quantization = Quantization(np.array(scales, np.float32), np.array(zeros, np.int64), row["axis"], block=block)
    where = row["subgraph"], row["index"]
    return Entry(where, row["name"], row["type"], tuple(row["shape"]), row["made_by"], quantization)
