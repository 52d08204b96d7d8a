"""MediaPipe Tasks feeds raw pixels to a uint8 input, whatever its scale, and refuses any other integer input."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from flatbuffers.table import Table

from qtools.graph import Model, Tensor
from qtools.text import shorten

_METADATA_NAME, _IDENTIFIER = "TFLITE_METADATA", b"M001"
# Positions of fields in the metadata's schema.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS, _UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD = 3, 2, 4, 0, 1, 0, 1
_NORMALIZATION_OPTIONS = 1
_SCALE_TOLERANCE = 0.01  # 1/128 commonly stands for 1/127.5


@dataclass(frozen=True)
class Normalization:
    """The float model reads (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def encoding(self) -> tuple[float, int] | None:
        """The uint8 scale and zero point under which a raw pixel means just that, if there are any."""
        if len(set(self.mean)) == len(set(self.std)) == 1 and 0 <= self.mean[0] <= 255 and 1e-6 < self.std[0] < 1e6:
            return 1 / self.std[0], round(self.mean[0])
        return None


def normalizations(model: Model) -> dict[Tensor, Normalization]:
    """By input. Metadata that cannot be read has none: MediaPipe would refuse it, and no runtime looks at it."""
    content = dict(model.metadata).get(_METADATA_NAME, b"")
    if content[4:8] != _IDENTIFIER:
        return {}
    try:
        subgraph = next(_tables(_pointed_at(content, 0), _SUBGRAPHS))
        return {
            tensor: _normalization(unit)
            for tensor, described in zip(model.graphs[0].inputs, _tables(subgraph, _INPUTS), strict=False)
            for unit in _tables(described, _PROCESS_UNITS)
            if (kind := _field(unit, _UNIT_KIND)) and content[unit.Pos + kind] == _NORMALIZATION_OPTIONS
        }
    except (struct.error, StopIteration, TypeError, ValueError, IndexError):
        return {}


def pixel_encodings(model: Model) -> dict[str, tuple[float, int]]:
    """What `--io uint8` gives the inputs, by name."""
    return {tensor.name: own.encoding for tensor, own in normalizations(model).items() if own.encoding}


def input_problems(model: Model) -> Iterator[tuple[Tensor, str, str]]:
    """Each input that MediaPipe would refuse or misread, with the problem and the fix."""
    for tensor, own in normalizations(model).items():
        if not (tensor.is_quantized and tensor.quantization):
            continue
        name, wanted = repr(shorten(tensor.name)), own.encoding
        fix = f"For MediaPipe, quantize with --io {'uint8 or ' * bool(wanted)}float32."
        scale, zero_point = float(tensor.quantization.scale[0]), int(tensor.quantization.zero_point[:1].sum())
        if tensor.dtype != "uint8":
            yield tensor, f"MediaPipe Tasks refuses the {tensor.dtype} input {name}.", fix
        elif not (wanted and abs(scale / wanted[0] - 1) < _SCALE_TOLERANCE and abs(zero_point - own.mean[0]) <= 1):
            mean, std = (", ".join(f"{value:g}" for value in values) for values in (own.mean, own.std))
            problem = (
                f"MediaPipe Tasks feeds raw pixels to {name}, whose scale {scale:.6g} and zero point {zero_point} "
                f"do not stand for the metadata's normalization (mean {mean}; std {std})."
            )
            yield tensor, problem, fix


def _normalization(unit: Table) -> Normalization:
    options = _pointed_at(unit.Bytes, unit.Pos + _field(unit, _UNIT_OPTIONS))
    return Normalization(_floats(options, _MEAN), _floats(options, _STD))


def _field(table: Table, position: int) -> int:
    return int(table.Offset(4 + 2 * position))


def _pointed_at(content: bytes, offset: int) -> Table:
    return Table(content, offset + struct.unpack_from("<I", content, offset)[0])


def _tables(table: Table, position: int) -> Iterator[Table]:
    field = _field(table, position)
    for index in range(table.VectorLen(field) if field else 0):
        yield _pointed_at(table.Bytes, table.Vector(field) + 4 * index)


def _floats(table: Table, position: int) -> tuple[float, ...]:
    field = _field(table, position)
    return (
        tuple(np.frombuffer(table.Bytes, "<f4", table.VectorLen(field), table.Vector(field)).tolist()) if field else ()
    )
