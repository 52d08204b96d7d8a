"""Rewrites that let transformers, and any model with a layer norm or an RMS norm, run accurately in integers."""

from calibrate.context import Job
from calibrate.prepare.norms import gather_norms
from calibrate.prepare.norms.attention import fold_attention_scales
from calibrate.prepare.norms.lowering import lower_norms
from calibrate.prepare.norms.streams import find_streams
from calibrate.refine.outliers.channels import add_knees, shrink_outlier_channels
from calibrate.refine.outliers.feedforward import find_blocks, split_blocks
from calibrate.refine.outliers.survey import survey
from qtools.graph import Model
from qtools.graph.edit import drop_dead_ops, name_uniquely
from qtools.text import counted


def prepare_transformer(model: Model, job: Job) -> None:
    """In place; each rewrite adds a sentence to `job.notes`."""
    count = sum(gather_norms(graph) for graph in model.graphs)
    if not count:
        return
    job.notes.append(f"Rebuilt {counted(count, 'norm')} from operators that are accurate in integers.")
    for graph in model.graphs:
        fold_attention_scales(graph)
        for stream in find_streams(graph):
            stream.centre()
    if "equalization" in job.options.steps and len(job.samples):
        _tame_outliers(model, job)
    for graph in model.graphs:
        lower_norms(graph, job)
        drop_dead_ops(graph)
    name_uniquely(model)


def _tame_outliers(model: Model, job: Job) -> None:
    blocks = {graph: find_blocks(graph) for graph in model.graphs}
    found = survey(model, job, (block.hidden for each in blocks.values() for block in each))
    measured = len(found.energies)
    if split := sum(split_blocks(graph, each, found) for graph, each in blocks.items()):
        job.notes.append(f"Gave the loudest neurons of {counted(split, 'feed-forward block')} ranges of their own.")
    if len(found.energies) < measured:
        found = survey(model, job)
    if knees := sum(add_knees(graph, found) for graph in model.graphs):
        job.notes.append(f"Gave a second stage to {counted(knees, 'norm')} whose rows differ widely in size.")
    # With one scale for a whole layer, its weights could not take the outliers.
    if not job.options.per_tensor and (moved := sum(shrink_outlier_channels(graph, found) for graph in model.graphs)):
        job.notes.append(f"Moved {counted(moved, 'outlier channel')} around the norms into the weights.")
