"""Quick runs of an assignment on the real runtime, and from them each operator's part in the error."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from calibrate.rules.rule import FLOAT
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.reference import Outputs, Reference, decibels
from calibrate.search.assignments import Assignment, Assignments
from calibrate.search.judging import run_candidate, sample_powers
from qtools.graph import Op

# Effort is counted in runs and multiply-accumulates, never in seconds, so that the result is the same everywhere.
_WORK_A_TRIAL = 2e9
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 48
_FIRST_GROUPS, _MEASUREMENTS = 64, 96
_FAILED_DB = -100.0


@dataclass(frozen=True)
class Group:
    ops: tuple[Op, ...]
    noise: float  # relative to the signal, when these operators alone are left low


class Sensitivity:
    def __init__(self, assignments: Assignments, reference: Reference, errors: Mapping[int, float]) -> None:
        self.assignments, self.reference = assignments, reference
        count = int(np.clip(_WORK_A_TRIAL // assignments.total_work, _FEWEST_SAMPLES, _MOST_SAMPLES))
        by_index = dict(zip(reference.indices, reference.outputs, strict=True))
        by_graph: dict[int, list[int]] = {}
        for index in reference.indices:
            by_graph.setdefault(reference.samples.graph_of(index), []).append(index)
        if reference.runnable.is_stream:  # each output depends on all the samples before it
            self.indices = list(reference.indices[: count * 8])
        else:  # half are the samples with the most error, which may be nearly all of it, and half span the rest.
            self.indices = []
            for group in by_graph.values():
                worst, rest = np.split(sorted(group, key=lambda index: -errors.get(index, 0)), [count // 2])
                self.indices += sorted([*worst.tolist(), *rest[:: len(rest) // (count // 2 + 1) + 1].tolist()])
        self.wanted = [by_index[index] for index in self.indices]
        self.known: dict[frozenset[tuple[Op, str]], float] = {}

    def sqnr(self, assignment: Assignment) -> float:
        """Of the worst output."""
        key = frozenset(assignment.items())
        if key not in self.known:
            self.known[key] = _worst(self.wanted, self._run(assignment))
        return self.known[key]

    def measure(self, level: str) -> list[Group]:
        """The error that raising each operator to `level` can remove. Large models are measured in groups of
        operators that play the same role, and the noisiest groups are halved while the budget lasts."""
        assignments = self.assignments
        background = assignments.everything(FLOAT)
        quiet = self._run(background) or self.wanted
        below = assignments.below(level)

        def measured(ops: tuple[Op, ...]) -> Group:
            assignment = {op: FLOAT for op in background if op not in ops} | {
                op: below[op] for op in ops if op in below
            }
            return Group(ops, 10 ** (-_worst(quiet, self._run(assignment)) / 10))

        groups = [measured(ops) for ops in self._first_groups(assignments.candidates(level))]
        for _ in range((_MEASUREMENTS - len(groups)) // 2):
            if not (divisible := [group for group in groups if len(group.ops) > 1]):
                break
            noisiest = max(divisible, key=lambda group: group.noise)
            groups.remove(noisiest)
            half = len(noisiest.ops) // 2
            groups += [measured(noisiest.ops[:half]), measured(noisiest.ops[half:])]
        return groups

    def _first_groups(self, ops: list[Op]) -> Iterable[tuple[Op, ...]]:
        if len(ops) <= _MEASUREMENTS:
            return [(op,) for op in ops]
        roles: dict[object, list[Op]] = {}
        for op in ops:
            sources = tuple(
                (t.shape, (source := self.assignments.producers.get(t)) and source.kind) for t in op.operands
            )
            readers = tuple(reader.kind for tensor in op.outputs for reader in self.assignments.readers[tensor])
            roles.setdefault((op.kind, sources, readers), []).append(op)
        alike = list(roles.values())
        bundles = np.array_split(np.arange(len(alike)), min(len(alike), _FIRST_GROUPS))
        return [tuple(op for index in bundle for op in alike[index]) for bundle in bundles]

    def _run(self, assignment: Assignment) -> list[Outputs] | None:
        try:
            return run_candidate(
                self.assignments.build(assignment), self.reference, self.indices, "Trying mixed precisions"
            )
        except RuntimeFailure:
            return None


def _worst(wanted: list[Outputs], got: list[Outputs] | None) -> float:
    return _FAILED_DB if got is None else min(decibels(*pairs.sum(0)) for pairs in sample_powers(wanted, got))
