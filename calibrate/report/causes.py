"""The causes of lost accuracy: how each is recognized, said and mended."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrate.prepare.masks.trace import SMALLEST_FILL
from calibrate.recipe import Recipe, recipe_text
from calibrate.report.layers import Layer
from calibrate.report.outputs import Scores
from calibrate.report.study import Study
from qtools.graph import Op, Tensor
from qtools.text import shorten

_MASK_STEP = 1.0  # logits this coarse are of no use
_MASK_REACH = 6  # operators between the constant and the softmax
_UNEVEN = 6  # the widest channel over the median one, or the largest part of a join over the smallest
_SAME_DB = 5  # a part this near to a layer's whole error explains it
_DROWNED_DB, _DROWNED_RATIO = 15, 16
_FAR_TOO_WIDE = 16  # times the span of the values: a fault whatever else adds to the layer's error
_MOST_PINNED = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of lost accuracy. docs/reports.md lists the values of `cause`."""

    tensor: str
    cause: str
    sentence: str
    fix: str
    recipe: str = ""  # TOML for --recipe, where the fix calls for it
    share: float | None = None  # of the output error

    def __str__(self) -> str:
        share = "" if self.share is None else f" This causes {self.share:.0%} of the output error."
        return f"{self.sentence}{share} {self.fix}" + (f"\n{self.recipe}" if self.recipe else "")


class Context:
    """The float graph around the layers."""

    def __init__(self, study: Study, layers: list[Layer]) -> None:
        graphs = [study.original.runnable.model.graphs[index] for index in study.pairing.graphs]
        self.table, self.layers = study.table, {layer.pair.original: layer for layer in layers}
        self.makers = {tensor: op for graph in graphs for tensor, op in graph.producers().items()}
        self.readers = {tensor: ops for graph in graphs for tensor, ops in graph.consumers().items()}

    def sources(self, tensor: Tensor) -> list[Tensor]:
        return self.makers[tensor].operands if tensor in self.makers else []

    def moves(self, op: Op) -> bool:
        rule = self.table.get(op)
        return bool(rule and rule.shares_encoding)

    def is_join(self, op: Op) -> bool:
        rule = self.table.get(op)
        return bool(rule and rule.joins)

    @cached_property
    def too_wide(self) -> list[Layer]:
        """Layers whose range is far wider than their values, unless it is fixed, or suits the input that shares it."""
        found: dict[Tensor, Layer] = {}
        for tensor, layer in self.layers.items():
            rule = layer.pair.op and self.table.get(layer.pair.op)
            is_sound = rule and (rule.fixed or (rule.shares_encoding and found.keys().isdisjoint(self.sources(tensor))))
            if layer.is_wide and not is_sound:
                found[tensor] = layer
        return list(found.values())

    @cached_property
    def masks(self) -> dict[Tensor, tuple[Layer, Tensor]]:
        """For the tensors around each ruined softmax input: the first such input with that constant, and it."""
        found: dict[Tensor, tuple[Layer, Tensor]] = {}
        first: dict[Tensor, Layer] = {}
        for logits in self.layers.values():
            if logits.pair.is_logits and logits.pair.encoding and logits.pair.encoding[0] > _MASK_STEP:
                near = ring = [logits.pair.original]
                for _ in range(_MASK_REACH):
                    weightless = (t for t in ring if t in self.makers and not self.table.layer(self.makers[t]))
                    ring = list(dict.fromkeys(source for t in weightless for source in self.sources(t)))
                    near = near + ring
                if constant := next(filter(_is_huge, near), None):
                    coarse = [
                        t for t in near if t in self.layers and self.layers[t].pair.encoding == logits.pair.encoding
                    ]
                    huge = [t for t in near if t in self.layers and self.layers[t].observed[0] < -SMALLEST_FILL]
                    after = [t for op in self.readers[logits.pair.original] for t in op.outputs]
                    found |= dict.fromkeys(coarse + huge + after, (first.setdefault(constant, logits), constant))
        return found


def explain(layer: Layer, context: Context) -> Finding:
    checks = (_mask, _scale_mismatch, _joined, _wide_range, _clipping, _channel_imbalance, _weights)
    found = (check(layer, context) for check in checks) if layer.pair.encoding else ()
    return next(filter(None, found), None) or _sensitive(layer)


def _mask(layer: Layer, context: Context) -> Finding | None:
    if layer.pair.original not in context.masks:
        return None
    logits, constant = context.masks[layer.pair.original]
    return Finding(
        tensor=logits.name,
        cause="mask",
        sentence=f"{_quoted(logits.name)} feeds a softmax and holds a mask of {constant.values.min():.3g}, from "
        f"{_quoted(constant.name)}. That stretches its step to {_step(logits):.3g}, which rounds the real logits away.",
        fix="Quantize the float model with `qtools calibrate`, which shrinks masks, or export it with a mask near -30.",
    )


