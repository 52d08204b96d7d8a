"""What the user has to know of single inputs and outputs, beyond each one's SQNR."""

from collections.abc import Iterator

from calibrate.candidate import Candidate
from calibrate.context import Caution
from calibrate.plan.joined import joined_outputs
from calibrate.rules.rule import FLOAT
from calibrate.runtime.reference import POOR_DB, Measurement, output_labels
from qtools.text import shorten

_ENOUGH_AGREE = 0.8
_LISTED = 8


def interface_remarks(candidate: Candidate, measured: Measurement) -> Iterator[str]:
    plan, io = candidate.plan, candidate.scheme.io
    for entry in candidate.model.entry_points() if io != FLOAT else []:
        for side, named in (("Input", entry.inputs), ("Output", entry.outputs)):
            for key in (key for key, tensor in named.items() if tensor in plan.whole.floating):
                yield f"{side} {shorten(key)!r} stays float32: it holds whole numbers, which {io} would not keep exact."
    if measured.detections:
        sentence = (
            f"Detections were matched by box and class: {measured.agreeing} of {measured.detections} agree. "
            "The others count in the SQNR of the scores only."
        )
        yield Caution(sentence) if measured.agreeing < _ENOUGH_AGREE * measured.detections else sentence
    yield from map(Caution, _lost_columns(candidate, measured))


def _lost_columns(candidate: Candidate, measured: Measurement) -> Iterator[str]:
    model, io = candidate.model, candidate.scheme.io
    names = {label: name for named in output_labels(model).values() for label, name in named.items()}
    for label, columns in measured.columns.items():
        lost = {column: sqnr for column, sqnr in columns.dwarfed().items() if sqnr < POOR_DB}
        if not lost or names[label] in candidate.scheme.feedback:
            continue
        joins = joined_outputs(model, candidate.context.table, candidate.statistics.ranges()) if io != FLOAT else ()
        if names[label] in (join.output.name for join in joins):  # the plan warns of that
            continue
        listed = ", ".join(map(str, list(lost)[:_LISTED])) + " and more" * (len(lost) > _LISTED)
        yield (
            f"Output {shorten(label)!r} loses its small columns ({listed}): their SQNR falls to "
            f"{min(lost.values()):.1f} dB, as they reach {columns.reach[list(lost)].max():.3g} and share one scale "
            f"with values of up to {columns.reach.max():.3g}. Let the model give each column in units of its own "
            "range, and scale it back outside."
        )
