"""Users' text (tensor names, labels) made harmless for the place where it is shown."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or fake a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str, width: int = 60) -> str:
    """Keep both ends of a long name: converters join many names with ';', and either end may be the telling one."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def shorten_apart(names: Iterable[str], width: int = 60) -> dict[str, str]:
    """As `shorten`, but names that it would make alike show the place where they differ."""
    short = {name: shorten(name, width) for name in names}
    alike: dict[str, list[str]] = {}
    for name, shown in short.items():
        alike.setdefault(shown, []).append(name)
    for group in (group for group in alike.values() if group[1:]):
        for name in group:
            places = [len(os.path.commonprefix([name, other])) for other in group if other != name]  # noqa: RUF071
            first, last = min(places), max(places)
            short[name] = _around(name, [last] if last - first < width // 3 else [first, last], width)
    counts = Counter(short.values())
    return {name: shown if counts[shown] == 1 else name for name, shown in short.items()}


def _around(text: str, places: list[int], width: int) -> str:
    size = (width - 3) // len(places) - 3
    starts = [max(place - size * 2 // 3, 0) for place in places]
    return (
        "..." * bool(starts[0])
        + "...".join(text[start : start + size] for start in starts)
        + "..." * (starts[-1] + size < len(text))
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{printable(shorten(name))}'" for name in names[:most]) + more


def columns(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Rows as left-aligned terminal columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells)


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which no cell opens as a formula in a spreadsheet."""

    def as_text(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return ("'" if cell.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(cell)

    return table.map(as_text).to_csv(index=False, lineterminator="\n")
