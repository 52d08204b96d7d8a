"""The constant factor on attention logits moves into the weights of the queries, which saves a pass over them."""

from collections.abc import Set

from calibrate.prepare.norms.standins import is_dense
from calibrate.prepare.norms.streams import scale_outputs
from qtools.graph import Graph, Op, Tensor
from qtools.graph.splice import bypass, reader_counts


def fold_attention_scales(graph: Graph, shared: Set[Tensor]) -> None:
    producers, readers = graph.producers(), reader_counts(graph)

    def maker(tensor: Tensor) -> Op | None:
        """What computes the values, if nothing else reads them on the way."""
        op = producers.get(tensor) if readers[tensor] == 1 else None
        return maker(op.input(0)) if op and op.kind in ("RESHAPE", "TRANSPOSE") else op

    folded: dict[Op, Tensor] = {}
    for op in (op for op in graph.ops if op.kind == "MUL" and not op.activation):
        logits, factor = sorted(op.operands, key=lambda tensor: tensor.is_constant)
        if factor.is_constant and factor.size == 1 and logits.shape == op.outputs[0].shape:
            product = maker(logits)
            queries = maker(product.input(0)) if product and product.kind == "BATCH_MATMUL" else None
            if queries and is_dense(queries) and not queries.activation and queries.input(1) not in shared:
                scale_outputs(queries, factor.values.ravel())
                folded[op] = logits
    bypass(graph, folded)
