"""The summary and the listings as text. Whatever comes from the file passes through `printable`."""

import sys
import textwrap
from typing import Any

import numpy as np

from qtools.inspection.listings import Row
from qtools.inspection.plain import to_plain
from qtools.text import columns, counted, printable, shorten

_SHOWN_AT_EACH_END = 3
_LONGEST_WHOLE_VECTOR = 8
_LONGEST_WHOLE_CONSTANT = 64
_LONGEST_WHOLE_TEXT = 100


def render_summary(summary: dict[str, Any]) -> str:
    lines = [
        printable(f"{summary['format']} model" + (f": {summary['description']}" if summary["description"] else ""))
    ]
    for graph in summary["subgraphs"]:
        title = f"Subgraph {graph['index']}" + (f" ({printable(graph['name'])})" if graph["name"] else "")
        layout = ", channels first" if graph["channels_first"] else ""
        lines += ["", f"{title}: {graph['operators']} operators, {graph['tensors']} tensors{layout}"]
        ends = [_end(side, end) for side in ("input", "output") for end in graph[side + "s"]]
        lines += [columns(ends, "  ")] if ends else []
        total, peak = graph["activation_bytes"], graph["peak_activation_bytes"]
        lines.append(f"  activations: {total:,} bytes in all, at most {peak:,} alive at once")
    for signature in summary["signatures"]:
        lines += ["", f"Signature {printable(signature['key'])}: subgraph {signature['subgraph']}"]
        keys = [
            (side, key, f"#{index}") for side in ("input", "output") for key, index in signature[side + "s"].items()
        ]
        lines.append(columns(keys, "  "))
    lines += ["", "Operators", columns(summary["operator_counts"].items(), "  ") or "  none"]
    lines += ["", "Weights", columns(map(_form, summary["weights"]), "  ")] if summary["weights"] else []
    lines += ["", f"Constants: {summary['constant_bytes']:,} bytes"]
    lines += [f"  {dtype}: {size:,}" for dtype, size in summary["constant_bytes_by_type"].items()]
    for title, key in ("Metadata", "metadata"), ("Attached files", "attached_files"):
        lines += [printable(f"{title}: {', '.join(summary[key])}")] if summary[key] else []
    return "\n".join(lines)


def render_listing(name: str, rows: list[Row], full: bool) -> str:
    if not rows:
        body = "  none"
    elif name in _ENTRIES:
        body = "\n".join(_ENTRIES[name](row, full) for row in rows)
    else:
        cells = (["-" if value is None else _show(value, full) for value in row.values()] for row in rows)
        body = columns([list(rows[0]), *cells], "  ")
    return f"{name.capitalize()}\n{body}"


def _form(row: Row) -> list[str]:
    scales = f"blocks of {row['block']}" if row["block"] else f"per {row['scales']}" if row["scales"] else ""
    use = row["use"] if row["use"] in ("dequantized", "looked up") else f"{row['use']} activations"
    return [row["type"], scales, use, counted(row["tensors"], "tensor"), f"{row['values']:,} values"]


def _end(side: str, end: Row) -> list[str]:
    encoding = _pairs(end, ["scale", "zero_point"], False)
    shape = list(end["shape_signature"] or end["shape"])
    return [side, f"#{end['index']}", shorten(end["name"]), f"{end['type']} {shape}", encoding]


def _operator(row: Row, full: bool) -> str:
    kind = row["kind"] + (f" {row['custom_code']}" if row["custom_code"] else "")
    head = f"{kind} v{row['version']}  {row['inputs']} -> {row['outputs']}"
    head += f"  intermediates={row['intermediates']}" if row["intermediates"] else ""
    return _entry(row, head, _pairs(row["options"], list(row["options"]), full), _pairs(row, ["custom_options"], full))


def _tensor(row: Row, full: bool) -> str:
    facts = [f"shape_signature={list(row['shape_signature'])}"] if row["shape_signature"] else []
    facts += [_pairs(row, ["buffer", "bytes", "compression"], full), *(f for f in ("constant", "variable") if row[f])]
    encoding = _pairs(row, ["scale", "zero_point", "quantized_dimension", "min", "max"], full)
    others = (_pairs(row, [key], full) for key in ("quantization_details", "sparsity"))
    return _entry(row, f"{_title(row, full)}  {' '.join(facts)}", encoding, *others)


def _constant(row: Row, full: bool) -> str:
    values = row["values"]
    if full or values.size <= _LONGEST_WHOLE_CONSTANT:
        text = np.array2string(values, max_line_width=110, separator=", ", threshold=sys.maxsize, floatmode="unique")
        text = "\n".join(filter(None, text.split("\n")))
    else:
        text = printable(_show(values.ravel(), full))
    return _entry(row, _title(row, full)) + "\n" + textwrap.indent(text, " " * 6)


def _title(row: Row, full: bool) -> str:
    return f"{row['name'] if full else shorten(row['name'])}  {row['type']} {list(row['shape'])}"


def _entry(row: Row, head: str, *details: str) -> str:
    lines = [f"  {row['subgraph']}:{row['index']}  {head}", *(" " * 6 + detail for detail in details if detail)]
    return "\n".join(printable(line).rstrip() for line in lines)


def _pairs(row: Row, keys: list[str], full: bool) -> str:
    return " ".join(f"{key}={_show(row[key], full)}" for key in keys if row[key] is not None)


def _show(value: Any, full: bool) -> str:
    if isinstance(value, dict):
        return "{" + _pairs(value, list(value), full) + "}"
    if isinstance(value, list | tuple) or np.ndim(value) > 0:
        if full or len(value) <= _LONGEST_WHOLE_VECTOR:
            return "[" + ", ".join(_show(entry, full) for entry in value) + "]"
        start, end = (_show(part, full)[1:-1] for part in (value[:_SHOWN_AT_EACH_END], value[-_SHOWN_AT_EACH_END:]))
        return f"[{start}, ..., {end}] ({len(value)} values)"
    if isinstance(value, float) and abs(value) <= np.finfo(np.float32).max.item() and float(np.float32(value)) == value:
        value = np.float32(value)  # as stored, so that 0.1 reads 0.1
    text = str(value if isinstance(value, np.number) else to_plain(value))
    return text if full else shorten(text, _LONGEST_WHOLE_TEXT)


_ENTRIES = {"operators": _operator, "tensors": _tensor, "constants": _constant}
