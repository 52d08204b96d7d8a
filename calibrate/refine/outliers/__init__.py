"""Transformers have a few channels, neurons and rows that are far larger than the rest. Set them apart."""

from calibrate.context import Context, Remarks
from calibrate.prepare.norms.standins import NORM
from calibrate.refine.outliers.channels import add_knees, shrink_outlier_channels
from calibrate.refine.outliers.feedforward import find_blocks, split_blocks
from calibrate.refine.outliers.survey import survey
from qtools.graph import Model
from qtools.text import counted


def tame_outliers(model: Model, context: Context) -> Remarks:
    """In place, on a model whose norms are still whole."""
    if model.format == "onnx":
        from calibrate.refine.outliers.products import split_outlier_channels

        return split_outlier_channels(model, context)
    if all(op.kind != NORM for op in model.ops()):
        return []
    notes = []
    blocks = {graph: find_blocks(graph) for graph in model.graphs}
    found = survey(model, context, (block.hidden for each in blocks.values() for block in each))
    measured = len(found.energies)
    if split := sum(split_blocks(graph, each, found) for graph, each in blocks.items()):
        notes.append(f"Gave the outlier neurons of {counted(split, 'feed-forward block')} ranges of their own.")
    if len(found.energies) < measured:
        found = survey(model, context)
    if knees := sum(add_knees(graph, found) for graph in model.graphs):
        notes.append(f"Gave a second stage to {counted(knees, 'norm')} whose rows differ widely in size.")
    # With one scale for a whole layer, its weights could not take the outliers.
    if not context.options.per_tensor and (
        moved := sum(shrink_outlier_channels(graph, found) for graph in model.graphs)
    ):
        notes.append(f"Moved {counted(moved, 'outlier channel')} around the norms into the weights.")
    return notes
