"""Find layer norms and RMS norms by what they compute, since every converter spells them differently.

From one tensor X, each operator downstream is evaluated as a polynomial in X, its row mean M, its row mean square S
and R = 1 / sqrt(variance + epsilon). A norm is any tensor that comes out as gain * (X - M) * R + offset.
"""

from dataclasses import dataclass, field

import numpy as np

from calibrate.rules.tflite import RESHAPES
from qtools.dtypes import Array
from qtools.graph import Activation, Graph, Op, Tensor

Powers = tuple[int, ...]  # of X, M, S and R
Polynomial = dict[Powers, Array]  # each coefficient is a number, or one for each channel

_ONE, _X, _MM, _S = (0, 0, 0, 0), (1, 0, 0, 0), (0, 2, 0, 0), (0, 0, 1, 0)
_XR, _MR = (1, 0, 0, 1), (0, 1, 0, 1)
_UNIT = np.ones(())
_EXPONENTS = {"SQUARE": 2.0, "SQRT": 0.5, "RSQRT": -0.5}
_MOST_TERMS = 6


@dataclass
class Norm:
    source: Tensor
    centred: bool = False
    epsilon: float | None = None
    results: dict[Tensor, tuple[Array, Array]] = field(default_factory=dict)  # gain and offset, before any activation


def dims(tensor: Tensor) -> tuple[int, ...]:
    """The shape, with -1 where it is dynamic."""
    return tensor.shape_signature or tensor.shape


def find_norms(graph: Graph) -> list[Norm]:
    """The norms over the last axis, in order of execution."""
    norms: list[Norm] = []
    seen: set[Tensor] = set()
    if not any(op.kind in ("RSQRT", "SQRT", "POW") for op in graph.ops):
        return norms
    for position, op in enumerate(graph.ops):
        squares = op.kind in ("SQUARE", "POW") or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])
        if not (squares or op.kind in ("MEAN", "SUM")) or (source := op.input(0)) in seen:
            continue
        if source.dtype == "float32" and not source.is_constant and source.shape and dims(source)[-1] > 1:
            algebra = _Algebra(Norm(source), {source: {_X: _UNIT}})
            first = next(n for n in range(position + 1) if source in graph.ops[n].inputs)
            for later in graph.ops[first:]:
                algebra.visit(later)
            if algebra.norm.results:
                norms.append(algebra.norm)
                seen |= {t for t, value in algebra.known.items() if not any(powers[3] for powers in value)}
    return norms


