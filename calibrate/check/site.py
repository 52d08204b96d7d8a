"""What a lint rule is given: an operator in its place, and its tensors' encodings."""

from dataclasses import dataclass

import numpy as np

from calibrate.rules.rule import FLOAT, Rule, Table
from calibrate.targets import Target
from qtools.dtypes import Array
from qtools.graph import Model, Op, Tensor
from qtools.text import shorten

STORED = ("int8", "uint8", "int16")


@dataclass(frozen=True)
class Site:
    """One operator. The operator table speaks of float operators, so it is asked about the `twin`."""

    op: Op
    twin: Op
    target: Target
    producers: dict[Tensor, Op]

    @property
    def table(self) -> Table:
        return self.target.table

    @property
    def rule(self) -> Rule | None:
        return self.table.get(self.op)

    @property
    def data(self) -> list[Tensor]:
        """The inputs that hold real values, a layer's weights and bias aside."""
        if self.rule is None:
            return [t for t in self.op.operands if t.is_quantized and t.dtype in STORED]
        positions = [self.rule.layer(self.op).data] if self.rule.layer else self.rule.data_inputs(self.twin)
        return [self.op.input(index) for index in positions]

    @property
    def precision(self) -> str | None:
        """The integer type that it computes in; None for float and hybrid operators, and for plain integers."""
        ends = [*self.data, *self.op.outputs]
        if any(tensor.dtype == FLOAT for tensor in ends):
            return None
        return next((t.dtype for t in ends if t.is_quantized and t.dtype in STORED), None)


def float_twin(model: Model) -> Model:
    """A copy in which quantized tensors claim to be float. Their values must not be read."""
    twin = model.copy()
    for tensor in twin.tensors():
        if tensor.is_quantized and (tensor.dtype not in ("int32", "int64") or tensor.is_constant):
            tensor.dtype = FLOAT
    return twin


def scales(tensor: Tensor) -> Array:
    assert tensor.quantization and tensor.is_quantized
    return tensor.quantization.scale.astype(np.float64)


def scale(tensor: Tensor) -> float:
    return float(scales(tensor)[0])


def zero_points(tensor: Tensor) -> Array:
    return tensor.quantization.zero_point if tensor.quantization else np.zeros(0, np.int64)


def zero_point(tensor: Tensor) -> int:
    return int(zero_points(tensor)[:1].sum())


def quoted(tensor: Tensor) -> str:
    return repr(shorten(tensor.name))


def encoding_text(tensor: Tensor) -> str:
    return f"{quoted(tensor)} (scale {scale(tensor):.8g}, zero point {zero_point(tensor)})"
