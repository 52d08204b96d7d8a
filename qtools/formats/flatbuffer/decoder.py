"""Flatbuffer bytes -> the object API's records, with every bound checked and the work limited by the file's size."""

import struct
from struct import Struct
from typing import Any

import numpy as np

from qtools.dtypes import Array
from qtools.formats import Content, DamagedModel
from qtools.formats.flatbuffer.layout import OFFSET, Field, Layout
from qtools.formats.flatbuffer.schema import Schema

# Writers share a few empty tables and some strings. Much more, and a small file could expand without end.
_SPARE_VISITS = 20_000
_SPARE_BYTES = 1 << 20
_BYTES_PER_FILE_BYTE = 4

_offset_at = OFFSET.unpack_from
_signed_at = Struct("<i").unpack_from


class Decoder:
    def __init__(self, content: Content, schema: Schema) -> None:
        self.content, self.schema = content, schema
        self.file = np.frombuffer(content, np.uint8)
        self.end = 0  # of the last vector or string seen
        self._bytes_left = _BYTES_PER_FILE_BYTE * len(self.file) + _SPARE_BYTES
        self._visits = 0
        self._visited: set[int] = set()
        self._vtables: dict[tuple[Layout, int], list[tuple[Field, int]]] = {}

    def root(self) -> Any:
        try:
            return self._table("Model", _offset_at(self.content, 0)[0])
        except struct.error:
            raise DamagedModel("a table lies outside the file") from None

    def span(self, start: int, size: int) -> Array:
        """A view of the file's bytes."""
        end = start + size
        if end > len(self.file):
            raise DamagedModel("some data ends past the end of the file")
        if end > self.end:
            self.end = end
        return self.file[start:end]

    def charge(self, size: int) -> None:
        """Account for bytes that will be copied or walked."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise DamagedModel("it refers to the same data over and over")

    def _table(self, table: str, position: int) -> Any:
        self._visits += 1
        self._visited.add(position)
        if self._visits > 3 * len(self._visited) + _SPARE_VISITS:
            raise DamagedModel("it refers to the same tables over and over")
        content, layout = self.content, self.schema.layout(table)
        key = layout, position - _signed_at(content, position)[0]
        present = self._vtables.get(key)
        if present is None:
            present = self._vtables[key] = self._vtable(*key)
        record: Any = object.__new__(layout.record)
        values = record.__dict__ = layout.defaults.copy()
        for (name, _, kind, number, target), offset in present:
            at = position + offset
            if kind == "scalar":
                values[name] = number.unpack_from(content, at)[0]
                continue
            at += _offset_at(content, at)[0]
            if kind == "table":
                values[name] = self._table(target, at)
            elif kind == "union":  # a member that the schema lacks stays None beside its tag
                tag = values[name + "Type"]
                if tag and (member := self.schema.names(target).get(tag)):
                    values[name] = self._table(member, at)
            else:
                size = _offset_at(content, at)[0] * number.size
                if table != "Buffer":  # constants stay views
                    self.charge(size)
                if kind == "string":
                    values[name] = self.span(at + 4, size + 1).tobytes()[:-1]
                elif kind == "numbers":
                    values[name] = self.span(at + 4, size).view(number.format)
                else:
                    self.span(at + 4, size)
                    entries = range(at + 4, at + 4 + size, 4)
                    values[name] = [self._table(target, entry + _offset_at(content, entry)[0]) for entry in entries]
        return record

    def _vtable(self, layout: Layout, position: int) -> list[tuple[Field, int]]:
        size = struct.unpack_from("<H", self.content, position)[0] if position >= 0 else 0
        if size < 4 or size % 2 or position + size > len(self.file):
            raise DamagedModel("a table has no valid list of fields")
        slots = [
            (field, position + 4 + 2 * field.slot) for field in layout.fields.values() if 4 + 2 * field.slot < size
        ]
        return [(field, offset) for field, at in slots if (offset := struct.unpack_from("<H", self.content, at)[0])]
