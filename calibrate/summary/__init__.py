"""Verify the chosen model on its target, and gather what the user is told about it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrate.candidate import Draft
from calibrate.plan import Plan
from calibrate.recipe import recipe_text
from calibrate.refine.selection import Drafter
from calibrate.result import Result
from calibrate.rules.rule import FLOAT
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.reference import POOR_DB, Reference
from calibrate.summary.tables import describe, operator_rows, tensor_rows
from calibrate.targets import target_for
from qtools.errors import QtoolsError
from qtools.formats import read_model, write_model
from qtools.graph import Quantization
from qtools.text import counted, shorten

if TYPE_CHECKING:
    from calibrate.report import Report
    from calibrate.search import Outcome

_SUMMARY_VERSION = 1
_RUINED_DB = 10.0  # above it, what plain min/max loses is what the default effort wins back


def refuse_float_operators(draft: Draft) -> None:
    rows = [row for row in operator_rows(draft.plan) if row["precision"] == FLOAT] if draft.job.options.strict else []
    if rows:
        kinds = {row["type"]: f"{row['type']} ({shorten(row['name'], 40)}): {row['reason']}" for row in reversed(rows)}
        raise QtoolsError(
            f"--strict, but {counted(len(rows), 'operator')} would stay float. {'. '.join(reversed(kinds.values()))}. "
            "Replace them in the model, or leave out --strict."
        )


def conclude(drafter: Drafter, draft: Draft, reference: Reference, outcome: Outcome | None) -> Result:
    intake, job, plan = drafter.intake, draft.job, draft.plan
    refuse_float_operators(draft)
    target = target_for(draft.model.format, job.options.target)
    runtime = target.runtime if len(draft.model.entry_points()) == 1 else None
    try:
        sqnr = reference.sqnr(draft.content, runtime)
        verified = target.verify(draft.content, job.workers)
    except RuntimeFailure as failure:
        raise QtoolsError(
            f"The quantized model does not run, so nothing was written: {failure}. "
            "Keep the operator at fault in float with a --recipe."
        ) from None
    notes, warnings = list(verified.notes), list(verified.warnings)
    warnings += [f"Verified on LiteRT only. {verified.missing_tool}"] * bool(verified.missing_tool)
    has_data = bool(len(job.samples) or intake.evaluation)
    warnings += [*plan.warnings, *drafter.choices.overruled(plan)]
    if (worst := min(sqnr.values(), default=POOR_DB)) < POOR_DB:
        warnings.append(f"The result is poor: {worst:.1f} dB. {_advice(draft, reference, worst)}")
    summary = _run_summary(drafter, draft.content) | describe(plan, read_model(draft.content), sqnr)
    summary["samples"] |= {
        "measured": len(reference.indices) * has_data,
        "held_out": intake.is_held_out or bool(intake.evaluation),
    }
    summary["goal"] = outcome and {"met": outcome.met, "sentence": outcome.sentence}
    summary["notes"] += drafter.notes_on(draft) + notes
    summary["warnings"] = list(dict.fromkeys(summary["warnings"] + warnings))
    observed = drafter.statistics.ranges() | drafter.observed_in(draft)
    recipe = recipe_text(draft.scheme.precisions, intake.recipe)
    report = partial(_report, drafter, draft, reference) if has_data else None
    return Result(
        draft.content, summary, recipe, tensor_rows(plan, observed), operator_rows(plan), intake.paths, report
    )


def conclude_recording(drafter: Drafter) -> Result:
    """The float model, with each tensor's range in its `min` and `max`."""
    intake, draft = drafter.intake, drafter.plain
    model, ranges = draft.model.copy(), draft.ranges[draft.scheme.activations]
    for tensor in model.tensors():
        if tensor.name in ranges:
            low, high = np.array(ranges[tensor.name], np.float32)[:, None]
            tensor.quantization = Quantization(min=low, max=high)
    content = write_model(replace(model, format=intake.format))
    intake.reference.sqnr(content)
    floating = Plan(draft.model, draft.job.table, draft.scheme, dict.fromkeys(draft.plan.precision, FLOAT))
    summary: dict[str, Any] = _run_summary(drafter, content) | describe(floating, model, {}) | {"exceptions": []}
    summary["notes"].append(f"Recorded the range of {len(ranges)} tensors in the float model.")
    rows = [{"name": name, "type": FLOAT, "min": low, "max": high} for name, (low, high) in ranges.items()]
    return Result(content, summary, recipe_text({}, intake.recipe), rows, operator_rows(floating), intake.paths, None)


def _run_summary(drafter: Drafter, content: bytes) -> dict[str, Any]:
    job = drafter.intake.job
    return {
        "version": _SUMMARY_VERSION,
        "bytes_before": drafter.intake.size,
        "bytes_after": len(content),
        "samples": {"calibrated": len(drafter.statistics.samples), "measured": 0, "held_out": False},
        "refinement": None if job.options.has_goal else job.comparison,
        "goal": None,
        "notes": list(dict.fromkeys(job.notes)),
        "warnings": list(dict.fromkeys(job.warnings)),
    }


def _report(drafter: Drafter, draft: Draft, reference: Reference) -> Report:
    from calibrate.report import compare_models

    job = draft.job
    workers = replace(job.workers, executor=None)  # it may be shut down by the time a report is asked for
    quantized, sources = read_model(draft.content), [drafter.intake.source, draft.content, *drafter.intake.paths]
    return compare_models(
        draft.model, quantized, reference.samples, reference.indices, workers, feedback=job.feedback, sources=sources
    )


def _advice(draft: Draft, reference: Reference, worst: float) -> str:
    job = draft.job
    if job.options.effort == "fast" and worst >= _RUINED_DB:
        return "Leave out --effort fast, or add --report FILE.html to see where the accuracy is lost."
    from calibrate.report.comparison import first_finding

    try:
        quantized = read_model(draft.content)
        finding = first_finding(draft.model, quantized, reference.samples, reference.indices, job.workers, job.feedback)
    except RuntimeFailure:
        finding = None
    return str(finding or "Try --min-sqnr DB, or add --report FILE.html to see why.")