@dataclass
class _Algebra:
    norm: Norm
    known: dict[Tensor, Polynomial]

    @property
    def width(self) -> int:
        return self.norm.source.shape[-1]

    def is_wide(self, tensor: Tensor) -> bool:
        source = self.norm.source
        traceable = dims(tensor).count(-1) < 2 or dims(tensor) == dims(source)
        return traceable and tensor.size == source.size and dims(tensor)[-1:] == (self.width,)

    def is_narrow(self, tensor: Tensor) -> bool:
        return tensor.size * self.width == self.norm.source.size

    def visit(self, op: Op) -> None:
        if len(op.outputs) != 1 or not any(tensor in self.known for tensor in op.operands):
            return
        output = op.outputs[0]
        value = self.evaluate(op) if self.is_wide(output) or self.is_narrow(output) else None
        if value is None or len(value) > _MOST_TERMS:
            return
        self.record(output, value)
        if not op.activation or (op.activation == Activation.RELU and _variance(value)):
            self.known[output] = value

    def record(self, tensor: Tensor, value: Polynomial) -> None:
        if _XR in value and value.keys() <= {_XR, _MR, _ONE} and self.is_wide(tensor):
            gain, offset = (np.broadcast_to(value.get(powers, 0.0), self.width) for powers in (_XR, _ONE))
            if np.allclose(value.get(_MR, 0.0), -gain * self.norm.centred, rtol=1e-5, atol=0):
                self.norm.results[tensor] = gain, offset

    def operand(self, tensor: Tensor, output: Tensor) -> Polynomial | None:
        """An elementwise operator's input, if broadcasting keeps its rows and channels in their places."""
        if tensor.is_constant:
            by_channel = tensor.size == self.width and tensor.shape[-1] == self.width and self.is_wide(output)
            if not (tensor.size == 1 or by_channel) or not np.isfinite(tensor.values).all():
                return None
            return _tidy({_ONE: tensor.values.astype(np.float64).squeeze()})
        in_place = tensor.size == output.size or (self.is_wide(output) and tensor.shape[-1:] in ((), (1,)))
        return self.known.get(tensor) if in_place else None

    def evaluate(self, op: Op) -> Polynomial | None:
        if op.kind in RESHAPES:
            return self.known.get(op.input(0)) if op.input(0).size == op.outputs[0].size else None
        if op.kind in ("MEAN", "SUM"):
            return self.reduce(op)
        if op.kind == "BROADCAST_TO":
            return self.operand(op.input(0), op.outputs[0])
        values = [value for t in op.operands if (value := self.operand(t, op.outputs[0])) is not None]
        if len(values) < len(op.operands):
            return None
        left, right = values[0], values[-1]
        match op.kind:
            case "ADD" | "SUB":
                return _add(left, right, 1 if op.kind == "ADD" else -1)
            case "NEG":
                return _add({}, left, -1)
            case "MUL":
                return _multiply(left, right)
            case "DIV":
                return (inverse := self.power(right, -1)) and _multiply(left, inverse)
            case "SQUARED_DIFFERENCE":
                return self.power(_add(left, right, -1), 2)
            case "POW" if right.keys() == {_ONE} and not right[_ONE].ndim:
                return self.power(left, float(right[_ONE]))
            case "RELU" | "MAXIMUM" if not all(values) or op.kind == "RELU":  # against zero
                return (left or right) if _variance(left or right) else None
        return self.power(left, _EXPONENTS[op.kind]) if op.kind in _EXPONENTS else None

    def reduce(self, op: Op) -> Polynomial | None:
        source, axes = op.input(0), op.input(1)
        if source not in self.known or not axes.is_constant or not self.is_wide(source):
            return None
        rank = len(source.shape)
        if {axis for axis in (axes.values.ravel() % rank).tolist() if dims(source)[axis] != 1} != {rank - 1}:
            return None
        total: Polynomial = {}
        for (x, m, s, r), coefficient in self.known[source].items():
            if x > 2 or coefficient.ndim:
                return None
            total = _add(total, {(0, m + (x == 1), s + (x == 2), r): coefficient}, 1)
        return {p: c * (self.width if op.kind == "SUM" else 1) for p, c in total.items()}

    def power(self, value: Polynomial, exponent: float) -> Polynomial | None:
        if exponent == 2:
            return _multiply(value, value)
        if exponent == -1 and len(value) == 1:
            [(powers, coefficient)] = value.items()
            return {(0, 0, 0, -powers[3]): 1 / coefficient} if coefficient.all() and not any(powers[:3]) else None
        if abs(exponent) != 0.5 or not _variance(value):
            return None
        centred, epsilon = _MM in value, float(value.get(_ONE, 0.0) / value[_S])
        if self.norm.epsilon is None:
            self.norm.centred, self.norm.epsilon = centred, epsilon
        same = (centred, epsilon) == (self.norm.centred, self.norm.epsilon)
        return {(0, 0, 0, int(-2 * exponent)): value[_S] ** exponent} if same else None


def _variance(value: Polynomial) -> bool:
    """Whether it is a positive multiple of S or of S - M * M, plus a constant that is not negative."""
    if _S not in value or not value.keys() <= {_S, _MM, _ONE} or any(c.ndim for c in value.values()):
        return False
    balanced = _MM not in value or np.isclose(value[_MM], -value[_S], rtol=1e-5, atol=0)
    return bool(balanced and value[_S] > 0 and value.get(_ONE, 0.0) >= 0)


def _add(left: Polynomial, right: Polynomial, sign: int) -> Polynomial:
    total = {powers: left.get(powers, 0 * _UNIT) + sign * right.get(powers, 0 * _UNIT) for powers in left | right}
    # What is left of two terms that cancel is the rounding of a constant such as 1 / width.
    return _tidy({p: c for p, c in total.items() if np.any(np.abs(c) > 1e-6 * np.abs(left.get(p, 0.0)))})


def _multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for powers, coefficient in left.items():
        terms = {tuple(a + b for a, b in zip(powers, p, strict=True)): coefficient * c for p, c in right.items()}
        total = _add(total, terms, 1)
    return total


def _tidy(value: Polynomial) -> Polynomial:
    return {powers: coefficient for powers, coefficient in value.items() if coefficient.any()}
