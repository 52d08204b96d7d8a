"""What an operator costs on a target, in each form. `scripts/fit_costs.py` measures the rates."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from calibrate.rules.rule import FLOAT, Scales, Table
from qtools.graph import Op

CONVERSION = "conversion"
_PRODUCTS = ("BATCH_MATMUL", "MatMul")


@dataclass(frozen=True)
class Costs:
    # By family and form: for a call, for each unit of work, for each value written and for each weight read
    rates: Mapping[str, Mapping[str, list[float]]]

    def of(self, op: Op, form: str, table: Table) -> float:
        """`form` is a precision. One that the family lacks runs as float."""
        return self.of_family(family_of(op, table), form, measures(op, table))

    def of_family(self, family: str, form: str, amounts: tuple[float, ...]) -> float:
        rates = self.rates[family]
        return sum(rate * amount for rate, amount in zip(rates.get(form, rates[FLOAT]), amounts, strict=True))

    def of_conversion(self, values: int, source: str, result: str) -> float:
        """The form is the integer end's or, between two of them, int16."""
        form = "int16" if FLOAT not in (source, result) else source if result == FLOAT else result
        return self.of_family(CONVERSION, form, (1, values, 0, 0))


@cache
def costs_of(target: str) -> Costs:
    return Costs(json.loads(Path(__file__).with_name("costs.json").read_text(encoding="utf-8"))[target])


def family_of(op: Op, table: Table) -> str:
    """Operators of one family take about the same time for the same work."""
    rule, layer = table.get(op), table.layer(op)
    if op.kind in table.conversions:
        return CONVERSION
    if layer and layer.window:
        return "depthwise" if layer.groups > 1 and op.input(layer.weights).shape[layer.in_axis] == 1 else "convolution"
    if rule and (layer or rule.recurrent):
        return "dense"
    if op.kind in _PRODUCTS or (rule and rule.layer):
        return "product"
    if rule and (rule.reshapes or rule.scales in (Scales.IGNORED, Scales.COPIED)):
        return "reshape"
    if rule and rule.normalizes_rows:
        return "softmax"
    if op.operands and op.outputs and op.outputs[0].size < op.input(0).size and not (rule and rule.looks_up):
        return "move" if rule and rule.scales is Scales.SELECTED else "reduction"
    if rule and rule.scales is Scales.SELECTED:
        return "move"
    return "arithmetic" if len(op.operands) > 1 or (rule and rule.clamps) else "curve"


def measures(op: Op, table: Table) -> tuple[float, ...]:
    """As the rates count them. Work is multiply-accumulates or, for other operators, values."""
    rule, written = table.get(op), sum(tensor.size for tensor in op.outputs)
    if rule and rule.layer and not rule.refuses(op):
        layer = rule.layer(op)
        weights = op.input(layer.weights)
        positions = op.input(layer.data).size // max(layer.input_channels(weights.shape), 1)
        rows = positions if layer.is_transposed else written // max(weights.shape[layer.out_axis], 1)
        return 1, rows * weights.size, written, weights.size
    if rule and rule.recurrent:
        weights_read = sum(tensor.size for tensor in op.operands if tensor.is_constant)
        return 1, op.input(0).size // max(op.input(0).shape[-1], 1) * weights_read, written, weights_read
    if op.kind in _PRODUCTS and len(shape := op.input(0).shape) > 1:
        return 1, written * shape[-2 if op.options.get("adj_x") else -1], written, op.input(1).size
    read = [tensor.size for tensor in op.operands if not tensor.is_constant]
    return 1, max([written, *read]), 0, 0
