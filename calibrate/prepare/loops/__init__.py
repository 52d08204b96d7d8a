"""Recurrent layers that were converted to WHILE loops, in the form that suits the target."""

from calibrate.context import Context, Remarks
from calibrate.prepare.composites import drop_graphs
from calibrate.prepare.loops.cells import find_cell
from calibrate.prepare.loops.counting import count_steps
from calibrate.prepare.loops.fusing import fused_lstm
from calibrate.prepare.loops.unrolling import unrolled
from calibrate.rules.rule import INT8, INT16
from qtools.graph import Model, Op, Tensor
from qtools.graph.splice import bypass, reader_counts
from qtools.text import counted

_MOST_UNROLLED = 8000  # operators for one loop


def replace_loops(model: Model, context: Context) -> Remarks:
    """An NPU takes no loop, and cannot clear a fused LSTM's state, so there every loop is unrolled."""
    precision = INT16 if context.options.activations == INT16 else INT8
    called: set[int] = set()
    fused = steps = 0
    for graph in reversed(model.graphs):  # inner loops first
        readers, kept = reader_counts(graph), []
        copies: dict[Op, Tensor] = {}
        for op in graph.ops:
            loop = count_steps(model, op) if op.kind == "WHILE" else None
            found = None
            if loop:
                wanted = [position for position, tensor in enumerate(op.outputs) if readers[tensor]]
                if context.target.has_npu:
                    found = unrolled(loop, wanted) if len(loop.steps) * len(loop.body.ops) <= _MOST_UNROLLED else None
                    steps += len(loop.steps) * bool(found)
                elif precision == INT8 and graph in (model.graphs[entry.graph] for entry in model.entry_points()):
                    found = fused_lstm(loop, wanted)
                    fused += bool(found)
            if not found:
                kept.append(op)
                continue
            own = {Op("RESHAPE", [result], [op.outputs[position]]): result for position, result in found[1].items()}
            kept += [*found[0], *own]
            copies |= own
            called.update(op.called_graphs.values())
        graph.ops = kept
        if copies:
            bypass(graph, copies)
    drop_graphs(model, called)
    remarks = [f"Unrolled {counted(steps, 'step')} of WHILE, which the NPU cannot run."] * bool(steps)
    fusing = f"Rewrote {fused} WHILE as UNIDIRECTIONAL_SEQUENCE_LSTM. Its state still starts from zero at each call."
    dynamic = (
        "An LSTM stays a loop, since its sizes are dynamic. With --input-shape it can be fused, for a 16-bit cell."
    )
    return remarks + [fusing] * bool(fused) + [dynamic] * (precision == INT8 and _has_dynamic_lstm(model))


def _has_dynamic_lstm(model: Model) -> bool:
    loops = [op for op in model.graphs[0].ops if op.kind == "WHILE" and any(t.is_dynamic for t in op.operands)]
    bodies = [model.graphs[op.options["body_subgraph_index"]] for op in loops]
    is_open = any(tensor.is_dynamic for tensor in model.graphs[0].inputs)
    return is_open and any(find_cell(body.producers(), tensor) for body in bodies for tensor in body.outputs)
