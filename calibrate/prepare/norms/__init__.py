"""Rewrites that let transformers, and any model with a layer norm or an RMS norm, run accurately in integers."""

from calibrate.context import Context, Remarks
from calibrate.prepare.norms.attention import fold_attention_scales
from calibrate.prepare.norms.lowering import lower_norms
from calibrate.prepare.norms.standins import gather_norms
from calibrate.prepare.norms.streams import find_streams
from qtools.graph import Model
from qtools.graph.edit import shared_constants
from qtools.text import counted


def rebuild_norms(model: Model, context: Context) -> Remarks:
    """Leaves each norm whole, as a stand-in that steps can edit, until `spell_out_norms`."""
    shared = shared_constants(model)
    count = sum(gather_norms(graph, shared) for graph in model.graphs)
    if not count:
        return []
    for graph in model.graphs:
        fold_attention_scales(graph, shared)
        for stream in find_streams(graph, shared):
            stream.centre()
    return [f"Rebuilt {counted(count, 'norm')} from operators that are accurate in integers."]


def spell_out_norms(model: Model, context: Context) -> Remarks:
    for graph in model.graphs:
        lower_norms(graph, context)
    return []
