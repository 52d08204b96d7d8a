"""Numbers as spreadsheets show them."""

from __future__ import annotations

import re
import unicodedata

_SPECIAL = r"[-+]?(?:nan|inf|infinity)"
_GRAMMARS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|{_SPECIAL}",
        re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}
_USUAL = re.compile(r"-?\d+(\.(?:\d\d?|\d{4,})(?:e[-+]\d+)?)?")  # only for speed
_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")


def marks_of(cell: str) -> str:
    """The decimal marks with which the cell is a number: none, one, or both as in 12 and 1,234."""
    if usual := _USUAL.fullmatch(cell):
        return "." if usual[1] else ".,"
    text = _plain(cell)
    return "".join(mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text))


def to_number(cell: object, mark: str) -> float:
    """NaN for what is no number."""
    text = _plain(str(cell))
    if not _GRAMMARS[mark].fullmatch(text):
        return float("nan")
    return float(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))


def _plain(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    return f"-{negative[1] or negative[2]}" if (negative := _NEGATIVE.fullmatch(text)) else text
