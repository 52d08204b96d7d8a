"""A data set bound to a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibrate.data.column import BadValues, Column
from calibrate.data.inputs import Entry
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.text import printable


@dataclass(frozen=True)
class Sample:
    index: int
    graph: int
    feed: dict[str, Array]  # by tensor name; C-contiguous, with the batch axis; float32 if float or quantized


@dataclass(frozen=True)
class Group:
    """The samples of one signature. An optional input may have no column."""

    entry: Entry
    columns: list[Column]
    chosen: Sequence[int] | None = None  # the positions in the columns, if not all are used

    def __len__(self) -> int:
        return len(self.chosen or self.columns[0]) if self.columns else 1


class Samples:
    """Samples, signature by signature, read on demand. Safe to share between threads, to fork and to pickle."""

    are_alike = False  # whether every signature sees the same kind of values
    shared_inputs: frozenset[str] = frozenset()  # tensors whose one array serves many samples

    def __init__(
        self,
        groups: Sequence[Group],
        labels: Array | None,
        warnings: list[str],
        notes: Sequence[str] = (),
        label_remark: str | None = None,
    ) -> None:
        self._groups = list(groups)
        self.labels = labels  # class indices, one for each row of each sample's batch
        self.warnings = warnings
        self.notes = list(notes)  # on how the data was read
        self.label_remark = label_remark  # what was assumed of the labels, or why those in the data are of no use

    def __len__(self) -> int:
        return sum(map(len, self._groups))

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        for index in map(int, indices):
            group, position = self._locate(index)
            try:
                given = {column.input.tensor: column.read(position) for column in group.columns}
            except BadValues as fault:
                raise InputError(f"The data's {self.describe(index)} {fault}") from None
            feed = {
                item.tensor: given[item.tensor] if item.tensor in given else np.zeros(item.default_shape, item.dtype)
                for item in group.entry.inputs
            }
            yield Sample(index, group.entry.graph, feed)

    def graph_of(self, index: int) -> int:
        return self._locate(index)[0].entry.graph

    def describe(self, index: int) -> str:
        """The sample as its owner knows it: a file's name, or a position counted from 0."""
        group, position = self._locate(index)
        name = f"sample {position}"
        for column in group.columns[:1]:
            batch = column.input.batch
            first, last = position * batch, min(position * batch + batch, column.kept) - 1
            part, last_part = column.part_of(first), column.part_of(last)
            if part.file_name is None:
                name += f" (rows {first} to {last})" if batch > 1 else ""
            elif part is not last_part:
                name = f"batch from {part.file_name} to {last_part.file_name}"
            elif part.count > batch:
                name = f"sample {(first - part.first) // batch} of {part.file_name}"
            else:
                name = part.file_name
        return printable(f"{name} for signature '{group.entry.key}'" if len(self._groups) > 1 else name)

    def _locate(self, index: int) -> tuple[Group, int]:
        position = index
        for group in self._groups:
            if 0 <= position < len(group):
                return group, group.chosen[position] if group.chosen else position
            position -= len(group)
        raise IndexError(f"no sample {index} among {len(self)}")
