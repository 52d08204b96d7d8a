"""Quantized weights beside float activations: read by a dynamic kernel, or dequantized for the float one."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from calibrate.methods.pairs import pair_peaks
from calibrate.methods.scales import round_by_scales, search_scales
from calibrate.methods.smoothing import Smoothing
from calibrate.methods.weights import IntegerWeights
from calibrate.plan import Plan
from calibrate.plan.records import WeightForm
from calibrate.rules.layer import Layer
from calibrate.rules.rule import BLOCKS, DYNAMIC, FLOAT
from calibrate.rules.weight_sets import WeightSet
from qtools.dtypes import Array
from qtools.formats import release_mapped_pages
from qtools.graph import Graph, Op, Quantization, Tensor
from qtools.graph.splice import Ops

AS_A_LAYER = Layer(0, 1, 2, out_axis=0, in_axis=1)  # a table
_DEQUANTIZE_VERSIONS = {"float16": 3, "int8": 5, "int4": 6, "int2": 7}
_FEWEST_HALVED = 1024  # values; a smaller constant does not repay its DEQUANTIZE


def scales_for(matrix: Array, form: WeightForm, importance: Array | None = None) -> Array:
    """[groups, out, blocks or 1]"""
    if form.per_channel:
        rows = matrix.reshape(-1, matrix.shape[2])
        scales = search_scales(rows, form.dtype, form.block, importance).reshape(*matrix.shape[:2], -1)
    else:
        scales = np.full((*matrix.shape[:2], 1), search_scales(matrix.reshape(1, -1), form.dtype).item(), np.float32)
    if not form.limits_pairs:
        return scales
    least = pair_peaks(matrix)[..., None] / np.float32(127)
    return np.asarray(np.maximum(scales, least if form.per_channel else least.max()))


def round_to_form(matrix: Array, scales: Array, form: WeightForm) -> Array:
    rows = round_by_scales(matrix.reshape(-1, matrix.shape[2]), scales.reshape(-1, scales.shape[2]), form.dtype)
    return rows.reshape(matrix.shape)


@dataclass
class WeightStore:
    """Makes each constant once for all graphs, and each smoothed input once for all its readers."""

    plan: Plan
    fitted: Mapping[Op, IntegerWeights]
    constants: dict[tuple[WeightSet, WeightForm], Tensor] = field(default_factory=dict)
    made: dict[tuple[Graph | None, object, object], Tensor] = field(default_factory=dict)

    def round_all(self, jobs: int) -> None:
        """Ahead of time and side by side. NumPy lets go of the interpreter's lock."""
        firsts = {(self.plan.weight_sets[op], form): op for op, form in self.plan.stored.items()}
        with ThreadPoolExecutor(jobs) as threads:
            list(threads.map(lambda op: self._constant(op, self._fitted_reader(op)), firsts.values()))

    def ops_for(self, op: Op, twin: Op, graph: Graph | None = None) -> list[Op]:
        """What takes the place of `twin`, the float counterpart of the plan's operator `op` in that graph."""
        twin, ops = replace(twin, inputs=list(twin.inputs), options=dict(twin.options)), list[Op]()
        if op not in self.plan.stored:
            return [*self._halved(op, twin, graph), twin]
        form, weights, rule = self.plan.stored[op], self.plan.weight_sets[op], self.plan.table.rules[op.kind]
        layer, fitted = weights.layers.get(op), self._fitted_reader(op)
        index = layer.weights if layer else rule.data_inputs(op)[0]
        key = (graph, weights, form)
        stored = self.made.setdefault(key, replace(self._constant(op, fitted), name=twin.input(index).name))
        kernels, is_dynamic = self.plan.table.float_kernels, self.plan.precision[op] == DYNAMIC
        if is_dynamic or form.dtype in (rule.weight_only if layer else rule.dynamic):
            twin.inputs[index], twin.version = stored, max(twin.version, rule.dynamic[form.dtype])
            twin.options |= rule.options.get(DYNAMIC, {}) if is_dynamic else {}
            twin.options |= rule.options.get(BLOCKS, {}) if form.block else {}
            if is_dynamic and kernels.per_row and not form.block and not (fitted and self.fitted[fitted].one_range):
                twin.options[kernels.per_row] = 1
        else:
            twin.inputs[index] = self._dequantized(stored, ops, graph)
        smoothing = fitted and self.fitted[fitted].smoothing
        if layer and fitted:
            self._correct_bias(op, twin, layer, fitted)
        if layer and smoothing:
            twin.inputs[layer.data] = self._smoothed(twin.input(layer.data), smoothing, ops, graph)
        elif smoothing:  # a tied table holds the factors of the layer that it is the weights of
            after = Ops(twin.outputs[0])
            twin.outputs = [after.stem.like(f"{after.stem.name}/smoothed")]
            after.add(kernels.multiply, *twin.outputs, 1 / smoothing.factors)
            return [*ops, twin, *after.finish()]
        return [*ops, twin]

    def _fitted_reader(self, op: Op) -> Op | None:
        return next((other for other in (op, *self.plan.sharing(op)) if other in self.fitted), None)

    def _constant(self, op: Op, fitted: Op | None) -> Tensor:
        form, weights = self.plan.stored[op], self.plan.weight_sets[op]
        if (weights, form) in self.constants:
            return self.constants[weights, form]
        source, layer = weights.weights, next(iter(weights.layers.values()), AS_A_LAYER)
        if form.dtype == "float16":
            stored = Tensor.constant(source.name, _within_float16(source.values), form.dtype)
        else:
            if fitted:
                integers, scales = self.fitted[fitted].matrix, self.fitted[fitted].scales
            else:
                matrix = layer.matrix(source.values)
                scales = scales_for(matrix, form)
                integers = round_to_form(matrix, scales, form)
                release_mapped_pages()
            if form.block:
                quantization = Quantization.in_blocks(scales[0].astype(np.float16), form.block)
            else:
                quantization = Quantization.of(scales.ravel()[: None if form.per_channel else 1], 0, layer.out_axis)
            values = integers[0] if form.block else layer.from_matrix(integers, source.shape)
            stored = Tensor.constant(source.name, values, form.dtype, quantization)
        return self.constants.setdefault((weights, form), stored)

    def _dequantized(self, stored: Tensor, ops: list[Op], graph: Graph | None) -> Tensor:
        if (key := (graph, stored, FLOAT)) not in self.made:
            self.made[key] = stored.like(f"{stored.name}/{FLOAT}", dtype=FLOAT, quantization=None)
            options = dict(self.plan.table.float_kernels.expansion)
            ops.append(Op("DEQUANTIZE", [stored], [self.made[key]], options, _DEQUANTIZE_VERSIONS[stored.dtype]))
        return self.made[key]

    def _correct_bias(self, op: Op, twin: Op, layer: Layer, fitted: Op) -> None:
        """A reader that was not fitted itself takes the same change as the one that was."""
        own, theirs = (reader.optional_input(layer.bias) for reader in (op, fitted))
        bias = self.fitted[fitted].bias.ravel()
        if op is not fitted:
            bias = bias + ((own.values.ravel() if own else 0) - (theirs.values.ravel() if theirs else 0))
        if own or bias.any():
            twin.inputs += [None] * (layer.bias + 1 - len(twin.inputs))
            twin.inputs[layer.bias] = Tensor.constant(own.name if own else f"{op.outputs[0].name}/bias", bias)

    def _smoothed(self, source: Tensor, smoothing: Smoothing, ops: list[Op], graph: Graph | None) -> Tensor:
        if (key := (graph, source, smoothing)) not in self.made:
            new, kernels = Ops(source.like(short_name(source))), self.plan.table.float_kernels
            self.made[key] = new.add(kernels.multiply, source, 1 / smoothing.factors)
            if smoothing.shift is not None:
                self.made[key] = new.add(kernels.add, self.made[key], -smoothing.shift / smoothing.factors)
            ops += new
        return self.made[key]

    def _halved(self, op: Op, twin: Op, graph: Graph | None) -> list[Op]:
        """Other large constants, such as a table of positions or a recurrent layer's weights, become float16."""
        config, rule, ops = self.plan.scheme.config(op), self.plan.table.get(op), list[Op]()
        if config.activations not in (DYNAMIC, FLOAT) or config.weights == FLOAT or not rule:
            return ops
        for index, tensor in enumerate(twin.inputs if rule.adds or rule.recurrent else []):
            is_large = tensor and tensor.is_constant and tensor.dtype == FLOAT and tensor.size >= _FEWEST_HALVED
            if tensor and is_large and len(tensor.shape) > 1 and 2.0**-8 < np.abs(tensor.values).max() < 2.0**8:
                halved = Tensor.constant(tensor.name, tensor.values, "float16")
                twin.inputs[index] = self._dequantized(self.made.setdefault((graph, tensor, None), halved), ops, graph)
        return ops


def short_name(tensor: Tensor) -> str:
    """Converters join the names of all that they fused, and a model has three new tensors for each smoothed one."""
    return tensor.name.rstrip(";").rpartition(";")[2][-40:]


def _within_float16(values: Array) -> Array:
    most = float(np.finfo(np.float16).max)
    return np.asarray(np.clip(values, -most, most))
