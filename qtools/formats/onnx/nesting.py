"""Move the nodes of an If's branch out into the graph around it, and back."""

from collections import Counter
from collections.abc import Iterator

from onnx import GraphProto, NodeProto, helper

from qtools.formats.onnx.reader import captured_names, subgraphs
from qtools.formats.onnx.writer import rename_captures

_MOVED_OUT = "its nodes were moved out"  # a branch's doc_string


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def names_read(node: NodeProto) -> list[str]:
    return [*node.input, *(name for inner in subgraphs(node) for name in captured_names(inner))]


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    graph.ClearField("node")
    graph.node.extend(copies)


def move_out(graph: GraphProto, position: int, branch: GraphProto) -> None:
    """The branch of the node at that position is then always computed, and the If only chooses its results."""
    uses = Counter(name for inner in all_graphs(graph) for name in _defined(inner))
    renamed = {}
    for name in _defined(branch):
        renamed[name] = name
        while uses[renamed[name]] > (renamed[name] == name):
            renamed[name] += "_"
        uses[renamed[name]] += 1
    for node in branch.node:
        node.input[:], node.output[:] = (
            [renamed.get(name, name) for name in names] for names in (node.input, node.output)
        )
        for inner in subgraphs(node):
            rename_captures(inner, renamed)
    for constant in branch.initializer:
        constant.name = renamed[constant.name]
    graph.initializer.extend(branch.initializer)
    moved = [NodeProto.FromString(node.SerializeToString()) for node in branch.node]
    for field in ("node", "initializer", "value_info"):
        branch.ClearField(field)
    for number, value in enumerate(branch.output):
        source = renamed.get(value.name, value.name)
        value.name = f"{source}/chosen_{len(uses)}_{number}"
        branch.node.append(helper.make_node("Identity", [source], [value.name]))
    branch.doc_string = _MOVED_OUT
    set_nodes(graph, [*graph.node[:position], *moved, *graph.node[position:]])


def move_back(graph: GraphProto) -> None:
    """Every node that only an emptied branch needs goes into it. An inner If comes first, and so is filled first."""
    while found := next(((n, b) for n in graph.node for b in subgraphs(n) if b.doc_string == _MOVED_OUT), None):
        holder, branch = found
        branch.ClearField("doc_string")
        inside = set(captured_names(branch))
        outside = {*(value.name for value in graph.output), *holder.input}
        outside.update(name for other in subgraphs(holder) if other is not branch for name in captured_names(other))
        kept, moved = [], []
        for node in reversed(graph.node):
            is_wanted, is_kept = not inside.isdisjoint(node.output), not outside.isdisjoint(node.output)
            # A runtime finds its integer kernel only if the conversion is in the same graph as the operator.
            if is_wanted and (not is_kept or node.op_type == "DequantizeLinear"):
                moved.append(NodeProto.FromString(node.SerializeToString()))
                inside.update(names_read(node))
            if is_kept or not is_wanted:
                kept.append(node)
                outside.update(names_read(node) if node is not holder else ())
        copies = {
            node.output[0]: f"{node.output[0]}/{branch.output[0].name}" for node in moved if node.output[0] in outside
        }
        set_nodes(branch, [*moved[::-1], *branch.node])
        for node in branch.node:
            node.input[:], node.output[:] = (
                [copies.get(name, name) for name in names] for names in (node.input, node.output)
            )
            for inner in subgraphs(node):
                rename_captures(inner, copies)
        set_nodes(graph, kept[::-1])


def _defined(graph: GraphProto) -> list[str]:
    names = [
        *(v.name for v in graph.input),
        *(c.name for c in graph.initializer),
        *(n for node in graph.node for n in node.output),
    ]
    return [name for name in dict.fromkeys(names) if name]
