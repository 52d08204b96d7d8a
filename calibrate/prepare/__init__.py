"""Float model -> float model that computes the same and quantizes well. One rewrite a file."""

from calibrate.context import Job
from calibrate.prepare.biases import complete_layers
from calibrate.prepare.clamps import remove_idle_clamps
from calibrate.prepare.composites import inline_composites, move_constants_inward
from calibrate.prepare.constants import check_weights, describe_folding, expand_sparse, fold_constants
from calibrate.prepare.dequantize import dequantize_model, integer_interface
from calibrate.prepare.equivalents import lower_operators
from calibrate.prepare.masks.inputs import shrink_all_masks
from calibrate.prepare.shapes import fix_input_shapes, make_static
from calibrate.prepare.split_outputs import split_outputs
from calibrate.refine.outliers import prepare_transformer
from calibrate.refine.pooling import split_global_pools
from qtools.graph import Model
from qtools.graph.edit import drop_dead_ops, name_uniquely
from qtools.text import counted

__all__ = ["fix_input_shapes", "integer_interface", "repair", "reshape_interface", "to_float"]


def to_float(model: Model) -> list[str]:
    """Make a model as it was read into a plain float one, in place. Returns a note on each change."""
    notes = inline_composites(model) + expand_sparse(model) + dequantize_model(model)
    folded, moved = fold_constants(model), 0
    while count := move_constants_inward(model):  # each round goes one call deeper
        moved += count
        folded += fold_constants(model)
    check_weights(model)
    notes += describe_folding(folded)
    return notes + ([f"Moved {counted(moved, 'constant')} into the loop or branch that uses it."] if moved else [])


def reshape_interface(model: Model, job: Job) -> None:
    """The changes to inputs and outputs that the user asked for, or that the target needs, in place."""
    make_static(model, job)
    if job.options.split_outputs:
        split_outputs(model, job)


def repair(model: Model, job: Job) -> None:
    """In place; each repair adds a sentence to `job.notes`."""
    _tidy(model)
    shrink_all_masks(model, job)
    remove_idle_clamps(model, job)
    complete_layers(model, job)
    _tidy(model)
    prepare_transformer(model, job)
    lower_operators(model, job)
    split_global_pools(model, job)
    _tidy(model)


def _tidy(model: Model) -> None:
    for graph in model.graphs:
        drop_dead_ops(graph)
    name_uniquely(model)
