"""Float ids that are sliced or reshaped and then cast to integers are cast first, so that no float operator is left."""

from dataclasses import replace

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT
from qtools.graph import Model, Op
from qtools.graph.splice import replace_ops
from qtools.text import counted


def cast_ids_first(model: Model, context: Context) -> Remarks:
    count = 0
    for graph in model.graphs:
        producers = graph.producers()
        replacements: dict[Op, list[Op]] = {}
        for cast in graph.ops:
            if cast.kind != "CAST" or (cast.input(0).dtype, cast.outputs[0].dtype) != (FLOAT, "int32"):
                continue
            source = cast.input(0)
            movers: list[Op] = []
            while (op := producers.get(source)) and _only_moves(op, context):
                source, movers = op.input(0), [op, *movers]
            if movers and source in graph.inputs:
                ops = [replace(cast, inputs=[source], outputs=[source.like(f"{source.name}/int32", dtype="int32")])]
                for op in movers:
                    result = op.outputs[0].like(f"{op.outputs[0].name}/int32", dtype="int32")
                    ops.append(replace(op, inputs=[*ops[-1].outputs, *op.inputs[1:]], outputs=[result]))
                ops[-1].outputs = cast.outputs
                replacements[cast] = ops
        replace_ops(graph, replacements)
        count += len(replacements)
    return [f"Moved {counted(count, 'CAST')} to integers up to the input."] * bool(count)


def _only_moves(op: Op, context: Context) -> bool:
    rule = context.table.get(op)
    return bool(rule and rule.rearranges) or op.kind in ("SLICE", "STRIDED_SLICE", "GATHER")
