"""Mixed precision by goal: raise the fewest and cheapest operators until the real runtime is accurate enough."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from calibrate.candidate import Candidate
from calibrate.plan.cost import plan_cost
from calibrate.plan.records import Override, Plan, op_name
from calibrate.rules.rule import DYNAMIC, FLOAT, INT16
from calibrate.runtime.reference import Reference
from calibrate.search.assignments import Assignment, Assignments
from calibrate.search.judging import Verdict, judge, with_more_samples
from calibrate.search.ranking import Search
from calibrate.search.sensitivity import Sensitivity
from qtools.graph import Op

__all__ = ["Outcome", "meet_goal"]

_ROUNDS = 5  # each refits the layers and runs every sample
_CLOSE_DB = 0.5  # a surplus this small is not worth another round
_LEAST_STEP_DB = 0.1


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    met: bool
    sentence: str


def meet_goal(
    candidate: Candidate, reference: Reference, refit: Callable[[Mapping[str, Override]], Candidate]
) -> Outcome:
    """For `min_sqnr` and `max_drop` in the context's options. Operators that a recipe has set are left alone.

    Assignments are chosen on quick trials: a few samples, weights rounded to nearest. Each round asks the trials
    for some SQNR, judges that assignment in full, and corrects what it asks by the surplus or shortfall.
    """
    assignments, target = Assignments(candidate), candidate.context.target
    references = with_more_samples(reference, candidate.context, assignments.total_work)
    first = judge(candidate, references)
    if first.surplus >= 0:
        return Outcome(candidate, True, f"Goal met with no operator raised: {first.figures}.")
    search = Search(assignments, Sensitivity(assignments, references[-1], first.errors))
    tried: list[tuple[Assignment, Candidate, Verdict]] = [({}, candidate, first)]

    def attempt(assignment: Assignment) -> Verdict:
        if all(assignment != earlier for earlier, _, _ in tried):
            raised = refit(search.explain(assignment))
            tried.append((assignment, raised, judge(raised, references)))
        return next(verdict for earlier, _, verdict in tried if earlier == assignment)

    assignment: Assignment = {}
    verdict, too_low, enough = first, -math.inf, math.inf
    for number in range(_ROUNDS):
        reached = search.sensitivity.sqnr(assignment)
        if verdict.surplus >= 0:
            enough = min(enough, reached)
        else:
            too_low = max(too_low, reached)
        asked = max(reached - verdict.surplus, too_low + _LEAST_STEP_DB * 2**number)
        if 0 <= verdict.surplus < _CLOSE_DB or enough - too_low < _CLOSE_DB:
            break
        assignment = search.cheapest(asked if asked < enough else (too_low + enough) / 2)
        verdict = attempt(assignment)
    for level in assignments.levels:
        uniform = assignments.settle(assignments.everything(level))
        costs = [plan_cost(raised.plan, target) for _, raised, verdict in tried if verdict.surplus >= 0]
        if not costs or plan_cost(assignments.build(uniform).plan, target) < min(costs):
            attempt(uniform)
    # Out of reach, what is hardly better than a cheaper assignment is not worth its cost.
    bar = min(max(verdict.surplus for _, _, verdict in tried), 0)
    hopeless = not any(verdict.met for _, _, verdict in tried)
    good = [row for row in tried if row[2].surplus >= bar - _LEAST_STEP_DB * hopeless]
    _, best, verdict = min(good, key=lambda row: assignments.total_cost(row[1]))
    return Outcome(best, verdict.met, _sentence(candidate, best, verdict))


def _sentence(before: Candidate, after: Candidate, verdict: Verdict) -> str:
    was = {op_name(op): _form(before.plan, op) for op in before.plan.precision}  # `refit` may return another model
    raised = Counter(
        level for op, level in after.plan.precision.items() if _form(after.plan, op) != was.get(op_name(op))
    )
    first = DYNAMIC if raised[DYNAMIC] else INT16
    counts = (
        f"{raised[first]} of {len(after.plan.precision)} operators raised to {first} and {raised[FLOAT]} to float32"
    )
    if not verdict.met:
        return f"Goal not met. The best mix, with {counts}, gives {verdict.figures}."
    caveat = "" if verdict.surplus >= 0 else " No mix leaves the margin, so other data may fall short."
    return f"Goal met with {counts}: {verdict.figures}.{caveat}"


def _form(plan: Plan, op: Op) -> object:
    return plan.precision[op], plan.stored.get(op)
