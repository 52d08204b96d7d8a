import contextlib
import json
import struct

import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as api
from hypothesis import given, settings
from hypothesis import strategies as st

from qtools import InputError
from qtools.extraction import extract
from qtools.formats import read_model, write_model
from qtools.formats.flatbuffer.writer import write_flatbuffer
from qtools.formats.tflite import SCHEMA
from qtools.inspection import inspect_model
from qtools.inspection.listings import COLUMNS
from tests.qtools.formats.models import repack, rich_model
from tests.support import Builder

RICH = write_model(rich_model())


def use_in_every_way(content):
    with contextlib.suppress(InputError):
        inspection = inspect_model(content)
        assert inspection.to_text()
        with contextlib.suppress(InputError):
            assert json.loads(inspection.to_json(listings=COLUMNS))
            assert inspection.to_text(listings=COLUMNS)
        with contextlib.suppress(InputError):
            extract(content, "0-1")
        write_model(read_model(content))


@pytest.mark.parametrize("by_offset", [False, True])
def test_every_truncation_is_refused(by_offset):
    net = Builder()
    content = write_flatbuffer(net.model(net.dense(net.input("x", (1, 3)), 2)), SCHEMA, by_offset=by_offset)
    for length in range(len(content)):
        with pytest.raises(InputError, match=r"truncated or damaged|is not a"):
            read_model(content[:length])


def test_a_truncated_zip_is_refused():
    for length in range(RICH.index(b"PK\x03\x04") + 4, len(RICH), 7):
        with pytest.raises(InputError, match="ZIP"):
            read_model(RICH[:length])


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(8, len(RICH) - 1), st.integers(1, 255)), min_size=1, max_size=3))
def test_flipped_bytes_raise_nothing_but_input_errors(flips):
    content = bytearray(RICH)
    for position, bits in flips:
        content[position] ^= bits
    use_in_every_way(bytes(content))


def main(tree):
    return tree.subgraphs[0]


def tensor_named(tree, name):
    return next(tensor for tensor in main(tree).tensors if tensor.name == name)


@pytest.mark.parametrize(
    ("owner", "field", "value", "message"),
    [
        (lambda t: t, "subgraphs", [], "no graph"),
        (main, "inputs", [99], "tensor 99"),
        (main, "outputs", [-1], "tensor -1"),
        (lambda t: main(t).operators[0], "inputs", [-2], "tensor -2"),
        (lambda t: main(t).operators[0], "opcodeIndex", 9, "operator code 9"),
        (lambda t: main(t).operators[0], "largeCustomOptionsOffset", 2**63, "past the end"),
        (lambda t: main(t).tensors[0], "buffer", 99, "buffer 99"),
        (lambda t: main(t).tensors[0], "type", 99, "unknown type"),
        (lambda t: main(t).tensors[0], "shape", [2**31 - 1] * 3, "impossible shape"),
        (lambda t: main(t).tensors[0], "shape", [0] + [2**31 - 1] * 3, "impossible shape"),
        (lambda t: main(t).tensors[0], "shape", [1] * 1000, "impossible shape"),
        (lambda t: main(t).tensors[0], "shape", [-4], "impossible shape"),
        (lambda t: main(t).tensors[1], "externalBuffer", 1, "'weights' keeps its values in another file"),
        (lambda t: main(t).tensors[1], "shape", [21], "shorter than its shape"),
        (lambda t: tensor_named(t, b"words"), "shape", [4], "shorter than its shape"),
        (lambda t: t.metadata[0], "buffer", 99, "buffer 99"),
        (lambda t: t.signatureDefs[0], "subgraphIndex", 5, "graph 5"),
        (lambda t: t.signatureDefs[0].inputs[0], "tensorIndex", 99, "tensor 99"),
    ],
)
def test_each_fault_is_named(owner, field, value, message):
    with pytest.raises(InputError, match=message):
        read_model(repack(RICH, lambda tree: setattr(owner(tree), field, value)))


@pytest.mark.parametrize("length", [2**32 - 1, 2**30, 10**5])
def test_a_huge_vector_length_is_refused(length):
    content = bytearray(RICH + bytes(10**6))
    table = tflite.Model.GetRootAs(RICH).Subgraphs(0)._tab
    struct.pack_into("<I", content, table.Vector(table.Offset(4)) - 4, length)
    with pytest.raises(InputError, match="damaged"):
        read_model(content)


class Shared:
    """Packs its record once, however often it is listed."""

    def __init__(self, record):
        self.record, self.offset = record, None

    def Pack(self, builder):
        self.offset = self.offset or self.record.Pack(builder)
        return self.offset


def share_tables(tree):
    main(tree).tensors = [Shared(api.TensorT())] * 3000
    tree.subgraphs = [Shared(main(tree))] * 3000


def share_a_vector(tree):
    main(tree).operators = [Shared(api.OperatorT(inputs=np.zeros(10**5, np.int32)))] * 3000


def share_a_buffer(tree):
    tree.buffers.append(api.BufferT(data=np.zeros(10**6, np.uint8)))
    tree.metadataBuffer = [len(tree.buffers) - 1] * 3000


@pytest.mark.parametrize("share", [share_tables, share_a_vector, share_a_buffer])
def test_a_small_file_cannot_expand_without_end(share):
    with pytest.raises(InputError, match="over and over"):
        read_model(repack(RICH, share))


def test_the_converters_one_shared_empty_buffer_is_fine():
    content = repack(RICH, lambda tree: tree.buffers.extend([Shared(api.BufferT())] * 3000))
    assert len(read_model(content).stored_buffers) > 3000
