"""What is asked for (`Scheme`) and what is decided (`Plan`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from calibrate.plan.whole import WholeNumbers
from calibrate.rules.layer import Layer
from calibrate.rules.rule import DYNAMIC, FLOAT, INT8, INT16, Table
from calibrate.rules.weight_sets import WeightSet, weight_sets
from qtools.dtypes import Range
from qtools.graph import Graph, Model, Op, Quantization, Tensor

Port = tuple[Op | Graph, int]  # a place where a tensor is read: an operator's input or a graph's output

GOES_BY = "goes_by"  # in `Op.extra`: the `op_name` of the operator that this one was split from
_DENSE = ("FULLY_CONNECTED", "Gemm", "MatMul")


@dataclass(frozen=True)
class OpConfig:
    """How one operator is to be quantized."""

    activations: str = INT8
    weights: str = INT8
    per_channel: bool = True
    block: int = 0  # weights of a row that share a scale; 0 is all


@dataclass(frozen=True)
class WeightForm:
    """How weights are stored where the activations are float."""

    dtype: str
    per_channel: bool = True
    block: int = 0
    limits_pairs: bool = False

    def __str__(self) -> str:
        return self.dtype + (f" in blocks of {self.block}" if self.block else "")


@dataclass(frozen=True)
class Override:
    """Where one operator departs from the default."""

    changes: Mapping[str, Any]  # to the fields of its `OpConfig`
    reason: str
    by_recipe: bool = False
    is_binding: bool = False  # no search may change it

    def after(self, earlier: "Override | None") -> "Override":
        """Narrow weights stay when the activations change."""
        kept = {} if earlier is None or earlier.changes.get("weights") == FLOAT else earlier.changes
        return replace(self, changes={**kept, **self.changes})

    @staticmethod
    def to(precision: str, reason: str, by_recipe: bool = False) -> "Override":
        """In float, the operator's weights are float too."""
        return Override(
            {"activations": precision} | ({"weights": FLOAT} if precision == FLOAT else {}), reason, by_recipe
        )


def narrowings(overrides: Mapping[str, Override]) -> dict[str, Override]:
    """Those that give a layer weights of under 8 bits, without what else they change."""
    return {
        name: replace(override, changes={"weights": override.changes["weights"]})
        for name, override in overrides.items()
        if override.changes.get("weights") in ("int4", "int2")
    }


@dataclass(frozen=True)
class Scheme:
    default: OpConfig = OpConfig()
    io: str = FLOAT
    overrides: Mapping[str, Override] = field(default_factory=dict)  # by `op_name`
    pinned: Mapping[str, tuple[float, int]] = field(default_factory=dict)  # by tensor name: scale and zero point
    feedback: Mapping[str, str] = field(default_factory=dict)  # output tensor -> input tensor
    per_channel_dense: bool | None = None  # in place of the default's `per_channel`
    per_channel: Mapping[str, bool] = field(default_factory=dict)  # by `op_name`; in place of both
    pixel_inputs: Mapping[str, tuple[float, int]] = field(default_factory=dict)  # by name: the encoding, if uint8
    limits_pairs: bool = False  # so that no kernel that `adds_pairs` can saturate

    @property
    def activations(self) -> str:
        return self.default.activations

    @property
    def needs_ranges(self) -> bool:
        return not {self.activations, *self.precisions.values()} <= {DYNAMIC, FLOAT}

    @property
    def precisions(self) -> dict[str, str]:
        """By `op_name`, of the operators whose activations were set one by one."""
        return {
            name: own.changes["activations"] for name, own in self.overrides.items() if "activations" in own.changes
        }

    def config(self, op: Op) -> OpConfig:
        override = self.overrides.get(op_name(op))
        config = replace(self.default, **override.changes) if override else self.default
        own = self.per_channel.get(op_name(op), self.per_channel_dense if op.kind in _DENSE else None)
        return config if own is None else replace(config, per_channel=own)


