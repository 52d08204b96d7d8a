"""Collects what the readers find into one column for each input."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from calibrate.data.binding import bind, expected_keys, named_keys, one_array_a_sample
from calibrate.data.column import Column
from calibrate.data.inputs import Entry, Input
from calibrate.data.labels import Labels, Offer, array_offers, find_labels
from calibrate.data.labels.classes import Classes
from calibrate.data.names import split_of, stem_of
from calibrate.data.order import PEEKED, is_worth_judging, peek
from calibrate.data.samples import Group
from calibrate.data.settings import Settings
from calibrate.data.spool import Source, Spool
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.text import printable


class Gathered:
    def __init__(
        self, entries: list[Entry], limit: int | None, where: str, settings: Settings, classes: Classes
    ) -> None:
        self.entries = [entry for entry in entries if entry.inputs]
        self.without_inputs = [entry for entry in entries if not entry.inputs]
        if not self.entries:
            raise InputError("The model has no inputs, so there is nothing to feed. Check how it was exported.")
        self.limit, self.where, self.settings, self.classes = limit, where, settings, classes
        self.columns = {entry: {item: Column(item, limit) for item in entry.inputs} for entry in self.entries}
        self.spool = Spool()
        self.extras: dict[str, Source] = {}  # where labels may be
        self.offers: list[Offer] = []  # where else
        self.used_keys: set[str] = set()
        self.used_settings: set[str] = set()
        self.unused: list[Array] = []  # a few of the first input's samples past the limit
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @property
    def needs_count(self) -> bool:
        """Labels, and other inputs, must agree with the full count."""
        return bool(self.extras) or any(len(entry.inputs) > 1 for entry in self.entries)

    def apart(self) -> "Gathered":
        """An empty one with the same settings, for files that are only looked at."""
        return Gathered(self.entries, self.limit, self.where, self.settings, self.classes)

    def spread(self) -> None:
        """Have the limit take samples evenly from all that are added, in place of the first."""
        for columns in self.columns.values():
            for column in columns.values():
                column.limit = None

    def remark(self, remarks: Iterable[tuple[str, bool]]) -> None:
        for text, is_warning in remarks:
            (self.warnings if is_warning else self.notes).append(text)

    def is_full(self) -> bool:
        """Whether every signature has reached the limit."""
        return all(self.columns[e][item].is_full for e in self.entries for item in e.required or e.inputs)

    def only_entry(self, what: str) -> Entry:
        if len(self.entries) > 1:
            raise InputError(
                f"{what} does not say which of the model's signatures it is for. "
                f"Give an .npz file, a dict or sub-folders with the names {expected_keys(self.entries)}."
            )
        return self.entries[0]

    def only_column(self, what: str) -> Column:
        entry = self.only_entry(what)
        inputs = entry.required or entry.inputs
        if len(inputs) > 1:
            raise InputError(
                f"{what} can feed one input, but the model has {len(inputs)}. "
                f"Give an .npz file, a dict or sub-folders with the names {expected_keys(self.entries)}."
            )
        return self.columns[entry][inputs[0]]

    def add_array(self, array: Source) -> None:
        """All the samples of the only input."""
        self._add_stack(self.only_column(self.where), array, self.where)

    def add_arrays(self, arrays: Mapping[str, Source]) -> None:
        """All the samples, one named array an input."""
        self.extras.update(arrays)
        first = self.entries[0]
        is_unbound = len(self.entries) == 1 == len(first.required) and not named_keys(arrays, first, self.entries)
        if is_unbound and (keys := one_array_a_sample(arrays, first.required[0])):
            self.notes.append(f"Read each of the {len(keys)} arrays in {self.where} as a sample or a batch.")
            for key in keys:
                name = f"{self.where}: '{printable(key)}'"
                self.only_column(name).add(arrays[key], name, self.spool, stacked=False, file_name=key)
            return
        for entry in self.entries:
            for item, key in bind(arrays, entry, self.entries, self.where, self.settings.evaluating).items():
                self.used_keys.add(key)
                if is_unbound and split_of(key) and [stem_of(other) for other in arrays].count(stem_of(key)) > 1:
                    purpose = "evaluate" if self.settings.evaluating else "calibrate"
                    self.notes.append(f"Of the splits in {self.where}, took '{printable(key)}' to {purpose} on.")
                self._add_stack(self.columns[entry][item], arrays[key], f"{self.where}: '{printable(key)}'")

    def _add_stack(self, column: Column, array: Source, name: str) -> None:
        column.add(array, name, self.spool, stacked=True)
        self.peek_past_limit(column, array, True)

    def peek_past_limit(self, column: Column, array: Source, stacked: bool) -> None:
        """`array` holds all the column's samples."""
        if column.input == self.entries[0].inputs[0] and is_worth_judging(column):
            with suppress(InputError):  # those rows are not needed
                self.unused = peek(array, column.input, stacked, column.kept, PEEKED)

    def bind_named(
        self, arrays: Mapping[str, Source], name: str, entry: Entry | None
    ) -> dict[Entry, dict[Input, Source]]:
        """The arrays of one sample, for `entry` or else for the signatures that their keys name."""
        among = self.entries if entry is None else [entry]
        addressed = [each for each in among if named_keys(arrays, each, among)] or among
        return {
            each: {item: arrays[key] for item, key in bind(arrays, each, among, name).items()} for each in addressed
        }

    def bind_ordered(self, arrays: Sequence[Source], name: str) -> dict[Entry, dict[Input, Source]]:
        """The arrays of one sample, from a format that defines their order as that of the graph's inputs."""
        entry = self.only_entry(name)
        for inputs in (entry.inputs, entry.required):
            if len(arrays) == len(inputs):
                return {entry: dict(zip(inputs, arrays, strict=True))}
        raise InputError(
            f"{name} has {len(arrays)} arrays. Give one for each input, in this order: "
            f"{', '.join(map(str, entry.inputs))}."
        )

    def add_sample(self, bound: Mapping[Entry, Mapping[Input, Source]], name: str, file_name: str | None) -> None:
        for entry, arrays in bound.items():
            for item, array in arrays.items():
                column = self.columns[entry][item]
                if isinstance(array, np.ndarray) and not column.is_full:  # a generator may reuse its buffer
                    item.divide(array, name, stacked=False)
                    array = self.spool.keep(array)
                column.add(array, name, self.spool, stacked=False, file_name=file_name)

    def groups(self) -> list[Group]:
        return [*map(self._group, self.entries), *(Group(entry, []) for entry in self.without_inputs)]

    def labels(self, groups: Sequence[Group]) -> Labels:
        offers = [*array_offers(self.extras, self.used_keys), *self.offers]
        if len(groups) > 1:
            return Labels(None, "Labels are of no use for a model with several signatures." if offers else None)
        return find_labels(offers, self.classes, groups[0].columns[0])

    def _group(self, entry: Entry) -> Group:
        columns = [column for column in self.columns[entry].values() if column.offered or not column.input.optional]
        if not any(column.offered for column in columns):
            signature = f" for signature '{printable(entry.key)}'" if len(self.entries) > 1 else ""
            raise InputError(
                f"{self.where} has no samples{signature}. Give some typical inputs; a few hundred are enough."
            )
        counts = [-(-column.offered // column.input.batch) for column in columns]
        if len(set(counts)) > 1:
            listing = ", ".join(f"{n} for '{printable(c.input.name)}'" for n, c in zip(counts, columns, strict=True))
            raise InputError(
                f"{self.where} has different numbers of samples: {listing}. Give every input one value a sample."
            )
        if self.limit is not None and (count := len(columns[0])) > self.limit:
            return Group(entry, columns, [step * count // self.limit for step in range(self.limit)])
        return Group(entry, columns)
