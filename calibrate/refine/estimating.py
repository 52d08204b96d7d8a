"""What a candidate's accuracy on unseen data is likely to be, and how low it may be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibrate.candidate import Candidate
from calibrate.collect.logits import softmax_outputs
from calibrate.collect.probe import expose
from calibrate.methods.estimation import Estimate, from_outputs, through_softmax
from calibrate.plan import FLOATING
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.reference import Measurement, Reference, decibels, output_labels, run_model
from qtools.dtypes import EVERYTHING, Array
from qtools.formats import read_model
from qtools.graph.encoding import encoded_range

_LEAST_PROBABILITY = 1e-37
_WITHOUT_ROOM = 5  # min/max ranges clip unseen samples as others would after this many times fewer


@dataclass(frozen=True)
class Judgement:
    measured: Measurement
    outputs: Mapping[str, Estimate]

    @property
    def worst(self) -> Estimate:
        if language := self.measured.language:
            return Estimate(language["kl"], language["kl"], np.ones(1))
        return max(self.outputs.values(), key=lambda own: own.likely, default=Estimate(0, 0, np.ones(1)))

    @property
    def sqnr(self) -> dict[str, float]:
        return {label: decibels(1, own.likely) for label, own in self.outputs.items()}

    @property
    def sqnr_db(self) -> float:
        return decibels(1, max((own.likely for own in self.outputs.values()), default=0))

    @property
    def sqnr_low_db(self) -> float | None:
        return min((decibels(1, own.high) for own in self.outputs.values()), default=None)


def judge_on(candidate: Candidate, reference: Reference) -> Judgement:
    context = candidate.context
    measured = reference.measure(candidate.content, context.runtime_for(candidate.model))
    calibrated = len(candidate.statistics.samples) if context.needs_ranges else np.inf  # no range, so no clipping
    calibrated /= 1 if candidate.ranges.consumer_aware else _WITHOUT_ROOM
    found = {label: from_outputs(pairs, calibrated) for label, pairs in measured.powers.items()}
    # The user's own evaluation data speaks for itself.
    heads = softmax_outputs(candidate.model, context.table) if reference.samples is context.samples else {}
    heads = {
        label: head for label, head in heads.items() if head[1].name in candidate.statistics.logits and label in found
    }
    noisy = _logits(candidate, reference, {logits.name for _, logits in heads.values()}) if heads else {}
    for label, (op, logits) in heads.items():
        width, others = op.input(0).shape[-1], candidate.statistics.logits[logits.name]
        exact = [outputs[label].reshape(-1, width) for outputs in reference.outputs if label in outputs]
        got = [values.reshape(-1, width) for values in noisy.get(logits.name, ())]
        if len(got) != len(exact) or len({rows.shape for rows in exact + got}) > 1 or not np.isfinite(others).all():
            continue
        wanted, given = np.log(np.maximum(np.nan_to_num(exact), _LEAST_PROBABILITY)), np.array(got)
        before, after = (candidate.plan.made_as.get(tensor, FLOATING) for tensor in (logits, op.outputs[0]))
        low, high = encoded_range(before.quantization, before.dtype) if before.quantization else EVERYTHING
        # What clipping does to the probabilities is measured; it says nothing of the steady noise.
        counts = (
            (given > low + before.scale / 2)
            & (given < high - before.scale / 2)
            & (np.array(exact) > _LEAST_PROBABILITY)
        )
        errors = np.where(counts, given - wanted, np.nan)
        carried = through_softmax(
            measured.powers[label], wanted, errors, others.reshape(-1, width), after.scale, calibrated
        )
        found[label] = carried or found[label]
    return Judgement(measured, found)


def _logits(candidate: Candidate, reference: Reference, names: set[str]) -> dict[str, list[Array]]:
    if (key := (len(candidate.content), hash(candidate.content))) not in reference.inner_values:
        probe = expose(replace(reference.runnable, model=read_model(candidate.content)), names).runnable
        labels, found = output_labels(probe.model), dict[str, list[Array]]()
        try:
            results = run_model(probe, reference.samples, reference.indices, reference.workers, "Measuring the logits")
            for index, outputs in zip(reference.indices, results, strict=True):
                for label, name in labels[reference.samples.graph_of(index)].items():
                    found.setdefault(name, []).append(outputs[label])
        except RuntimeFailure:
            found = {}
        reference.inner_values[key] = found
    return reference.inner_values[key]
