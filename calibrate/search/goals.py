"""All the goals of one run together. Size and memory come first; accuracy is sought within them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from calibrate.candidate import Candidate
from calibrate.plan.records import Override
from calibrate.runtime.reference import Reference
from calibrate.search import Outcome, meet_goal
from calibrate.search.arena import meet_within_arena
from calibrate.search.size import Narrowing
from qtools.text import counted

Overrides = Mapping[str, Override]

_ROUNDS = 4


def meet_goals(candidate: Candidate, reference: Reference, refit: Callable[[Overrides], Candidate]) -> Outcome:
    options = candidate.context.options

    def meet_others(start: Candidate, held: Overrides) -> Outcome:
        def again(raised: Overrides) -> Candidate:
            return refit({**held, **{name: override.after(held.get(name)) for name, override in raised.items()}})

        if options.max_arena:
            return meet_within_arena(start, reference, again)
        return meet_goal(start, reference, again) if options.has_goal else Outcome(start, True, "")

    if not (limit := options.max_size):
        return meet_others(candidate, {})
    narrowing, held, excess = Narrowing(candidate, reference), dict[str, Override](), len(candidate.content) - limit
    for number in range(_ROUNDS):  # biases, scales and other goals' operators take a little more than was reckoned
        held = narrowing.saving(excess if number < _ROUNDS - 1 else len(candidate.content))
        outcome = meet_others(refit(held) if held else candidate, held)
        size = len(outcome.candidate.content)
        if size <= limit or narrowing.is_everything(held):
            break
        excess = narrowing.saved_by(held) + size - limit if held else size - limit
    figures = f"{size:,} bytes (goal {limit:,})"
    how = f", with narrower weights in {counted(len(held), 'layer')}" * bool(held)
    if size > limit:
        return Outcome(
            outcome.candidate, False, f"Goal not met: the smallest model has {figures}{how}. {outcome.sentence}".strip()
        )
    return replace(outcome, sentence=f"{outcome.sentence or 'Goal met.'} The file has {figures}{how}.")
