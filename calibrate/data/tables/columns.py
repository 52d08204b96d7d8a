"""Which columns of a table feed the model, and which may hold labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibrate.data.labels.classes import Classes
from calibrate.data.names import folded
from calibrate.data.settings import Columns
from calibrate.data.tables.table import Table, names_labels, names_rows
from qtools.errors import InputError
from qtools.text import printable

_LISTED = 8


@dataclass(frozen=True)
class Choice:
    fed: list[int]
    labels: list[int]  # the likeliest first
    is_guess: bool = False  # a column was left out for its values, not for its name


def choose_columns(table: Table, given: Columns, fits: Callable[[int], bool], classes: Classes) -> Choice | None:
    """`fits` says whether the input can take so many columns. None if no choice fits, or several do."""
    if given is not None:
        fed = named_columns(table, given)
        return Choice(fed, label_columns(table, fed)) if fits(len(fed)) else None
    features = feature_columns(table)
    for fed in features, [position for position in features if folded(table.name(position)) != "y"]:
        if fits(len(fed)):
            return Choice(fed, label_columns(table, fed))
    guesses = [guess for guess in _guesses(table, features, classes) if fits(len(guess.fed))]
    # Of two ends that could be classes, one that never changes is a blank pixel.
    varied = [guess for guess in guesses if all(np.ptp(table.numbers(position)) for position in guess.labels)]
    if len({tuple(guess.fed) for guess in varied or guesses}) != 1:
        return None
    guess = (varied or guesses)[0]
    return Choice(guess.fed, [*label_columns(table, guess.fed), *guess.labels], is_guess=True)


def feature_columns(table: Table) -> list[int]:
    """Those with numbers, but for the time, a row count and labels."""
    if not table.names:
        return table.numeric
    aside = {position for position in table.numeric if names_rows(table.names[position])} | set(_named_labels(table))
    if not table.names[0] and any(table.names):  # pandas' index
        aside.add(0)
    return [position for position in table.numeric if position not in aside]


def label_columns(table: Table, fed: Sequence[int]) -> list[int]:
    """Those that are named so or, failing that, hold words."""
    taken, numeric = set(fed), set(table.numeric)
    rest = [position for position in range(table.cells.shape[1]) if position not in taken]
    named = [p for p in rest if names_labels(table.name(p)) or folded(table.name(p)) == "y"]
    texts = (p for p in rest if p not in numeric and not names_rows(table.name(p)))
    return named or [p for p in texts if table.text(p)[0][:1].isalpha()]


def named_columns(table: Table, given: str | Sequence[str | int]) -> list[int]:
    """Names, positions from 1, and ranges FIRST:LAST of either. A name may stand for several columns."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(table.names or []):
        positions.setdefault(folded(name), []).append(position)

    def find(word: str) -> list[int]:
        if re.fullmatch(r"\d{1,9}", word) and 1 <= int(word) <= table.cells.shape[1]:
            return [int(word) - 1]
        if word and word in positions:
            return positions[word]
        if ends := re.fullmatch(r"(\d+)-(\d+)", word) or re.fullmatch("([^:]+):([^:]+)", word):
            first, last = find(ends[1].strip())[0], find(ends[2].strip())[-1]
            return list(range(first, last + 1) if first <= last else range(first, last - 1, -1))
        raise InputError(
            f"--columns names '{printable(word)}', but {table.where} has the columns "
            f"{listing(table, range(table.cells.shape[1]))}. Give their names, or positions from 1."
        )

    return [p for word in (given.split(",") if isinstance(given, str) else given) for p in find(folded(str(word)))]


def out_of_order(table: Table, fed: Sequence[int]) -> tuple[int, int] | None:
    """Two columns such as acc_z and acc_y, or p10 and p9. A model has no names for its features to go by."""
    latest: dict[tuple[str, str], tuple[int, int]] = {}
    for position in fed:
        name = folded(table.name(position))
        if match := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", name) or re.fullmatch(r"(.*)([xyz])()", name):
            rank, family = int(match[2]) if match[2].isdigit() else ord(match[2]), (match[1], match[3])
            if family in latest and rank < latest[family][0]:
                return latest[family][1], position
            latest[family] = rank, position
    return None


def listing(table: Table, columns: Sequence[int]) -> str:
    if len(columns) <= _LISTED:
        return ", ".join(map(table.label, columns)) or "none"
    return f"{listing(table, columns[: _LISTED - 2])}, ..., {table.label(columns[-1])}"


def _named_labels(table: Table) -> list[int]:
    """Beside x or z, y is an axis."""
    names = [folded(name) for name in table.names or []]
    is_axis = "x" in names or "z" in names
    return [p for p, name in enumerate(table.names or []) if names_labels(name) or (names[p] == "y" and not is_axis)]


def _guesses(table: Table, features: list[int], classes: Classes) -> Iterator[Choice]:
    """Without a first column that only rises, or a column of classes at either end, or both."""
    rises = len(features) > 1 and len(first := table.numbers(features[0])) > 2 and (first[1:] > first[:-1]).all()
    for rest in [features[1:], features] if rises else [features]:
        if rest is not features:
            yield Choice(rest, [])
        if len(rest) > 1 and not _named_labels(table):
            for label, fed in (rest[0], rest[1:]), (rest[-1], rest[:-1]):
                if classes.could_be(table.numbers(label)):
                    yield Choice(fed, [label])
