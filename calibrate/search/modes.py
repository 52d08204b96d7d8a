"""Whole ways to quantize, which `--activations auto` and the goals choose among."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from calibrate.load import Loaded
from calibrate.plan.cost import plan_cost, sketch_cost
from calibrate.plan.records import op_name
from calibrate.refine.selection import Selection
from calibrate.rules.rule import DYNAMIC, FLOAT, INT8, INT16
from calibrate.runtime.reference import POOR_DB
from calibrate.targets.costs import family_of
from qtools.errors import InputError
from qtools.graph import Op

_AS_FAST, _SLOWEST_RESCUE = 1.1, 1.25  # times the fastest
_LEAST_RESCUE_DB = 3.0
_WORTH_MIXING = 0.85  # of the time of dynamic throughout
_CONVOLUTIONS, _BETWEEN_THEM = ("convolution", "depthwise"), ("arithmetic", "move", "reshape", "curve")

Quantize = Callable[[Loaded], Selection]


@dataclass(frozen=True)
class Mode:
    words: str
    loaded: Loaded
    cost: float  # predicted


def choose_mode(loaded: Loaded, quantize: Quantize) -> Selection:
    """The most accurate mode that is predicted to be about as fast as the fastest. If its result is poor, a somewhat
    slower one may replace it. No timing decides, so the bytes are the same on every run."""
    modes = _modes(loaded)
    fastest = min(mode.cost for mode in modes)
    first = next(mode for mode in modes if mode.cost <= _AS_FAST * fastest)
    chosen, selection = first, quantize(first.loaded)
    others = ", ".join(f"{mode.words} {mode.cost / first.cost:.2g}" for mode in modes if mode is not first)
    reason = f"the most accurate of the fastest (predicted time beside it: {others})" if others else "the only one here"
    if selection.goal:
        return _with_note(*_best_for_goal(modes, first, selection, quantize))
    if (
        len(loaded.context.samples)
        and (score := _score(selection, loaded)) < POOR_DB
        and not loaded.reference.next_tokens
    ):
        for mode in (mode for mode in modes[: modes.index(first)] if mode.cost <= _SLOWEST_RESCUE * fastest):
            if (better := _score(other := quantize(mode.loaded), loaded)) > score + _LEAST_RESCUE_DB:
                chosen, selection = mode, other
                reason = (
                    f"which gives {better:.1f} dB where {first.words} gives {score:.1f}, "
                    f"in {mode.cost / first.cost:.2g} times its predicted time"
                )
                break
    return _with_note(chosen, selection, reason)


def compare_with_uniform(loaded: Loaded, selection: Selection, quantize: Quantize) -> Selection:
    """A mix that was searched from int8 gives way to another mode that meets the goal at a lower cost."""
    options = loaded.context.options
    if options.activations != INT8 or options.statistics or options.save_statistics or options.recipe:
        return selection
    modes = _modes(loaded)
    first = next(mode for mode in modes if mode.loaded.context.options.activations == INT8)
    chosen, selection, reason = _best_for_goal(modes, first, selection, quantize)
    return selection if chosen is first else _with_note(chosen, selection, reason)


def _best_for_goal(
    modes: list[Mode], first: Mode, selection: Selection, quantize: Quantize
) -> tuple[Mode, Selection, str]:
    def rank(own: Selection) -> tuple[bool, float]:
        return not (own.goal and own.goal.met), plan_cost(own.candidate.plan, first.loaded.context.target)

    chosen, is_mixed = first, len(set(selection.candidate.scheme.precisions.values())) > 0
    for mode in sorted(modes[: modes.index(first)], key=lambda mode: mode.cost):
        if rank(selection)[0] or (is_mixed and mode.cost < rank(selection)[1]):
            other = quantize(mode.loaded)
            if not rank(other)[0] and rank(other) < rank(selection):
                chosen, selection = mode, other
    is_met = selection.goal and selection.goal.met
    return chosen, selection, "which meets the goal in the least predicted time" if is_met else "the fastest"


def _with_note(mode: Mode, selection: Selection, reason: str) -> Selection:
    candidate = selection.candidate
    note = f"Chose {mode.words} (--activations {mode.loaded.context.options.activations}), {reason}."
    context = mode.loaded.context  # the saved recipe is to give the same model
    context = replace(context, recipe=replace(context.recipe, activations=context.options.activations))
    noted = replace(candidate, remarks=(*candidate.remarks, note))
    return replace(selection, candidate=noted, loaded=replace(mode.loaded, context=context))


def _score(selection: Selection, loaded: Loaded) -> float:
    candidate = selection.candidate
    return loaded.reference.measure(candidate.content, candidate.context.runtime_for(candidate.model)).score


def _modes(loaded: Loaded) -> list[Mode]:
    """Those that the options allow, the most accurate first."""
    context, modes, faults = loaded.context, list[Mode](), list[InputError]()
    wider = (FLOAT,) if context.options.weights == "float16" else (INT16, DYNAMIC)
    for activations in (*wider, INT8):
        try:
            variant = loaded.with_activations(activations)
        except InputError as fault:
            faults.append(fault)
            continue
        cost = sketch_cost(variant.original, context.target, lambda op, form=activations: form)  # type: ignore[misc]
        modes.append(Mode(activations, variant, cost))
        if activations == DYNAMIC:
            with suppress(InputError):
                modes += _mixed(loaded, modes[-1])
    if not modes:
        raise faults[-1]
    return modes


def _mixed(loaded: Loaded, dynamic: Mode) -> Iterator[Mode]:
    """Convolutions are fastest in int8, and lose little there. A transformer beside them stays dynamic."""
    loaded.with_activations(INT8)
    context, model, integer = dynamic.loaded.context, loaded.original, set[Op]()
    for graph in model.graphs:
        producers = graph.producers()
        for op in graph.ops:
            sources = [producers.get(t) for t in op.operands if t.dtype == FLOAT and not t.is_constant]
            follows = family_of(op, context.table) in _BETWEEN_THEM and sources and integer.issuperset(sources)
            if (follows or family_of(op, context.table) in _CONVOLUTIONS) and not context.table.objection(op, INT8):
                integer.add(op)
    has_attention = any(family_of(op, context.table) == "product" for op in model.ops())
    cost = sketch_cost(model, context.target, lambda op: INT8 if op in integer else DYNAMIC)
    if has_attention and cost < _WORTH_MIXING * dynamic.cost:
        entries = tuple({"name": op_name(op), "precision": INT8} for op in model.ops() if op in integer)
        recipe = replace(context.recipe, operators=entries + context.recipe.operators)
        yield Mode(
            "int8 convolutions and the rest dynamic",
            replace(dynamic.loaded, context=replace(context, recipe=recipe)),
            cost,
        )
