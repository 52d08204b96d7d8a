"""The cheapest assignment whose trial reaches a given SQNR: rank by error removed for the cost, bisect, then prune."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from calibrate.plan.records import Override, op_name
from calibrate.search.assignments import Assignment, Assignments
from calibrate.search.sensitivity import Group, Sensitivity

_PRUNING_TRIALS = 16
_NEAR_BEST_DB = 0.05


class Search:
    def __init__(self, assignments: Assignments, sensitivity: Sensitivity) -> None:
        self.assignments, self.sensitivity = assignments, sensitivity
        self.rankings: dict[str, list[Group]] = {}

    def cheapest(self, asked: float) -> Assignment:
        """A level is used only if the one below falls short even everywhere. What is out of reach is approached."""
        assignments, levels, chosen = self.assignments, self.assignments.levels, Assignment()
        top = next((n for n, level in enumerate(levels) if self._sqnr(assignments.everything(level)) >= asked), None)
        if top is None:
            best = max(self._sqnr(assignments.everything(level)) for level in levels)
            return self.cheapest(best - _NEAR_BEST_DB)
        for level in reversed(levels[: top + 1]):
            chosen = self._fewest(level, partial(self._reaches, asked, assignments.below(level), chosen)) | chosen
        return assignments.settle(chosen)

    def _reaches(self, asked: float, below: Assignment, above: Assignment, raised: Assignment) -> bool:
        return self._sqnr(below | raised | above) >= asked

    def explain(self, assignment: Assignment) -> dict[str, Override]:
        reasons = {}
        for level in dict.fromkeys(assignment.values()):
            groups = self._ranking(level)
            total = sum(group.noise for group in groups)
            error = "the error that is left" if self.assignments.below(level) else "the error"
            for group in groups:
                others = f"with {len(group.ops) - 1} more, measured together, " if len(group.ops) > 1 else ""
                reason = f"{others}it causes {group.noise / total:.1%} of {error}"
                reasons.update({op: reason for op in group.ops if assignment.get(op) == level})
        between = "it only moves values between raised operators"
        return {
            op_name(op): self.assignments.override(level, f"raised for the goal: {reasons.get(op, between)}")
            for op, level in assignment.items()
        }

    def _sqnr(self, chosen: Assignment) -> float:
        return self.sensitivity.sqnr(self.assignments.settle(chosen))

    def _ranking(self, level: str) -> list[Group]:
        if level not in self.rankings:
            self.rankings[level] = sorted(
                self.sensitivity.measure(level),
                key=lambda g: -g.noise / sum(self.assignments.cost(op, level) for op in g.ops),
            )
        return self.rankings[level]

    def _fewest(self, level: str, suffices: Callable[[Assignment], bool]) -> Assignment:
        def raising(groups: list[Group]) -> Assignment:
            return {op: level for group in groups for op in group.ops}

        if suffices({}):
            return {}
        ranking = self._ranking(level)
        count = bisect_left(range(len(ranking)), True, key=lambda n: suffices(raising(ranking[:n])))
        # The last one taken may have made earlier, quieter ones needless. Try them in blocks that shrink on failure.
        doubtful = sorted(ranking[:count], key=lambda group: group.noise)
        kept: list[Group] = []
        block = max(len(doubtful) // 2, 1)
        for _ in range(_PRUNING_TRIALS):
            if doubtful and suffices(raising(kept + doubtful[block:])):
                del doubtful[:block]
            elif block > 1:
                block //= 2
            elif doubtful:
                kept.append(doubtful.pop(0))
        return raising(kept + doubtful)
