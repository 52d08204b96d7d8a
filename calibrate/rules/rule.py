"""The vocabulary of the operator table: everything that a pass may ask about an operator."""

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from calibrate.rules.layer import Layer
from qtools.dtypes import EVERYTHING, Array, Range
from qtools.graph import CLAMPS, Op

FLOAT, INT8, INT16 = "float32", "int8", "int16"
DYNAMIC = "dynamic"  # float32 between operators, and 8 bits inside each, with a range found at run time
BLOCKS = "blocks"  # a key of `Rule.options`: for weights in blocks, which are always stored as [out, in]
HUGE = 1e30  # no encoding spans this and also resolves ordinary values
PACKED = "its weights are to be stored in 8 bits"  # an operator's "doc", for the dialect's export
REJECTED, ABORTS, SILENT = "rejected", "aborts", "silent"  # what a runtime does when a limit is broken


class Scales(Enum):
    """How the encodings of an operator's data inputs and outputs relate."""

    FREE = "free"  # it rescales
    SELECTED = "selected"  # one shared encoding: it moves or picks raw integers, so clipping commutes with it
    SHARED = "shared"  # one shared encoding, but it mixes or compares values
    COPIED = "copied"  # control flow and variables: shared position by position with other graphs
    IGNORED = "ignored"  # it reads the shape alone


@dataclass(frozen=True)
class Floor:
    """The smallest output scale that the kernels can take, from the scales of the data inputs."""

    sentence: str
    smallest: Callable[[Sequence[float], str], float]  # (input scales, precision)


@dataclass(frozen=True)
class Limit:
    """Something that an integer kernel needs of the operator itself."""

    needs: str
    is_broken: Callable[[Op], bool]
    precisions: tuple[str, ...] = (INT8, INT16)
    effect: str = REJECTED


@dataclass(frozen=True)
class Ratio:
    """The kernel's real limit on its scales, which `qtools check` holds any model to. A `Floor` stays well inside."""

    formula: str
    numerator: Callable[[Sequence[float]], float]  # from the input scales; it is divided by the output's
    below: Mapping[str, float]  # by precision
    effect: str


class Ignores(Enum):
    """What a careless kernel leaves out of account."""

    ENCODING = "Its kernel works on the stored integers."
    ZERO_POINT = "Where it has an integer kernel at all, that kernel ignores the zero point."
    RESCALING = "Its kernel only negates the stored integers, and TFLite Micro has none."


@dataclass(frozen=True)
class Unusable:
    """The row of an operator whose integer kernel is missing, or works on the stored integers as they are."""

    effect: str = REJECTED
    ignores: Ignores | None = None


