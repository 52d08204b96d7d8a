"""From figures to findings: which tensors are at fault, why, and what to do."""

from dataclasses import dataclass, replace

from calibrate.report import causes
from calibrate.report.causes import Finding
from calibrate.report.layers import Layer
from calibrate.report.outputs import Scores
from calibrate.report.study import Study
from calibrate.runtime.reference import POOR_DB
from qtools.text import shorten

_GOOD_DB = 35.0
_POOR_LAYER_DB = 20.0
_NOTABLE_DROP = 0.01
_NOTABLE_SHARE, _LARGE_SHARE, _DOMINANT_SHARE = 0.1, 0.25, 0.5
_MOST_FINDINGS = 5
_PLAIN_FAULTS = ("mask", "scale_mismatch", "wide_range", "clipping", "joined_ranges")


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    verdict: str


def diagnose(study: Study, scores: Scores, layers: list[Layer]) -> Diagnosis:
    sqnr = min((row["sqnr_db"] for row in scores.outputs), default=_GOOD_DB)
    accuracy = scores.accuracy
    has_dropped = bool(accuracy and accuracy["change_high"] < 0 and accuracy["change"] <= -_NOTABLE_DROP)
    is_poor = sqnr < POOR_DB or has_dropped
    context = causes.Context(study, layers)
    found: dict[tuple[str, str], Finding] = {}
    for layer in sorted(layers, key=lambda layer: -(layer.share or 0)):
        if layer.share and sqnr < _GOOD_DB:
            finding = causes.explain(layer, context)
            is_plain = finding.cause in _PLAIN_FAULTS and (layer.wrong_by or (layer.own_sqnr_db or 0) < _POOR_LAYER_DB)
            if is_poor or is_plain:
                known = found.get((finding.tensor, finding.cause), replace(finding, share=0))
                found[finding.tensor, finding.cause] = replace(known, share=(known.share or 0) + layer.share)
    least = _NOTABLE_SHARE if is_poor else _DOMINANT_SHARE
    ranked = sorted((f for f in found.values() if (f.share or 0) >= least), key=lambda f: -(f.share or 0))
    if is_poor and not any((f.share or 0) >= _LARGE_SHARE or f.cause != "sensitive" for f in ranked):
        ranked = [causes.spread_out(scores, layers)]
    drowned = list(causes.drowned_slices(scores, context))
    ranked = [f for f in ranked if not any((f.tensor, f.cause) == (d.tensor, d.cause) for d in drowned)]
    findings = (ranked + drowned if is_poor else drowned + ranked)[:_MOST_FINDINGS]
    if is_poor:
        verdict = "Far from the float model"
    elif findings:
        verdict = "Close to the float model overall, but with a fault"
    else:
        verdict = "Close to the float model"
    which = "the worst output" if len(scores.outputs) > 1 else "the output"
    return Diagnosis(findings, f"{verdict}: {which} has an SQNR of {sqnr:.1f} dB.")


def untraced_finding(layer: Layer, context: causes.Context) -> Finding:
    """For a layer that no experiment has singled out, only a fault that shows in its own figures is claimed."""
    finding = causes.explain(layer, context)
    if finding.cause in _PLAIN_FAULTS:
        return finding
    return Finding(
        tensor=layer.name,
        cause="accumulated",
        sentence=f"The error grows most at {shorten(layer.name)!r}, where the SQNR is down to "
        f"{layer.below_signal('noise'):.1f} dB.",
        fix="Add --report FILE.html to trace its causes. More --effort, or --min-sqnr DB, can win it back.",
    )
