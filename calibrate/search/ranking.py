"""The cheapest mix whose trial reaches a given SQNR: rank by error removed for the cost, bisect, then prune."""

from bisect import bisect_left
from collections.abc import Callable

from calibrate.plan.records import op_name
from calibrate.rules.rule import FLOAT, INT16
from calibrate.search.assignments import Mix, Mixes
from calibrate.search.sensitivity import Group, Trials

_PRUNING_TRIALS = 16
_NEAR_BEST_DB = 0.05


class Search:
    def __init__(self, mixes: Mixes, trials: Trials) -> None:
        self.mixes, self.trials = mixes, trials
        self.rankings: dict[str, list[Group]] = {}

    def cheapest(self, asked: float) -> Mix:
        """Float is used only if int16 everywhere falls short. What is out of reach is approached."""
        mixes = self.mixes
        all_int16, floats = mixes.everything(INT16), {}
        best = self._sqnr(all_int16)
        if best < asked and FLOAT in mixes.levels:
            best = self._sqnr(mixes.everything(FLOAT))
            floats = self._fewest(
                FLOAT, lambda raised: self._sqnr(all_int16 | raised) >= min(asked, best - _NEAR_BEST_DB)
            )
            best = self._sqnr(all_int16 | floats)
        asked = asked if asked <= best else best - _NEAR_BEST_DB
        return mixes.settle(self._fewest(INT16, lambda raised: self._sqnr(raised | floats) >= asked) | floats)

    def explain(self, mix: Mix) -> dict[str, tuple[str, str]]:
        """As `Scheme.precisions`."""
        reasons = {}
        for level in dict.fromkeys(mix.values()):
            groups = self._ranking(level)
            total = sum(group.noise for group in groups)
            error = "the error that int16 leaves" if level == FLOAT else "the int8 error"
            for group in groups:
                others = f"with {len(group.ops) - 1} more, measured together, " if len(group.ops) > 1 else ""
                reason = f"{others}it causes {group.noise / total:.1%} of {error}"
                reasons.update({op: reason for op in group.ops if mix.get(op) == level})
        between = "it only moves values between raised operators"
        return {op_name(op): (level, f"raised for the goal: {reasons.get(op, between)}") for op, level in mix.items()}

    def _sqnr(self, chosen: Mix) -> float:
        return self.trials.sqnr(self.mixes.settle(chosen))

    def _ranking(self, level: str) -> list[Group]:
        if level not in self.rankings:
            self.rankings[level] = sorted(
                self.trials.measure(level), key=lambda g: -g.noise / sum(self.mixes.cost(op, level) for op in g.ops)
            )
        return self.rankings[level]

    def _fewest(self, level: str, suffices: Callable[[Mix], bool]) -> Mix:
        def raising(groups: list[Group]) -> Mix:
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
