"""--max-size: which layers get narrower weights, so that the fewest decibels buy the bytes that are needed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrate.candidate import Candidate
from calibrate.methods.scales import each_weight
from calibrate.plan import Plan
from calibrate.plan.records import Override, WeightForm, op_name
from calibrate.rewrite.stored import AS_A_LAYER, round_to_form, scales_for
from calibrate.rules.rule import DYNAMIC, FLOAT, INT8
from calibrate.rules.weight_sets import WeightSet
from calibrate.runtime.reference import Reference
from qtools import dtypes
from qtools.dtypes import BITS, Array
from qtools.graph import Op

_TRIALS, _WORK_A_TRIAL, _FEWEST_SAMPLES = 64, 4e9, 2
_BINS = 4096
_REASON = "to fit --max-size"


@dataclass(frozen=True)
class _Choice:
    form: WeightForm
    saved: int  # bytes
    error: float  # the weights' own, squared


class Narrowing:
    def __init__(self, candidate: Candidate, reference: Reference) -> None:
        self.candidate, self.reference = candidate, reference

    def saving(self, needed: int) -> dict[str, Override]:
        """At least that many bytes, or else all that can be saved: a knapsack over the layers' forms."""
        if needed <= 0:
            return {}
        most = {weights: own[-1] for weights, own in self._choices.items()}
        if sum(choice.saved for choice in most.values()) <= needed:
            return self._overrides(most)
        unit = -(-needed // _BINS)
        bins = -(-needed // unit)
        least, picks = np.r_[0, np.full(bins, np.inf)], []  # by the bins saved at least
        for weights, own in self._choices.items():
            shifted = [least[np.maximum(np.arange(bins + 1) - choice.saved // unit, 0)] for choice in own]
            harm = [self._harm[weights] * choice.error / own[0].error for choice in own]
            table = np.array([least, *(row + more for row, more in zip(shifted, harm, strict=True))])
            picks.append(table.argmin(0))
            least = table.min(0)
        if np.isinf(least[bins]):
            return self._overrides(most)
        chosen = {}
        for (weights, own), pick in zip(reversed(self._choices.items()), reversed(picks), strict=True):
            if pick[bins]:
                chosen[weights] = own[pick[bins] - 1]
                bins = max(bins - chosen[weights].saved // unit, 0)
        return self._overrides(chosen)

    def is_everything(self, overrides: Mapping[str, Override]) -> bool:
        return overrides == self._overrides({weights: own[-1] for weights, own in self._choices.items()})

    def saved_by(self, overrides: Mapping[str, Override]) -> int:
        return sum(
            choice.saved
            for weights, own in self._choices.items()
            for choice in own
            if self._overrides({weights: choice}).items() <= overrides.items()
        )

    def _overrides(self, chosen: Mapping[WeightSet, _Choice]) -> dict[str, Override]:
        return {
            op_name(op): Override({"weights": choice.form.dtype, "block": choice.form.block}, _REASON, is_binding=True)
            for weights, choice in chosen.items()
            for op in _readers(weights)
        }

    @cached_property
    def _choices(self) -> dict[WeightSet, list[_Choice]]:
        """For the weights that can be narrower: each such form, the widest first."""
        plan, found = self.candidate.plan, dict[WeightSet, list[_Choice]]()
        for weights in dict.fromkeys(plan.weight_sets.values()):
            now, narrower = _forms(plan, weights)
            matrix = _matrix(weights)
            some = matrix[:, :: matrix.size // (1 << 18) + 1]
            own = [
                _Choice(form, saved, float(np.square(_rounded(some, form) - some).sum()) + 1e-30)
                for form in narrower
                if (saved := _bytes(matrix, now) - _bytes(matrix, form)) > 0
            ]
            found |= {weights: own} if own else {}
        return found

    @cached_property
    def _harm(self) -> dict[WeightSet, float]:
        """What the first narrower form adds to the float model's error. Many layers are tried in groups."""
        sets, reference = sorted(self._choices, key=lambda weights: weights.weights.shape), self.reference
        work = sum(weights.weights.size * _rows(weights) for weights in sets)
        count = (
            len(reference.indices) if reference.runnable.is_stream else max(int(_WORK_A_TRIAL // work), _FEWEST_SAMPLES)
        )
        few, harm = (
            replace(reference, indices=reference.indices[:count], outputs=reference.outputs[:count]),
            dict[WeightSet, float](),
        )
        for members in np.array_split(np.arange(len(sets)), min(len(sets), _TRIALS)):
            group, model = [sets[member] for member in members], self.candidate.model.copy()
            rounded = {}
            for weights in group:
                layer, matrix = next(iter(weights.layers.values()), AS_A_LAYER), _matrix(weights)
                values = layer.from_matrix(_rounded(matrix, self._choices[weights][0].form), weights.weights.shape)
                rounded[id(weights.weights.data)] = dtypes.encode(values, FLOAT)
            for tensor in model.tensors():
                tensor.data = rounded.get(id(tensor.data), tensor.data)
            harm |= dict.fromkeys(group, 10 ** (-few.measure_model(model).score / 10) / len(group))
        return harm


def _forms(plan: Plan, weights: WeightSet) -> tuple[WeightForm, list[WeightForm]]:
    """The weights' form, and the narrower ones that all their readers take. What a recipe has set stays."""
    readers, columns = _readers(weights), _matrix(weights).shape[2]
    rules, overrides = [plan.table.rules[op.kind] for op in readers], plan.scheme.overrides
    if any(op_name(op) in overrides and overrides[op_name(op)].by_recipe for op in readers):
        return WeightForm(FLOAT), []
    if all(op in plan.stored for op in readers):
        now = plan.stored[readers[0]]
        forms = [
            replace(now, dtype=INT8),
            WeightForm("int4", True, 32),
            replace(now, dtype="int4", block=0),
            replace(now, dtype="int2", block=0),
        ]
        is_dynamic = plan.scheme.activations == DYNAMIC
        return now, [
            form
            for form in forms
            if columns % (form.block or 8 // BITS[form.dtype]) == 0
            if all(form.dtype in (rule.blocks if form.block else rule.dynamic) for rule in rules) * is_dynamic
            or not (is_dynamic or form.block)
        ]
    if weights.lookups or not all(map(plan.is_integer, readers)):
        return WeightForm(FLOAT), []
    per_channel = plan.per_channel(readers[0])
    takes_int4 = all(
        plan.precision[op] in rule.int4_weights and (rule.int4_per_channel or not per_channel)
        for op, rule in zip(readers, rules, strict=True)
    )
    return WeightForm(plan.weight_type(readers[0]), per_channel), [WeightForm("int4", per_channel)] * takes_int4


def _readers(weights: WeightSet) -> list[Op]:
    return [*weights.layers, *weights.lookups]


def _matrix(weights: WeightSet) -> Array:
    return next(iter(weights.layers.values()), AS_A_LAYER).matrix(weights.weights.values)


def _rows(weights: WeightSet) -> int:
    """How often a run uses each weight."""
    return sum(op.outputs[0].size // weights.weights.shape[layer.out_axis] for op, layer in weights.layers.items()) + 1


def _rounded(matrix: Array, form: WeightForm) -> Array:
    scales = scales_for(matrix, form)
    return np.asarray(round_to_form(matrix, scales, form) * each_weight(scales, matrix.shape[2]))


def _bytes(matrix: Array, form: WeightForm) -> int:
    """With the scales: float16 for blocks, and for a row float32 with an int64 zero point."""
    scales = 2 * matrix.size // form.block if form.block else 12 * matrix.size // matrix.shape[2] * form.per_channel
    return matrix.size * BITS[form.dtype] // 8 + scales * form.dtype.startswith("int")