def _scale_mismatch(layer: Layer, context: Context) -> Finding | None:
    if layer.wrong_by is None:
        return None
    return Finding(
        tensor=layer.name,
        cause="scale_mismatch",
        sentence=f"A scale of the layer {_quoted(layer.name)} is {layer.wrong_by:.3g} times the one that the biases "
        "and tensors next to it were encoded for, as if it was changed after quantization.",
        fix="Quantize the float model again. To set a scale, pin it in a --recipe, so that its neighbours follow.",
    )


def _joined(layer: Layer, context: Context) -> Finding | None:
    """A small part of a join, or the join itself."""
    tensor = layer.pair.original
    while not ((op := context.makers.get(tensor)) and context.is_join(op)):
        readers = context.readers[tensor]
        if len(readers) != 1 or not context.moves(readers[0]):
            return None
        tensor = readers[0].outputs[0]
    parts, whole = [context.layers[t] for t in op.operands if t in context.layers], context.layers.get(tensor)
    if not (whole and parts[1:] and whole.pair.encoding):
        return None
    small, large = min(parts, key=_reach), max(parts, key=_reach)
    if _reach(small) * _UNEVEN > _reach(large) or (layer is not whole and not layer.is_wide):
        return None
    return Finding(
        tensor=whole.name,
        cause="joined_ranges",
        sentence=f"{_quoted(whole.name)} joins {_quoted(small.name)} ({_span(*small.observed)}) with "
        f"{_quoted(large.name)} ({_span(*large.observed)}) under one step of {_step(whole):.3g}, "
        "too coarse for the smaller values.",
        fix="Bring the parts to like ranges in the model, or give the join more bits with --recipe:",
        recipe=_precision(whole),
    )


def _wide_range(layer: Layer, context: Context) -> Finding | None:
    wide = context.too_wide
    if layer not in wide or not (layer.fill * _FAR_TOO_WIDE < 1 or _explains(layer, "rounding")):
        return None
    # An outlier widens everything after the place where it enters.
    while earlier := [other for other in wide if other.pair.original in context.sources(layer.pair.original)]:
        layer = min(earlier, key=lambda other: other.fill)
    is_few = len(wide) <= _MOST_PINNED
    return Finding(
        tensor=layer.name,
        cause="wide_range",
        sentence=f"The range of {_quoted(layer.name)}, {_span(*layer.pair.limits)}, is {1 / layer.fill:.0f} times as "
        f"wide as its values, {_span(*layer.observed)}, which use {len(layer.sums['levels'])} of its levels. "
        + (f"In all, {len(wide)} tensors have such a range. " if wide[1:] else "")
        + "An outlier or a wrongly scaled sample in the calibration data does this.",
        fix="Check the calibration data, and run `qtools calibrate` at the default effort, which sets outliers "
        "aside." + (" Or set the range with --recipe:" if is_few else ""),
        recipe="\n\n".join(map(_range, wide)) if is_few else "",
    )


def _clipping(layer: Layer, context: Context) -> Finding | None:
    if not layer.clipped or not _explains(layer, "clipping") or layer.sums["clipping"] < 2 * layer.sums["rounding"]:
        return None
    return Finding(
        tensor=layer.name,
        cause="clipping",
        sentence=f"{layer.clipped * 100:.3g}% of the values of {_quoted(layer.name)} are clipped: they run from "
        f"{_span(*layer.observed)}, and its range is {_span(*layer.pair.limits)}.",
        fix="Calibrate on data like this, preprocessed the same way. Or widen the range with --recipe:",
        recipe=_range(layer),
    )


def _channel_imbalance(layer: Layer, context: Context) -> Finding | None:
    # The weights that undo an imbalance are as uneven, so their error has the same cause.
    if layer.weights and layer.pair.op and not _explains(layer, "rounding"):
        if not layer.weights.per_channel:
            return None
        layer = context.layers.get(layer.pair.op.operands[0], layer)
    if (spread := layer.channel_spread or 0) < _UNEVEN or not layer.pair.encoding:
        return None
    return Finding(
        tensor=layer.name,
        cause="channel_imbalance",
        sentence=f"The channels of {_quoted(layer.name)} share one scale, but the widest spans {spread:.0f} times "
        "as much as the median one, so the narrow ones get few levels.",
        fix="Run `qtools calibrate` at the default effort, which equalizes channels where the graph allows. "
        "If this remains, give the layer more bits with --recipe:",
        recipe=_precision(layer, *context.readers[layer.pair.original]),
    )


def _weights(layer: Layer, context: Context) -> Finding | None:
    if not layer.weights or _explains(layer, "rounding"):
        return None
    advice = "at the default effort, with --weights int8"
    if not layer.weights.per_channel:
        is_dense = layer.pair.op and layer.pair.op.kind == "FULLY_CONNECTED"
        advice = "without --per-tensor" + ", and for tflm with --dense-scales per-channel" * bool(is_dense)
    return Finding(
        tensor=layer.name,
        cause="weights",
        sentence=f"The layer {_quoted(layer.name)} loses more in its weights (SQNR {layer.weights.sqnr_db:.1f} dB) "
        f"and bias than in rounding its result: on its own it has an SQNR of {layer.own_sqnr_db:.1f} dB.",
        fix=f"Run `qtools calibrate` {advice}. If this remains, keep the layer in float with --recipe:",
        recipe=_precision(layer, precision="float32"),
    )


