"""How accurate the result is, in the terms of its task, and how far that can be trusted."""

import math
from typing import Any

from calibrate.candidate import Candidate
from calibrate.collect.logits import softmax_outputs
from calibrate.context import Caution, Remarks
from calibrate.refine.estimating import Judgement
from calibrate.runtime.reference import output_labels
from qtools.text import counted

_TOO_WIDE_DB, _PLENTY_DB = 6.0, 40.0
_MOST_COLUMNS, _FEWEST_OF_AN_EMBEDDING = 16, 32


def task_figures(candidate: Candidate, judgement: Judgement) -> list[dict[str, Any]]:
    """Classes come from a softmax or a dense layer, which may also be a regression. An embedding comes from neither."""
    model, table, measured = candidate.model, candidate.context.table, judgement.measured
    classifiers, rows = softmax_outputs(model, table), list[dict[str, Any]]()
    makers = {tensor.name: op for op in model.ops() for tensor in op.outputs}
    for label, name in (pair for labels in output_labels(model).values() for pair in labels.items()):
        if (
            label not in measured.likeness
            or name not in makers
            or name in candidate.scheme.feedback
            or measured.language
        ):
            continue
        op, (agreement, cosine) = makers[name], measured.likeness[label].tolist()
        width = (next(tensor for tensor in op.outputs if tensor.name == name).shape or (1,))[-1]
        while (rule := table.get(op)) and rule.reshapes and op.input(0).name in makers:
            op = makers[op.input(0).name]
        figures = {}
        if label in classifiers or table.layer(op):
            figures["top1_agreement"] = agreement
        if label not in classifiers and width >= _FEWEST_OF_AN_EMBEDDING:
            figures["cosine"] = cosine
        if label not in classifiers and width <= _MOST_COLUMNS and label in measured.columns:
            figures["worst_column_sqnr_db"] = measured.columns[label].worst()
        rows += [{"output": label} | figures] * bool(figures)
    return rows


def doubts(judgement: Judgement, samples: int) -> Remarks:
    """The margin falls at least with the root of the number of samples."""
    likely, low = judgement.sqnr_db, judgement.sqnr_low_db
    if low is None or likely - low <= _TOO_WIDE_DB or low >= _PLENTY_DB or judgement.measured.language:
        return []
    excess = (10 ** ((likely - low) / 10) - 1) / (10 ** (_TOO_WIDE_DB / 10) - 1)
    enough = 2 ** math.ceil(math.log2(min(max(2 * samples * excess, 32), max(1024, 4 * samples))))
    return [
        Caution(
            f"With {counted(samples, 'sample')} the SQNR is uncertain: it may be as low as {low:.1f} dB. "
            f"Give about {enough} to tell."
        )
    ]
