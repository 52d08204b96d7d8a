"""The two candidates, plain and refined, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from calibrate.candidate import Draft
from calibrate.collect.details import add_histograms
from calibrate.collect.statistics import Statistics
from calibrate.load import Intake
from calibrate.plan import Scheme
from calibrate.plan.links import find_links
from calibrate.plan.records import tensor_at
from calibrate.recipe import Choices
from calibrate.refine.measure import collect
from calibrate.refine.ranges import NEED_HISTOGRAMS, ranges_by_method, ranges_by_readers
from calibrate.rules.rule import INT8, INT16
from calibrate.runtime import RuntimeFailure
from qtools.dtypes import Range
from qtools.graph import Model
from qtools.text import counted


@dataclass(frozen=True)
class Drafter:
    intake: Intake
    model: Model
    statistics: Statistics
    choices: Choices
    equalized: dict[str, Range] = field(default_factory=dict)
    refining_notes: list[str] = field(default_factory=list)

    @cached_property
    def methods(self) -> dict[str, str]:
        """The tensors for which a method was named."""
        method = self.intake.job.options.method
        return (dict.fromkeys(self.statistics.names, method) if method else {}) | self.choices.methods

    @cached_property
    def plain(self) -> Draft:
        """Min/max ranges, or the named methods', and nearest rounding."""
        statistics = self._with_histograms(self.model, self.statistics)

        def ranges(precision: str) -> dict[str, Range]:
            found = self._named_ranges(statistics, precision)
            if precision == INT8 or self.intake.job.options.activations == INT16:
                return found
            # A tensor raised to int16 can spare a bit, and one clipped sample would undo what raising it gained.
            return found | {
                name: (2 * low, 2 * high) for name, (low, high) in found.items() if name not in self.methods
            }

        return self._draft(self.model, ranges)

    @cached_property
    def pinned_ranges(self) -> dict[str, Range]:
        """The recipe's ranges, also for the tensors that share an encoding with those it names."""
        pinned, table = dict(self.choices.ranges), self.intake.job.table
        links = find_links(self.model, table, {}) if pinned else []
        pairs = [[t.name for t in (*link.tensors, tensor_at(link.ports[0]))] for link in links if len(link.ports) == 1]
        for names in [*pairs, *reversed(pairs), *pairs]:
            if known := [pinned[name] for name in names if name in pinned]:
                pinned = dict.fromkeys(names, known[0]) | pinned
        return pinned

    def refined(self) -> Draft:
        """With every step that does not depend on the operators' precisions."""
        from calibrate.refine.duplication import fill_dead_channels
        from calibrate.refine.equalization import equalize

        job = self.intake.job
        model, statistics = self.model.copy(), self.statistics
        frozen = {*self.choices.pinned, *self.pinned_ranges}
        if "duplication" in job.options.steps and job.options.activations != INT16:
            statistics, copies = fill_dead_channels(model, job.table, statistics, frozen)
            self.refining_notes[:] = [
                f"Filled {counted(copies, 'dead channel')} with copies of sensitive ones."
            ] * bool(copies)
        by_readers = "clipping" in job.options.steps
        # Only the channels' peaks follow from the factors. Any other method needs the model measured again.
        measure_again = bool(self.methods) or not by_readers
        if "equalization" in job.options.steps and (job.fitted or not measure_again):
            factors = equalize(model, job.table, statistics, frozen)
            statistics = statistics.scaled(factors)
            for name in factors:
                self.equalized[name] = (-float(statistics.peaks[name][0].max()), float(statistics.peaks[name][1].max()))
            if factors and measure_again:
                again = collect(job, model, channels=False)
                statistics = replace(
                    statistics, samples=again.samples, lows=again.lows, highs=again.highs, histograms={}
                )
        statistics = self._with_histograms(model, statistics)

        def ranges(precision: str) -> dict[str, Range]:
            named = self._named_ranges(statistics, precision)
            found = ranges_by_readers(model, job.table, statistics, precision) if by_readers else {}
            return named | {name: limits for name, limits in found.items() if name not in self.methods}

        return self._draft(model, ranges)

    def settle(self, refined: Draft) -> Draft:
        """Fit the layers, then keep whichever of that and the plain model does better on the held-out samples."""
        job, reference = self.intake.job, self.intake.reference
        plain = self.plain if self.plain.scheme == refined.scheme else replace(self.plain, scheme=refined.scheme)
        if not job.options.steps - {"outliers"}:
            return plain
        if not job.fitted:
            return refined
        from calibrate.refine.fitting import fit_layers

        try:
            refined = fit_layers(refined)
            after = min(reference.sqnr(refined.content).values())
        except RuntimeFailure as failure:
            job.warnings.append(f"The refined model was given up, because {failure}.")
            return plain
        if not self.intake.is_held_out:  # on the samples that set its ranges, min/max looks better than it is
            return refined
        before = min(reference.sqnr(plain.content).values())
        job.comparison = {
            "plain_sqnr_db": before,
            "refined_sqnr_db": after,
            "kept": "refined" if after >= before else "plain",
        }
        return refined if after >= before else plain

    def notes_on(self, draft: Draft) -> list[str]:
        return self.refining_notes if draft.model is not self.model else []

    def observed_in(self, draft: Draft) -> dict[str, Range]:
        """Min and max of the draft's own tensors, where equalization has changed them."""
        return self.equalized if draft.model is not self.model else {}

    def _named_ranges(self, statistics: Statistics, precision: str) -> dict[str, Range]:
        return ranges_by_method(statistics, self.methods, precision, self.intake.job.options.percentiles)

    def _with_histograms(self, model: Model, statistics: Statistics) -> Statistics:
        names = [name for name, method in self.methods.items() if method in NEED_HISTOGRAMS]
        if statistics.histograms or not self.intake.job.fitted:
            return statistics
        return add_histograms(self.intake.job, model, statistics, names)

    def _draft(self, model: Model, ranges: Callable[[str], dict[str, Range]]) -> Draft:
        job, options, choices = self.intake.job, self.intake.job.options, self.choices
        activations = INT16 if options.activations == INT16 else INT8
        scheme = Scheme(
            activations,
            options.weights,
            not options.per_tensor,
            self.intake.io,
            choices.precisions,
            choices.pinned,
            job.feedback,
        )
        precisions = (INT8, INT16) if options.has_goal or choices.precisions else (activations,)
        return Draft(job, self.intake.dialect, model, scheme, {p: ranges(p) | self.pinned_ranges for p in precisions})
