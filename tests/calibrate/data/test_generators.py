import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from calibrate.data import load_samples, memory
from qtools.errors import InputError
from tests.calibrate.data.support import fed, joined, model_of, noise, signatures_of

A, B = noise(5, 1, 4), noise(5, 1, 4, seed=1)
TWO = model_of(b=(1, 4), a=(1, 4))


class EagerTensor:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize(
    "item",
    [
        lambda a, b: [b, a],
        lambda a, b: (EagerTensor(b), EagerTensor(a[0])),
        lambda a, b: {"a": a, "b": b.astype(np.float64)},
        lambda a, b: ("serving_default", {"a": a.tolist(), "b": b}),
    ],
)
def test_the_converters_forms(item):
    def representative_dataset():
        yield from map(item, A, B)

    assert_array_equal(joined(representative_dataset, TWO, "a:0"), A[:, 0])
    assert_array_equal(joined(representative_dataset(), TWO, "b:0"), B[:, 0])


def test_it_runs_once_and_may_reuse_its_buffer_and_never_end():
    made = []

    def endless():
        buffer = np.empty((1, 4), np.float32)
        for number in itertools.count():
            made.append(number)
            buffer[:] = number
            yield [buffer]

    samples = load_samples(endless, model_of(x=(1, 4)), limit=3)
    assert [x[0, 0] for x in fed(samples) + fed(samples)] == [0, 1, 2, 0, 1, 2]
    assert made == [0, 1, 2]


def test_an_endless_one_needs_a_limit(monkeypatch):
    monkeypatch.setattr(memory, "MAX_YIELDED", 50)
    with pytest.raises(InputError, match="may be endless"):
        load_samples(itertools.repeat([A[0]]), model_of(x=(1, 4)))


def test_sizes_may_differ_where_they_are_dynamic():
    items = [noise(1, 3, 4), noise(9, 4), noise(2, 5, 4)]
    assert [x.shape for x in fed(load_samples(items, model_of(x=(-1, -1, 4))))] == [(1, 3, 4), (1, 9, 4), (2, 5, 4)]


def test_batches_are_regrouped_to_the_models():
    data = noise(12, 4)
    for batch in (1, 3):
        assert_array_equal(joined(np.split(data, [5, 6]), model_of(x=(batch, 4))), data)


def test_scalars():
    assert fed(load_samples(([number] for number in (3, 4)), model_of(x=((), "int64")))) == [3, 4]


def test_interleaved_signatures_are_sorted_and_capped():
    model = signatures_of(encode={"x": (1, 4)}, decode={"z": (1, 4)})
    items = (item for a, b in zip(A, B, strict=True) for item in (("decode", {"z": b}), ("encode", {"x": a})))
    samples = list(load_samples(items, model, limit=2).read(range(4)))
    assert [sample.graph for sample in samples] == [0, 0, 1, 1]
    assert_array_equal([x for sample in samples for x in sample.feed.values()], [*A[:2], *B[:2]])
    with pytest.raises(InputError, match="no samples for signature 'decode'"):
        load_samples([("encode", {"x": A[0]})], model)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        ([[A[0]]], r"Item 0 .* has 1 arrays. .* order: 'b' \[1, 4\], 'a'"),
        ([[A[0], B[0]], [A[0], noise(1, 5)]], r"Item 1 .* shape \[1, 5\]"),
        ([("other", {"a": A[0]})], "Use one of 'serving_default'"),
        ([[A[0], None]], "Python objects"),
        ({"a": [[1, 2], [3]], "b": B}, "cannot be made an array"),
        (lambda: None, "type NoneType"),
        (7, "type int"),
    ],
)
def test_faults(source, message):
    with pytest.raises(InputError, match=message):
        load_samples(source, TWO)
