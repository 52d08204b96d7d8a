"""An output that joins values of very different ranges becomes one output for each part."""

from calibrate.context import Job
from calibrate.data.inputs import show
from calibrate.plan.joined import joined_outputs
from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import drop_dead_ops, name_uniquely
from qtools.graph.splice import bypass


def split_outputs(model: Model, job: Job) -> None:
    joining = [op for op in model.ops() if (rule := job.table.get(op)) and rule.joins]
    names = {tensor.name for op in joining for tensor in op.operands}
    opened: dict[Tensor, dict[Tensor, Op]] = {}
    for join in joined_outputs(model, job.table, job.quick_ranges(model, names)) if names else []:
        if join.output.name not in job.feedback:
            opened.setdefault(join.output, {}).update({op.outputs[0]: op for op in join.ops})
    if not opened:
        job.warnings.append("--split-outputs changed nothing: no output joins values of very different ranges.")
    for output, producers in opened.items():
        _split(model, output, _parts(output, producers, job), job)
    name_uniquely(model)


def _parts(tensor: Tensor, producers: dict[Tensor, Op], job: Job) -> list[Tensor]:
    if not (op := producers.get(tensor)):
        return [tensor]
    inputs = job.table.rules[op.kind].data_inputs(op)
    return [part for index in inputs for part in _parts(op.input(index), producers, job)]


def _split(model: Model, output: Tensor, parts: list[Tensor], job: Job) -> None:
    graph = next(graph for graph in model.graphs if output in graph.outputs)
    outputs = [part.like(f"{output.name}_{number}") for number, part in enumerate(parts)]
    copies = {Op("RESHAPE", [part], [new]): part for part, new in zip(parts, outputs, strict=True)}
    graph.ops += copies
    graph.outputs = [new for tensor in graph.outputs for new in (outputs if tensor is output else [tensor])]
    bypass(graph, copies)
    drop_dead_ops(graph)
    label = output.name
    for signature in model.signatures:
        named = {}
        for key, tensor in signature.outputs.items():
            if tensor is not output:
                named[key] = tensor
                continue
            label = key
            while any(f"{label}_{number}" in signature.outputs for number in range(len(outputs))):
                label += "_part"
            named |= {f"{label}_{number}": new for number, new in enumerate(outputs)}
        signature.outputs = named
    # It describes the outputs by position.
    model.metadata = [entry for entry in model.metadata if entry[0] != "TFLITE_METADATA"]
    listed = ", ".join(f"{f'{label}_{n}'!r} {show(t.shape_signature or t.shape)}" for n, t in enumerate(outputs))
    job.notes.append(f"Split an output into its parts, in the order and layout in which they were joined: {listed}.")