def _sensitive(layer: Layer) -> Finding:
    return Finding(
        tensor=layer.name,
        cause="sensitive",
        sentence=f"The output is sensitive to {_quoted(layer.name)}, which on its own has an SQNR of "
        f"{layer.own_sqnr_db:.1f} dB.",
        fix="Let --min-sqnr DB choose the layers that need more bits, or raise this one with --recipe:"
        if layer.pair.op
        else "Give the input more bits with --activations int16.",
        recipe=_precision(layer),
    )


def spread_out(scores: Scores, layers: list[Layer]) -> Finding:
    worst = min(scores.outputs, key=lambda row: row["sqnr_db"])["name"]
    top = max(layers, key=lambda layer: layer.share or 0, default=None)
    where = "could not be traced to a layer."
    if top and top.share:
        where = f"builds up over many layers; the largest part, {top.share:.0%}, comes from {_quoted(top.name)}."
    return Finding(
        tensor=top.name if top and top.share else scores.tensors[worst].name,
        cause="accumulated",
        sentence=f"The error of the output {_quoted(worst)} {where}",
        fix="Try --effort max or --activations int16, or let --min-sqnr DB choose the layers that need more bits.",
    )


def drowned_slices(scores: Scores, context: Context) -> Iterator[Finding]:
    """Small values in an output whose step suits large ones. The output's own SQNR does not show them."""
    for label, tensor in scores.tensors.items():
        slices = [row for row in scores.slices if row["output"] == label]
        reach = [max(-row["min"], row["max"]) for row in slices]
        lost = [
            row
            for row, size in zip(slices, reach, strict=True)
            if row["sqnr_db"] < _DROWNED_DB and 0 < size * _DROWNED_RATIO < max(reach)
        ]
        source = tensor
        while (op := context.makers.get(source)) and context.moves(op) and not context.is_join(op):
            source = op.operands[0]
        layer, is_joined = context.layers.get(tensor), bool(op and context.is_join(op))
        # Among probabilities or scores, small ones are just classes that this data lacks.
        is_scores = not is_joined and all(row["min"] >= 0 and row["max"] <= 1 for row in slices)
        if lost and layer and layer.pair.encoding and not is_scores:
            indices = ", ".join(str(row["index"]) for row in lost[:8]) + (" and more" if lost[8:] else "")
            yield Finding(
                tensor=tensor.name,
                cause="joined_ranges",
                sentence=f"The output {_quoted(label)} holds values of very different ranges under one step of "
                f"{_step(layer):.3g}. At index {indices} of axis {lost[0]['axis']} they run from "
                f"{_span(min(row['min'] for row in lost), max(row['max'] for row in lost))} and their SQNR falls to "
                f"{min(row['sqnr_db'] for row in lost):.1f} dB, beside values of up to {max(reach):.3g}.",
                fix="Run `qtools calibrate` with float outputs, which keep each part's scale, or --split-outputs."
                if is_joined
                else "Bring the columns to like ranges in the model, or give the output more bits with --recipe:",
                recipe="" if is_joined else _precision(context.layers.get(source, layer)),
            )


def _explains(layer: Layer, noise: str) -> bool:
    own = layer.below_signal("noise") if layer.own_sqnr_db is None else layer.own_sqnr_db
    return layer.below_signal(noise) < own + _SAME_DB


def _is_huge(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.dtype == "float32" and bool(np.any(np.abs(tensor.values) >= SMALLEST_FILL))


def _reach(layer: Layer) -> float:
    return max(map(abs, layer.observed))


def _step(layer: Layer) -> float:
    return layer.pair.encoding[0] if layer.pair.encoding else 0.0


def _quoted(name: str) -> str:
    return f"'{shorten(name)}'"


def _span(low: float, high: float) -> str:
    return f"{low + 0:.3g} to {high + 0:.3g}"


def _toml(recipe: Recipe) -> str:
    """Without the version line, so that the text can be added to a recipe."""
    return recipe_text({}, recipe).partition("\n")[2].strip()


def _range(layer: Layer) -> str:
    low, high = (float(f"{layer.sums[key]:.4g}") for key in ("float_low", "float_high"))
    return _toml(Recipe(tensors=({"name": glob.escape(layer.name), "range": [min(low, 0.0), max(high, 0.0)]},)))


def _precision(layer: Layer, *readers: Op, precision: str | None = None) -> str:
    precision = precision or ("float32" if layer.pair.quantized.dtype == "int16" else "int16")
    names = [op.outputs[0].name for op in (layer.pair.op, *readers) if op and op.outputs]
    return _toml(Recipe(tuple({"name": glob.escape(name), "precision": precision} for name in names)))
