"""What every stage of one calibration run shares."""

from collections.abc import Collection
from dataclasses import dataclass, field

from calibrate.collect.extremes import collect_extremes
from calibrate.data import Samples
from calibrate.options import Options
from calibrate.rules.rule import Table
from calibrate.runtime.runnable import Runnable
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Range
from qtools.graph import Model

_QUICK_LOOK = 32


@dataclass
class Job:
    options: Options
    table: Table
    samples: Samples
    workers: Workers
    feedback: dict[str, str] = field(default_factory=dict)  # output tensor -> input tensor
    notes: list[str] = field(default_factory=list)  # what was done to the model, for the summary
    warnings: list[str] = field(default_factory=list)
    bounds: dict[str, Range] = field(default_factory=dict)  # tensors whose values a repair has made irrelevant beyond
    comparison: dict[str, float | str] | None = None  # the plain model against the refined one
    fitted: Shard = ()  # the samples that anything may be fitted to

    def runnable(self, model: Model) -> Runnable:
        return Runnable(model, feedback=self.feedback)

    def spread(self, indices: Shard, count: int) -> list[int]:
        """Up to `count` of the indices for each signature, evenly spaced."""
        by_graph: dict[int, list[int]] = {}
        for index in indices:
            by_graph.setdefault(self.samples.graph_of(index), []).append(index)
        return [
            group[position]
            for group in by_graph.values()
            for position in dict.fromkeys((2 * n + 1) * len(group) // (2 * count) for n in range(count))
        ]

    def quick_ranges(self, model: Model, names: Collection[str]) -> dict[str, Range]:
        """Min and max of the named tensors on a few samples, for repairs that depend on their size."""
        indices = self.spread(self.fitted or range(len(self.samples)), _QUICK_LOOK)
        return collect_extremes(
            self.runnable(model), self.table, self.samples, indices, self.workers, names=names
        ).ranges()
