"""Tables as samples: one a row, or windows of rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrate.data.gather import Gathered
from calibrate.data.inputs import Input, show
from calibrate.data.labels import Offer
from calibrate.data.names import folded
from calibrate.data.tables.columns import (
    choose_columns,
    feature_columns,
    label_columns,
    listing,
    named_columns,
    out_of_order,
)
from calibrate.data.tables.table import Table
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.text import counted


@dataclass(frozen=True)
class _Window:
    rows: int  # in one sample
    transposed: bool = False  # the input has its channels first


class Tables:
    """Cuts the tables of one input into samples. Later ones give the columns that the first gave, by name."""

    def __init__(self, item: Input, gathered: Gathered) -> None:
        self.item, self.gathered = item, gathered
        self.first: tuple[Table, list[int]] | None = None
        self.left_over = 0

    def cut(self, table: Table) -> tuple[Array, dict[str, Array]]:
        """The samples along the first axis, and what may be their labels, by a name for each."""
        fed, labels = self._columns(table)
        values, window = table.values(fed, self.item), self._window(len(table.cells), len(fed))
        assert window
        count, rest = divmod(len(values), window.rows)
        if not count:
            raise InputError(
                f"{table.where} has {counted(len(values), 'row')}, but one sample of input {self.item} takes "
                f"{window.rows}. Give whole windows."
            )
        self.left_over += rest
        self.gathered.warnings += table.notes
        windows = values[: len(values) - rest].reshape(count, window.rows, -1)
        windows = windows.transpose(0, 2, 1) if window.transposed else windows
        shape = (-1,) if self.item.dims == (-1,) else self.item.row
        offers = {f"The labels in column {table.label(p)}": _commonest(_labels(table, p), window.rows) for p in labels}
        return windows.reshape(count, *shape), offers

    def remarks(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a warning."""
        if self.first is None:
            return
        table, fed = self.first
        window = self._window(len(table.cells), len(fed))
        assert window
        if window.rows > 1:
            how = "one sample a file" if -1 in self.item.row else f"in windows of {window.rows} rows"
        else:
            how = "one sample a row" + (", the last axis changing fastest" if self.item.has_several_axes else "")
        rest = f"; {counted(self.left_over, 'row')} at the end filled no window" if self.left_over else ""
        yield f"Input {self.item} gets {counted(len(fed), 'column')} ({listing(table, fed)}), {how}{rest}.", False

    def _columns(self, table: Table) -> tuple[list[int], list[int]]:
        given, rows = self.gathered.settings.columns, len(table.cells)
        choice = choose_columns(table, given, lambda width: bool(self._window(rows, width)), self.gathered.classes)
        if choice is None:
            found = feature_columns(table) if given is None else named_columns(table, given)
            raise InputError(
                f"{table.where} has {counted(rows, 'row')} and {counted(len(found), 'column')} "
                f"{'of values' if given is None else 'named by --columns'} ({listing(table, found)}), but input "
                f"{self.item} takes {self._wanted()}. Pick them with --columns, by name or by position from 1."
            )
        if self.first is None:
            self.first = table, choice.fed
            if given is None and (pair := out_of_order(table, choice.fed)):
                self.gathered.warnings.append(
                    f"{table.where} has column {table.label(pair[0])} before {table.label(pair[1])}, and they are fed "
                    "in that order. Give --columns in the order that the model takes."
                )
            if choice.is_guess:
                left_out = sorted(set(feature_columns(table)) - set(choice.fed))
                self.gathered.warnings.append(
                    f"{table.where} has more columns than input {self.item} takes. Left out, as a time or a label: "
                    f"{listing(table, left_out)}. If that is wrong, pick the columns with --columns."
                )
        elif table.names and self.first[0].names and given is None:
            wanted, found_names = ([folded(t.name(p)) for p in fed] for t, fed in (self.first, (table, choice.fed)))
            if wanted != found_names and sorted(wanted) == sorted(set(found_names)):
                by_name = dict(zip(found_names, choice.fed, strict=True))
                return [by_name[name] for name in wanted], choice.labels
        return choice.fed, choice.labels

    def _window(self, rows: int, width: int) -> _Window | None:
        sizes = [-1] if self.item.dims == (-1,) else [size for size in self.item.row if size != 1]
        if not width or sizes.count(-1) > 1:
            return None
        if sizes == [-1]:
            return _Window(rows if width == 1 else 1)
        if -1 in sizes:
            fits = width == -math.prod(sizes) and -1 in (sizes[0], sizes[-1])
            return _Window(rows, transposed=sizes[0] != -1) if fits else None
        size = math.prod(sizes)
        if width == size:
            return _Window(1)
        if len(sizes) > 1 and width in (sizes[-1], size // sizes[0]):
            return _Window(size // width)
        if len(sizes) == 2 and width == sizes[0] and (width < sizes[1] or rows == sizes[1]):
            return _Window(sizes[1], transposed=True)
        return _Window(size) if width == 1 == len(sizes) and rows % size == 0 else None

    def _wanted(self) -> str:
        sizes = [size for size in self.item.row if size != 1]
        if -1 in sizes:
            return f"a table of shape {show(tuple(sizes))}"
        return f"{math.prod(sizes)} columns" + (f", or {sizes[-1]} in windows of rows" if len(sizes) > 1 else "")


def gather_table(table: Table, gathered: Gathered) -> None:
    """One table with all the samples. For several inputs, each one's columns bear its name."""
    entry = gathered.only_entry(table.where)
    names = {folded(name) for name in table.names or []}
    gathered.used_settings.add("columns")
    if len(entry.required) > 1 and all(folded(item.name) in names for item in entry.required):
        fed = {
            item: [p for p, name in enumerate(table.names or []) if folded(name) == folded(item.name)]
            for item in entry.required
        }
        gathered.add_arrays({item.name: table.values(columns, item) for item, columns in fed.items()})
        labels = label_columns(table, [position for columns in fed.values() for position in columns])
        offers = {f"The labels in column {table.label(p)}": _labels(table, p) for p in labels}
    else:
        tables = Tables(gathered.only_column(table.where).input, gathered)
        samples, offers = tables.cut(table)
        gathered.add_array(samples)
        gathered.remark(tables.remarks())
    gathered.offers += [Offer(name, values) for name, values in offers.items()]


def _labels(table: Table, position: int) -> Array:
    if position in table.numeric and np.isfinite(numbers := table.numbers(position)).all():
        return numbers
    return np.array([text[:200] for text in table.text(position)])


def _commonest(labels: Array, rows: int) -> Array:
    """For each window."""
    if rows == 1:
        return labels
    values, codes = np.unique(labels, return_inverse=True)
    windows = codes[: len(codes) - len(codes) % rows].reshape(-1, rows)
    return np.asarray(values[[np.bincount(window).argmax() for window in windows]])
