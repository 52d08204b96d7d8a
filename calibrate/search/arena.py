"""--max-arena: narrow the operators around the fullest moments until TFLite Micro's arena fits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from calibrate.candidate import Candidate
from calibrate.plan.records import Override, op_name
from calibrate.rules.rule import FLOAT, INT8, INT16
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.arena import lifetimes, stored_size
from calibrate.runtime.reference import Reference
from calibrate.search import Outcome, meet_goal
from qtools.errors import QtoolsError
from qtools.graph import Graph, Op, Tensor
from qtools.text import counted, shorten

Overrides = Mapping[str, Override]

_REASON = "to fit --max-arena"


def meet_within_arena(candidate: Candidate, reference: Reference, refit: Callable[[Overrides], Candidate]) -> Outcome:
    """Memory comes first: a goal for accuracy is met with the operators that have room to grow, or not at all."""
    options = candidate.context.options
    limit, held = options.max_arena or 0, dict[str, Override]()
    outcome = Outcome(candidate, True, "")
    while True:  # each round holds at least one more operator, or holds it narrower
        if options.has_goal:
            outcome = meet_goal(outcome.candidate, reference, lambda raised: refit({**raised, **held}))
        size, narrowed = _narrow(outcome.candidate, limit)
        if narrowed.items() <= held.items():
            break
        held.update(narrowed)
        outcome = Outcome(refit(held), True, "")
    how = f", with {counted(len(held), 'operator')} narrowed" * bool(held)
    figures = f"an arena of {size:,} bytes (goal {limit:,}){how}"
    if size <= limit:
        verdict = f"{outcome.sentence} It fits in" if options.has_goal else "Goal met:"
        return replace(outcome, sentence=f"{verdict} {figures}.")
    accuracy = f" As for accuracy: {outcome.sentence}" * options.has_goal
    return Outcome(
        outcome.candidate, False, f"Goal not met: it needs {figures}. {_fullest(outcome.candidate)}{accuracy}"
    )


def _narrow(candidate: Candidate, limit: int) -> tuple[int, dict[str, Override]]:
    """The candidate's arena, and the overrides that bring it within the limit, or else closest to it."""
    first = smallest = size = _arena(candidate)
    best, overrides = dict[str, Override](), dict[str, Override]()
    while size > limit:
        more = {op_name(op): _held_at(level) for op, level in _crowding(candidate, size - limit)}
        if more.items() <= overrides.items():
            break
        overrides = overrides | more
        candidate = candidate.with_overrides(more)
        if (size := _arena(candidate)) < smallest:
            smallest, best = size, overrides
    return first, best


def _held_at(level: str) -> Override:
    return replace(Override.to(level, _REASON), is_binding=True)


def _arena(candidate: Candidate) -> int:
    context = candidate.context
    try:
        verified = context.target.verify(candidate.content, context.workers)
    except RuntimeFailure as failure:
        raise QtoolsError(f"The quantized model does not load, so nothing was written: {failure}.") from None
    if verified.arena is None:
        raise QtoolsError(f"--max-arena cannot be judged. {verified.missing_tool or ' '.join(verified.warnings)}")
    return verified.arena.size


def _crowding(candidate: Candidate, excess: int) -> Iterator[tuple[Op, str]]:
    """The operators that make or read the largest wide tensors wherever too much is alive, each with its next width."""
    originals = {twin: op for op, twin in candidate.rewritten.twins.items()}
    for graph in candidate.rewritten.model.graphs:
        moments = _alive(graph)
        ceiling = max(map(_bytes, moments), default=0) - excess
        for tensors in moments:
            over = _bytes(tensors) - ceiling
            for tensor in sorted((t for t in tensors if t.dtype in (INT16, FLOAT)), key=stored_size, reverse=True):
                users = [originals[op] for op in _users(graph, tensor, originals)] if over > 0 else []
                lower = [(op, level) for op in users if (level := _narrower(candidate, op, tensor.dtype))]
                over -= stored_size(tensor) // 2 * bool(lower)
                yield from lower


def _users(graph: Graph, tensor: Tensor, originals: Mapping[Op, Op]) -> list[Op]:
    return [op for op in graph.ops if op in originals and tensor in (*op.operands, *op.outputs)]


def _narrower(candidate: Candidate, op: Op, dtype: str) -> str | None:
    override = candidate.scheme.overrides.get(op_name(op))
    if candidate.plan.precision.get(op) != dtype or (override and override.by_recipe):
        return None
    levels = (INT16, INT8) if dtype == FLOAT else (INT8,)
    return next((level for level in levels if not candidate.context.table.objection(op, level)), None)


def _alive(graph: Graph) -> list[list[Tensor]]:
    """During each operator."""
    spans = lifetimes(graph)
    return [[tensor for tensor, span in spans.items() if step in span] for step in range(len(graph.ops))]


def _bytes(tensors: list[Tensor]) -> int:
    return sum(map(stored_size, tensors))


def _fullest(candidate: Candidate) -> str:
    graph = candidate.rewritten.model.graphs[0]
    if candidate.context.target.has_npu or not graph.ops:
        return "No smaller one was found."
    op, size = max(zip(graph.ops, map(_bytes, _alive(graph)), strict=True), key=lambda pair: pair[1])
    return f"Activations alone take {size:,} bytes at {op.label} {shorten(op_name(op), 40)!r}."
