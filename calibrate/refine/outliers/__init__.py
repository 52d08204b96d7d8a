"""Transformers have a few channels, neurons and rows that are far larger than the rest. Set them apart."""

from calibrate.candidate import Candidate
from calibrate.context import Caution, Context, Remarks
from calibrate.dialects import dialect_of
from calibrate.prepare import prepare
from calibrate.prepare.norms.standins import has_norms
from calibrate.refine.baseline import measure
from calibrate.refine.outliers.attention import centre_values
from calibrate.refine.outliers.channels import add_knees, shrink_outlier_channels
from calibrate.refine.outliers.feedforward import find_blocks, split_blocks
from calibrate.refine.outliers.sections import cut_streams
from calibrate.refine.outliers.survey import survey
from qtools.graph import Model
from qtools.graph.edit import shared_constants
from qtools.text import counted


def separate_outliers(candidate: Candidate) -> Candidate:
    if candidate.whole is None:  # saved statistics hold the model as it was after this step
        return candidate
    context = candidate.context
    prepared = prepare([tame_outliers], dialect_of(context.format).LOWERINGS, candidate.whole, context)
    remarks, cautions = prepared.remarks, [remark for remark in prepared.remarks if isinstance(remark, Caution)]
    # A recipe may name a tensor that would be gone.
    if remarks != cautions and (candidate.choices.unmatched or not context.recipe.resolve(prepared.model).unmatched):
        return Candidate.of(context, prepared.model, measure(context, prepared.model), [*candidate.remarks, *remarks])
    statistics = measure(context, candidate.model) if has_norms(candidate.whole) else candidate.statistics
    return candidate.with_model(candidate.model, statistics, cautions)


def tame_outliers(model: Model, context: Context) -> Remarks:
    """In place, on a model whose norms are still whole."""
    if model.format == "onnx":
        from calibrate.refine.outliers.products import split_outlier_channels

        return split_outlier_channels(model, context)
    if not has_norms(model):
        return []
    notes, shared = [], shared_constants(model)
    blocks = {graph: find_blocks(graph, shared) for graph in model.graphs}
    found = survey(model, context, (block.hidden for each in blocks.values() for block in each))
    measured = len(found.energies)
    if split := sum(split_blocks(graph, each, found) for graph, each in blocks.items()):
        notes.append(f"Gave the outlier neurons of {counted(split, 'feed-forward block')} ranges of their own.")
    if len(found.energies) < measured:
        found = survey(model, context)
    if knees := sum(add_knees(graph, found) for graph in model.graphs):
        notes.append(f"Gave a second stage to {counted(knees, 'norm')} whose rows differ widely in size.")
    if not context.options.per_tensor:  # with one scale for a whole layer, its weights could not take the outliers
        if not context.keeps_names and (cuts := sum(cut_streams(graph, found, shared) for graph in model.graphs)):
            notes.append(f"Gave the residual stream new channel scales at {counted(cuts, 'point')}.")
        if moved := sum(shrink_outlier_channels(graph, found, shared) for graph in model.graphs):
            notes.append(f"Moved {counted(moved, 'outlier channel')} around the norms into the weights.")
    if centred := sum(map(centre_values, model.graphs)):
        notes.append(f"Took the mean out of the values of {counted(centred, 'attention')} over many keys.")
    return notes