@dataclass(frozen=True)
class Rule:
    versions: Mapping[str, int]  # for each precision that has a kernel: the plain case's operator version
    scales: Scales = Scales.FREE
    data: tuple[int, ...] | None = (0,)  # inputs that hold real values; None is all of them
    fixed: Mapping[str, tuple[float, int]] = field(default_factory=dict)  # output scale and zero point
    layer: Callable[[Op], Layer] | None = None  # for an operator with weights
    floor: Floor | None = None
    input_scales: Mapping[str, Range] = field(default_factory=dict)  # a finer one is raised; a coarser one stays float
    grid: float = 0.0  # it tells real values apart no more finely than this
    nonzero_input: int | None = None  # the kernel fails on a zero there
    nonnegative_input: int | None = None
    symmetric_inputs: tuple[int, ...] = ()  # constants there get a zero point of 0
    fast_if_symmetric: tuple[int, ...] = ()  # computed inputs that need one too, or the delegate leaves the operator
    int8_inputs: tuple[int, ...] = ()  # int8 even among int16 activations
    int4_weights: tuple[str, ...] = ()  # the precisions whose kernel takes them
    int4_per_channel: bool = True
    # The weight types that its kernel reads beside float activations, and fast, each with the operator's version
    dynamic: Mapping[str, int] = field(default_factory=dict)
    blocks: tuple[str, ...] = ()  # those of them that may have a scale for each block
    weight_only: tuple[str, ...] = ()  # the weight types that its float kernel reads as they are
    # Its kernel may add the products of neighbouring int8 weights in 16 bits; see methods/pairs.py
    adds_pairs: Callable[[Op], bool] = lambda op: False
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # set on the integer operator
    refuses: Callable[[Op], str | None] = lambda op: None  # why this very operator has no integer kernel
    limits: tuple[Limit, ...] = ()  # as `refuses`, in sentences that the manual prints too
    cautions: tuple[Limit, ...] = ()  # the operator stays integer, with a warning
    input_gain: Callable[[Op], float] = lambda op: 1.0  # `input_scales` holds for the scale times this
    recurrent: bool = False  # it keeps state inside; see rules/recurrent.py
    bounds: bool = False  # a constant data input only bounds the result, so it may be clipped to the result's range
    # An int16 encoding that the int8 kernel has to write; a QUANTIZE then narrows it.
    wide_output: Callable[[Op], tuple[float, int] | None] = lambda op: None
    special_version: Callable[[Op], int] = lambda op: 1  # asked of the integer operator
    useful_input: Range = EVERYTHING  # beyond it the 8-bit result no longer changes
    ratio: Ratio | None = None
    coarsest_int16_input: float = math.inf  # the kernel's real limit; `input_scales` stays inside
    checks_sharing: tuple[str, ...] = ()  # the types in which the runtime refuses unlike encodings; else it is silent
    highest_reference_version: int | None = None  # that the reference kernels of LiteRT 2.3 load
    other_kernels: Mapping[str, str | None] = field(default_factory=dict)  # that qtools avoids: each one's fault
    fuses: bool = False  # it takes a fused activation
    reshapes: bool = False  # its output is its first input, in the same order
    adds: bool = False  # its output is the sum of its two inputs
    rearranges: bool = False  # its output holds exactly the values of its first input
    joins: bool = False  # its inputs end up side by side in its output
    looks_up: bool = False  # a constant data input is a table, which stays int8 among int16 activations
    rounds: float | None = None  # it has no kernel, and is written as an ADD of this into a result whose scale is 1
    clamps: bool = False  # it is the identity within `useful_input`
    normalizes_rows: bool = False  # softmax: only distances from each row's largest value count
    # Of an elementwise operator that neither `adds` nor `clamps`; see rules/slopes.py
    slopes: Callable[[Sequence[Array], Array], Sequence[Array | float]] | None = None
    # If scaling a channel of the inputs scales the output's alike: for each data input, the output channel that
    # each of its channels becomes, or the reverse, as two index arrays (input's, output's).
    channels: Callable[[Op], Mapping[int, tuple[Array, Array]] | None] = lambda op: None

    @property
    def shares_encoding(self) -> bool:
        return self.scales in (Scales.SELECTED, Scales.SHARED)

    def output_limits(self, op: Op) -> Range:
        """Where the operator, or its fused activation, cuts its result off."""
        return self.useful_input if self.clamps else CLAMPS.get(op.activation, EVERYTHING)

    def data_inputs(self, op: Op) -> list[int]:
        """Positions of the float inputs that become integers, a layer's constant weights and bias aside."""
        positions = range(len(op.inputs)) if self.data is None else self.data
        if self.layer and not op.input((layer := self.layer(op)).weights).is_constant:
            positions = (layer.data, layer.weights)
        return [index for index in positions if (tensor := op.optional_input(index)) and tensor.dtype == FLOAT]


@dataclass(frozen=True)
class FloatKernels:
    """What a runtime offers around quantized weights where the activations are float."""

    multiply: str = "MUL"
    add: str = "ADD"
    affine_norms: tuple[str, ...] = ()  # operators whose inputs 1 and 2 are a last factor and offset for each channel
    expansion: Mapping[str, Any] = field(default_factory=dict)  # the options of a DEQUANTIZE of weights
    block_sizes: tuple[int, ...] = ()  # if weights below 8 bits always come in blocks: their sizes, the default first
    small_table: float = 0.0  # a table with less than this share of all weights keeps 8 bits
    # If its dynamic int8 kernel finds one range for the whole input: the option that gives each row its own, at a cost
    per_row: str | None = None


@dataclass(frozen=True)
class Table:
    """The rules of one format on one target."""

    runtime: str
    home: str  # "module:name" of this object
    rules: Mapping[str, Rule]
    unusable: Mapping[str, Unusable] = field(default_factory=dict)
    channel_axis: Callable[[int], int] = lambda rank: rank - 1  # of an activation of that rank
    conversions: frozenset[str] = frozenset({"CAST", "QUANTIZE", "DEQUANTIZE"})  # never counted as float operators
    packs: Callable[[Op], str | None] = lambda op: None  # how a float operator's weights are still stored in 8 bits
    lacks: Callable[[Op], str | None] = lambda op: None  # why the runtime cannot run it as it is: "has no kernel..."
    dequantizes_blocks: bool = False  # weights in blocks also serve a float kernel
    float_kernels: FloatKernels = FloatKernels()

    def __reduce__(self) -> tuple[Any, ...]:
        """Rules hold lambdas, so another process is sent the table's name."""
        return pkgutil.resolve_name, (self.home,)

    def get(self, op: Op) -> Rule | None:
        return self.rules.get(op.kind)

    def layer(self, op: Op) -> Layer | None:
        """The operator's view as a matrix, if it has constant weights."""
        rule = self.get(op)
        layer = rule.layer(op) if rule and rule.layer and not rule.refuses(op) else None
        return layer if layer and op.input(layer.weights).is_constant else None

    def objection(self, op: Op, precision: str) -> str | None:
        """Why the operator cannot run in that precision."""
        rule = self.get(op)
        if rule is None or precision not in rule.versions:
            return f"{self.runtime} has no {precision} kernel for it"
        for limit in rule.limits:
            if precision in limit.precisions and limit.is_broken(op):
                return f"its {precision} kernel needs {limit.needs}"
        return rule.refuses(op)
