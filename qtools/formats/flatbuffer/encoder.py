"""Records -> flatbuffer bytes, front to back: a table comes first, and is then pointed at what follows it."""

import struct
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from qtools.dtypes import Bytes
from qtools.formats.flatbuffer.layout import OFFSET, Field, Layout
from qtools.formats.flatbuffer.schema import Schema, snake_case, table_name

ALIGNMENT = 16
# Fields of one dialect alone, without which a model means something else.
_ESSENTIAL = {"compressionType", "dataFormat", "blockShape", "externalBuffer"}
# Many tensors have equal ones, and no runtime writes to them, so each is stored once, after the tables.
_POOLED = {"shape", "shapeSignature", "scale", "zeroPoint"}
# The decoder refuses a file that refers to the same long vectors over and over, beyond an allowance.
_SHORT, _MOST_SHARING, _FREELY_SHARED = 32, 3, 1 << 19

_set_offset = OFFSET.pack_into


class Tail(NamedTuple):
    """Data kept after the tables, uncopied. As a vector it is referred to; as a number it is its place in the file."""

    data: Bytes


class _Form(NamedTuple):
    """A table with a certain set of fields."""

    vtable: int
    packing: Struct
    fields: list[tuple[Field, int]]  # with each one's offset in the table


class Encoder:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._out = bytearray(4) + schema.identifier
        self._forms: dict[tuple[Layout, tuple[str, ...]], _Form] = {}
        self._tails: list[tuple[int, bool, Bytes]] = []
        self._pool: dict[tuple[Field, bytes], list[int]] = {}  # with the places that refer to it

    def chunks(self, model: dict[str, Any]) -> list[bytes | memoryview]:
        """The file in pieces. Raises OverflowError if a vector lies beyond a flatbuffer's reach of 2 GB."""
        _set_offset(self._out, 0, self._table("Model", model))
        self._write_pool()
        chunks: list[bytes | memoryview] = [memoryview(self._out)]
        end = len(self._out)
        for field, is_vector, data in self._tails:
            start = end + 4 + -(end + 4) % ALIGNMENT
            if not is_vector:
                struct.pack_into("<Q", self._out, field, start)
            elif start + len(data) < 2**31:
                _set_offset(self._out, field, start - 4 - field)
            else:
                raise OverflowError
            chunks += [bytes(start - 4 - end) + OFFSET.pack(len(data) * is_vector), data.data]
            end = start + len(data)
        return chunks

    def _write_pool(self) -> None:
        spare = _FREELY_SHARED
        for (kind, content), places in self._pool.items():
            position = 0
            for number, at in enumerate(places):
                spare -= len(content) * (number > 0 and len(content) > _SHORT)
                if not number or (spare < 0 and len(content) > _SHORT and not number % _MOST_SHARING):
                    position = self._child(kind, np.frombuffer(content, kind.number.format))
                _set_offset(self._out, at, position - at)

    def _table(self, table: str, record: Any) -> int:
        layout, out = self.schema.layout(table), self._out
        values = self._stored_values(layout, record if type(record) is dict else vars(record))
        key = layout, tuple(values)
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(*key))
        is_wide = form.fields and form.fields[0][0].inline.size > 4  # the widest field comes first
        out += bytes((4 - len(out)) % (8 if is_wide else 4))
        position = len(out)
        inline, later = [], []
        for field, offset in form.fields:
            value = values[field.name]
            if field.kind == "scalar" and type(value) is not Tail:
                inline.append(value)
            else:
                inline.append(0)
                later.append((field, position + offset, value))
        out += form.packing.pack(position - form.vtable, *inline)
        for field, at, value in later:
            if type(value) is Tail:
                self._tails.append((at, field.kind != "scalar", value.data))
            elif field.name in _POOLED and field.kind == "numbers":
                self._pool.setdefault((field, np.asarray(value, field.number.format).tobytes()), []).append(at)
            else:
                _set_offset(out, at, self._child(field, value) - at)
        return position

    def _stored_values(self, layout: Layout, given: dict[str, Any]) -> dict[str, Any]:
        """Those that differ from their defaults, with each union's tag as this schema numbers it."""
        values, tags = {}, {}
        for name, value in given.items():
            if value is None:
                continue
            field = layout.fields.get(name)
            if field is None:
                if name in _ESSENTIAL and np.any(value):
                    raise self.schema.lacks(f"the field {snake_case(name)}")
            elif field.kind != "scalar" or type(value) is Tail or value != layout.defaults[name]:
                values[name] = value
                if field.kind == "union":
                    if table_name(value) not in self.schema.values(field.target):
                        raise self.schema.lacks(table_name(value))
                    tags[name + "Type"] = self.schema.values(field.target)[table_name(value)]
        return values | tags if tags else values

    def _form(self, layout: Layout, names: tuple[str, ...]) -> _Form:
        fields = sorted((layout.fields[name] for name in names), key=lambda field: (-field.inline.size, field.slot))
        offsets, size = [0] * (max((field.slot for field in fields), default=-1) + 1), 4
        for field in fields:
            offsets[field.slot] = size
            size += field.inline.size
        self._out += bytes(len(self._out) % 2)
        position = len(self._out)
        self._out += struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), size, *offsets)
        packing = Struct("<i" + "".join(field.inline.format[-1] for field in fields))
        return _Form(position, packing, [(field, offsets[field.slot]) for field in fields])

    def _child(self, field: Field, value: Any) -> int:
        kind, out = field.kind, self._out
        if kind in ("table", "union"):
            return self._table(field.target if kind == "table" else table_name(value), value)
        if kind == "tables":
            content = bytes(4 * len(value))
        elif kind == "string":
            value = value.encode() if isinstance(value, str) else value
            content = value + b"\0"
        else:
            content = np.asarray(value, field.number.format).tobytes()
        is_blob = kind == "numbers" and field.number.size == 1  # may hold a nested buffer with wider numbers
        out += bytes(-(len(out) + 4) % (ALIGNMENT if is_blob else max(4, field.number.size)))
        position = len(out)
        out += OFFSET.pack(len(value)) + content
        if kind == "tables":
            for index, entry in enumerate(value, 1):
                at = position + 4 * index
                _set_offset(out, at, self._table(field.target, entry) - at)
        return position
