"""Everything that decides one quantized model, in a form that can be varied and built again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from calibrate.context import Job
from calibrate.dialects import Dialect
from calibrate.methods.weights import IntegerWeights
from calibrate.plan import Plan, Scheme, make_plan
from calibrate.rewrite import Rewritten, rewrite
from calibrate.rules.rule import INT16
from qtools.dtypes import Range
from qtools.formats import write_model
from qtools.graph import Model, Op


@dataclass(frozen=True)
class Draft:
    job: Job
    dialect: Dialect
    model: Model  # float, repaired and perhaps equalized
    scheme: Scheme
    ranges: Mapping[str, Mapping[str, Range]]  # by precision, then tensor: finer steps leave room for wider ranges
    fitted: Mapping[Op, IntegerWeights] = field(default_factory=dict)  # other layers are rounded to nearest

    @cached_property
    def plan(self) -> Plan:
        ranges = dict(self.ranges[self.scheme.activations])
        for name, (precision, _) in self.scheme.precisions.items():
            if name in ranges:
                ranges[name] = self.ranges.get(precision, self.ranges[INT16])[name]
        return make_plan(self.model, self.job.table, ranges, self.scheme)

    @cached_property
    def rewritten(self) -> Rewritten:
        return rewrite(self.plan, self.fitted)

    @cached_property
    def content(self) -> bytes:
        """The file to write."""
        return write_model(self.dialect.export(self.rewritten.model.copy(), self.job.options))

    def with_precisions(self, precisions: Mapping[str, tuple[str, str]]) -> "Draft":
        """The same, with these operators (by `op_name`) in another precision, for the reason given."""
        return replace(self, scheme=replace(self.scheme, precisions={**self.scheme.precisions, **precisions}))
