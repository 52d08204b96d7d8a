"""Users' text (tensor names, labels) made harmless for the place where it is shown."""

from __future__ import annotations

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