@dataclass(frozen=True)
class Encoding:
    dtype: str
    scale: float = 0.0
    zero_point: int = 0
    reason: str = field(default="", compare=False)

    @property
    def quantization(self) -> Quantization | None:
        return None if self.dtype == FLOAT else Quantization.of(self.scale, self.zero_point)


FLOATING = Encoding(FLOAT)


@dataclass
class Plan:
    model: Model
    table: Table
    scheme: Scheme
    precision: dict[Op, str] = field(default_factory=dict)  # of the operators that work on real values
    reasons: dict[Op, str] = field(default_factory=dict)  # where that is not the scheme's precision
    made_as: dict[Tensor, Encoding] = field(default_factory=dict)  # absent is float
    read_as: dict[Port, Encoding] = field(default_factory=dict)  # absent is float
    guards: dict[Port, tuple[str, int]] = field(default_factory=dict)  # keep off zero: MAXIMUM or MINIMUM, and steps
    inner: dict[Op, dict[str, Range]] = field(default_factory=dict)  # of a recurrent layer: each part's range
    stored: dict[Op, WeightForm] = field(default_factory=dict)  # of float and dynamic layers and lookups
    warnings: list[str] = field(default_factory=list)
    whole: WholeNumbers = field(default_factory=WholeNumbers)

    def is_integer(self, op: Op) -> bool:
        return self.precision.get(op) in (INT8, INT16)

    @cached_property
    def weight_sets(self) -> dict[Op, WeightSet]:
        return weight_sets(self.model, self.table)

    def is_tied(self, op: Op) -> bool:
        """Whether its weights are an integer layer's and an integer lookup's too. The lookup has one int8 scale."""
        own = self.weight_sets.get(op)
        return bool(own and any(map(self.is_integer, own.layers)) and any(map(self.is_integer, own.lookups)))

    def weight_type(self, op: Op) -> str:
        rule, config = self.table.rules[op.kind], self.scheme.config(op)
        has_kernel = self.precision[op] in rule.int4_weights and (rule.int4_per_channel or not config.per_channel)
        return config.weights if config.weights == "int4" and has_kernel and not self.is_tied(op) else INT8

    def per_channel(self, op: Op) -> bool:
        return self.scheme.config(op).per_channel and not self.is_tied(op)

    def limits_pairs(self, op: Op) -> bool:
        layers = self.weight_sets[op].layers
        return self.scheme.limits_pairs and any(self.table.rules[other.kind].adds_pairs(other) for other in layers)

    def sharing(self, op: Op) -> dict[Op, Layer]:
        """The layers that can store one copy of this one's weights, itself among them."""
        if op in self.stored:
            layers = self.weight_sets[op].layers
            return {other: layer for other, layer in layers.items() if self.stored.get(other) == self.stored[op]}
        form = (self.weight_type(op), self.per_channel(op))
        return {
            other: layer
            for other, layer in self.weight_sets[op].layers.items()
            if self.is_integer(other) and (self.weight_type(other), self.per_channel(other)) == form
        }

    def encodings(self) -> dict[Tensor, Encoding]:
        """The integer form of each activation that has one: as it is made or, if that is float, first read."""
        found = {tensor_at(port): encoding for port, encoding in reversed(self.read_as.items())} | self.made_as
        return {t: found[t] for t in self.model.tensors() if t in found and not t.is_constant}


def tensor_at(port: Port) -> Tensor:
    holder, index = port
    return holder.input(index) if isinstance(holder, Op) else holder.outputs[index]


def op_name(op: Op) -> str:
    """Operators have no names of their own, so each goes by its first output's (without one, its last input's)."""
    if GOES_BY in op.extra:
        return str(op.extra[GOES_BY])
    return (op.outputs or op.operands[-1:] or [Tensor(op.kind)])[0].name + ("" if op.outputs else f"/{op.kind}")
