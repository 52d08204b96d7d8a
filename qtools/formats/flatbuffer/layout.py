"""Where each field of a flatbuffer table lies, learnt by watching the generated accessors.

The generated code checks no bounds and costs many calls a field, so it serves only as the schema's description.
"""

from dataclasses import dataclass
from struct import Struct
from typing import Any, Literal, NamedTuple

from qtools.errors import QtoolsError

Kind = Literal["scalar", "string", "numbers", "table", "tables", "union"]

_UNION_ENUMS = {
    "builtinOptions": "BuiltinOptions",
    "builtinOptions2": "BuiltinOptions2",
    "details": "QuantizationDetails",
    "arraySegments": "SparseIndexVector",
    "arrayIndices": "SparseIndexVector",
}
OFFSET = Struct("<I")


class Field(NamedTuple):
    name: str
    slot: int
    kind: Kind
    number: Struct  # of the scalar, or of a vector's elements
    target: str = ""  # the table that it leads to, or a union's enum; the tag is the field `name + "Type"`

    @property
    def inline(self) -> Struct:
        """What the table itself holds."""
        return self.number if self.kind == "scalar" else OFFSET


@dataclass(frozen=True, eq=False)
class Layout:
    record: type  # the object API's class
    fields: dict[str, Field]  # in the order of their slots
    defaults: dict[str, Any]


def learn_layout(api: Any, table: str, renamed: dict[str, str]) -> Layout:
    try:
        record = getattr(api, table + "T")
        defaults = vars(record())
        fields = [_learn_field(getattr(api, table), name)._replace(name=renamed.get(name, name)) for name in defaults]
    except Exception as error:  # code that we do not know can raise anything
        raise unknown_generated_code(api, f"{table}: {error}") from None
    slots = [field.slot for field in fields]
    if slots != sorted(set(slots)) or len(fields) < sum(name.endswith("IsNone") for name in dir(getattr(api, table))):
        raise unknown_generated_code(api, f"{table}: its fields and their accessors disagree")
    return Layout(
        record, {f.name: f for f in fields}, dict(zip((f.name for f in fields), defaults.values(), strict=True))
    )


def unknown_generated_code(api: Any, cause: str) -> QtoolsError:
    is_litert = getattr(api, "__name__", "").startswith("ai_edge_litert")
    package, known = ("ai-edge-litert", "2.4.1") if is_litert else ("circle-schema", "0.10.1")
    return QtoolsError(
        f"The installed {package} describes the model format in a way that this qtools does not know ({cause}). "
        f"Update qtools, or run: pip install '{package}=={known}'"
    )


def _learn_field(view_class: Any, name: str) -> Field:
    accessor = name[0].upper() + name[1:]
    is_vector = hasattr(view_class, accessor + "Length")
    view, spy = view_class(), _Spy()
    view._tab = spy
    result = getattr(view, accessor)(*([0] if is_vector else []))
    if name in _UNION_ENUMS:
        return Field(name, spy.slot, "union", OFFSET, _UNION_ENUMS[name])
    if hasattr(result, "Init"):
        return Field(name, spy.slot, "tables" if is_vector else "table", OFFSET, type(result).__name__)
    if isinstance(result, bytes):
        return Field(name, spy.slot, "string", Struct("<B"))
    return Field(name, spy.slot, "numbers" if is_vector else "scalar", spy.number)


class _Spy:
    """Stands in for a `flatbuffers.Table` in which every field is present."""

    Bytes, Pos = b"", 0
    slot: int
    number: Struct

    def Offset(self, vtable_offset: int) -> int:
        self.slot = vtable_offset // 2 - 2
        return vtable_offset

    def Get(self, flags: Any, position: int) -> int:
        self.number = Struct("<" + flags.packer_type.format[-1])
        return 0

    def String(self, position: int) -> bytes:
        return b""

    def _follow(self, *arguments: object) -> int:
        return 0

    Vector = Indirect = Union = _follow
