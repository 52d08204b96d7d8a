"""The logits behind a classifier's outputs."""

from calibrate.rules.rule import Table
from calibrate.runtime.reference import output_labels
from qtools.graph import Model, Op, Tensor


def softmax_outputs(model: Model, table: Table) -> dict[str, tuple[Op, Tensor]]:
    """By label, for each output that a softmax makes: that operator, and the tensor in which its logits are made."""
    found = {}
    for index, labels in output_labels(model).items():
        graph = model.graphs[index]
        producers, outputs = graph.producers(), {tensor.name: tensor for tensor in graph.outputs}

        def source(tensor: Tensor, producers: dict[Tensor, Op] = producers) -> Tensor:
            while (op := producers.get(tensor)) and (rule := table.get(op)) and rule.reshapes:
                tensor = op.input(0)
            return tensor

        for label, name in labels.items():
            op = producers.get(source(outputs[name])) if name in outputs else None
            if (
                op
                and (rule := table.get(op))
                and rule.normalizes_rows
                and op.options.get("axis", -1) in (-1, len(op.input(0).shape) - 1)
            ):
                logits = source(op.input(0))
                if logits in producers and op.input(0).shape[-1:] > (1,) and op.options.get("beta", 1) == 1:
                    found[label] = op, logits
    return found
