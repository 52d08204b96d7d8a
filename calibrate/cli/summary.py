"""A calibration's summary as text for the terminal."""

from typing import Any

from calibrate.methods.predictions import describe_language
from calibrate.runtime.timing import describe_latency
from qtools.text import columns, counted, printable, shorten, shorten_apart

_NAMES_SHOWN, _ENDS_SHOWN = 3, 12
_FIGURES = {
    "top1_agreement": "the largest value is in the same place for {:.1%} of the samples",
    "cosine": "cosine {:.4f}",
    "worst_column_sqnr_db": "worst column {:.1f} dB",
}


def format_summary(summary: dict[str, Any]) -> str:
    before, after, samples = summary["bytes_before"], summary["bytes_after"], summary["samples"]
    counts = ", ".join(f"{count} {precision}" for precision, count in summary["operators"].items()) or "none"
    forms = summary.get("weights", {})
    subject = f"Wrote {printable(summary['output'])}" if summary["output"] else "Size"
    lines = [
        f"{subject}: {_size(before)} -> {_size(after)} ({after / before:.0%})",
        f"Operators: {counts}",
        *[f"Weights: {', '.join(f'{count} {form}' for form, count in forms.items())}"]
        * (not set(forms) <= {"int8", "float32"} or not _is_integer(summary)),
        *_exceptions(summary["exceptions"]),
        *map(printable, summary["notes"]),
        *_deployment(summary),
        *describe_latency(summary.get("speed")),
        "",
        columns([("", "name", "type", "scale", "zero point", "SQNR"), *_ends(summary)]),
        *[
            f"--json lists all {len(summary[side])} {side}."
            for side in ("inputs", "outputs")
            if summary[side][_ENDS_SHOWN:]
        ],
    ]
    if samples["measured"]:
        kind = "samples that were not fitted" if samples["held_out"] else "of the calibration samples"
        language, low = summary["language"], summary["sqnr_low_db"]
        lines += ["", *([describe_language(language)] if language else map(_task, summary["task"]))]
        if low is not None:
            lines.append(f"SQNR against the float model: {summary['sqnr_db']:.1f} dB, very likely {low:.1f} or more.")
        lines.append(
            f"Calibrated on {counted(samples['calibrated'], 'sample')}, measured on {samples['measured']} {kind}."
        )
    if both := summary["refinement"]:
        rough = f", from {counted(both['plain_samples'], 'sample')}," if "plain_samples" in both else ""
        lines.append(
            f"The baseline{rough} gives {both['plain_sqnr_db']:.1f} dB and the refined model "
            f"{both['refined_sqnr_db']:.1f} dB; "
            f"the {'baseline' if both['kept'] == 'plain' else 'refined one'} was kept."
        )
    if summary["goal"]:
        lines.append(summary["goal"]["sentence"])
    return "\n".join(lines)


def _task(row: dict[str, Any]) -> str:
    figures = (text.format(row[key]) for key, text in _FIGURES.items() if key in row)
    return printable(f"Output {shorten(row['output'])!r}: {'; '.join(figures)}.")


def _is_integer(summary: dict[str, Any]) -> bool:
    return bool(summary["operators"].keys() & {"int8", "int16"})


def _exceptions(operators: list[dict[str, str]]) -> list[str]:
    alike: dict[tuple[str, str, str], list[str]] = {}
    short = shorten_apart((op["name"] for op in operators), 40)
    for op in operators:
        form = op["precision"] + f" with {op['weights']} weights" * (op["weights"] in ("int4", "int2"))
        alike.setdefault((op["type"], form, op["reason"]), []).append(short[op["name"]])
    lines = []
    for (kind, form, reason), names in alike.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(printable(f"  {kind} is {form} ({', '.join(names[:_NAMES_SHOWN])}{more}): {reason}"))
    return lines


def _deployment(summary: dict[str, Any]) -> list[str]:
    lines = [f"Oldest runtime: {summary['oldest_runtime']}."] if summary["oldest_runtime"] else []
    if npu := summary["npu"]:
        dram = f" and {npu['dram_bytes']:,} of DRAM" * bool(npu["dram_bytes"])
        lines.append(
            f"Vela estimates {npu['cycles']:,} cycles on the NPU ({1e3 * npu['cycles'] / npu['clock_hz']:.3g} ms at "
            f"{npu['clock_hz'] / 1e6:g} MHz), with {npu['sram_bytes']:,} bytes of SRAM{dram}."
        )
    if arena := summary["arena_bytes"]:
        roomy = summary["vendor_arena_bytes"]
        vendors = f" ({roomy:,} with room for CMSIS-NN or ESP-NN)" * (roomy > arena)
        lines.append(
            f"Arena: {arena:,} bytes{vendors}. Flash: {summary['flash_bytes']:,} bytes for the model, as exported."
        )
    return lines


def _ends(summary: dict[str, Any]) -> list[tuple[object, ...]]:
    return [
        (
            side,
            shorten(end["name"]),
            end["type"],
            "" if end["scale"] is None else f"{end['scale']:.9g}",
            "" if end["scale"] is None else end["zero_point"],
            "" if end.get("sqnr_db") is None else f"{end['sqnr_db']:.1f} dB",
        )
        for side in ("input", "output")
        for end in summary[side + "s"][:_ENDS_SHOWN]
    ]


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
