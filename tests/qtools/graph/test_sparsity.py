import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from qtools import InputError
from qtools.formats import read_model, write_model
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.sparsity import densify
from tests.qtools.formats.sparse import sparse_tensor
from tests.support import KERNELS


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data())
def test_densify_equals_the_runtime(data):
    rank = data.draw(st.integers(1, 4))
    axes = sorted(data.draw(st.sets(st.integers(0, rank - 1), max_size=2)))
    blocks = {axis: data.draw(st.integers(1, 3)) for axis in axes}
    shape = tuple(data.draw(st.integers(1, 3)) * blocks.get(axis, 1) for axis in range(rank))
    order = data.draw(st.permutations(range(rank))) + data.draw(st.permutations(range(rank, rank + len(blocks))))
    compressed = [data.draw(st.booleans()) for _ in range(rank)] + [False] * len(blocks)
    dtype = data.draw(st.sampled_from(["float32", "float16", "int8"]))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    dense = (rng.integers(-99, 99, shape) * (rng.random(shape) < 0.3)).astype(dtype)
    dense.flat[-1] = 7
    output = Tensor("dense", dtype, shape)
    op = Op("DENSIFY", [sparse_tensor(dense, order, compressed, blocks)], [output])
    content = write_model(Model([Graph([], [output], [op])]))
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNELS["builtin"])
    interpreter.allocate_tensors()
    interpreter.invoke()
    got = densify(read_model(content).graphs[0].ops[0].input(0))
    np.testing.assert_array_equal(got, dense, strict=True)
    np.testing.assert_array_equal(got, interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def test_a_dense_constant_is_returned_as_it_is():
    assert densify(Tensor.constant("c", [[1.0, 2.0]])).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: setattr(t.sparsity, "traversalOrder", [0, 0]),
        lambda t: setattr(t.sparsity, "dimMetadata", None),
        lambda t: setattr(t.sparsity.dimMetadata[0], "denseSize", 2**30),
        lambda t: setattr(t.sparsity.dimMetadata[1], "arraySegments", None),
        lambda t: setattr(t.sparsity.dimMetadata[1].arraySegments, "values", [0, 2, 1, 3]),
        lambda t: setattr(t.sparsity.dimMetadata[1].arrayIndices, "values", [0, 1, 3]),
        lambda t: (setattr(t, "shape", (2**29, 3)), setattr(t.sparsity.dimMetadata[0], "denseSize", 2**29)),
        lambda t: setattr(t, "data", t.data[:4]),
        lambda t: setattr(t, "shape", (3, 2**30)),
    ],
)
def test_damage_is_named(damage):
    tensor = sparse_tensor(np.eye(3, dtype=np.float32), [0, 1], [False, True])
    damage(tensor)
    with pytest.raises(InputError, match="'sparse' is damaged"):
        densify(tensor)
