"""Float model -> float model that computes the same and quantizes well. One rewrite a file."""

from calibrate.context import Context, Remarks
from calibrate.prepare.activations import fuse_activations
from calibrate.prepare.balancing import balance_joined_features
from calibrate.prepare.biases import complete_layers
from calibrate.prepare.casts import cast_ids_first
from calibrate.prepare.clamps import remove_idle_clamps
from calibrate.prepare.composites import inline_composites, move_constants_inward
from calibrate.prepare.constants import check_weights, describe_folding, expand_sparse, fold_constants
from calibrate.prepare.dequantize import dequantize_model, integer_interface
from calibrate.prepare.dilations import restore_dilations
from calibrate.prepare.equivalents import lower_convolutions, lower_operators
from calibrate.prepare.equivalents.integers import narrow_integers
from calibrate.prepare.exponentials import bound_exponentials
from calibrate.prepare.loops import replace_loops
from calibrate.prepare.loops.lists import read_lists, refuse_flex
from calibrate.prepare.loops.rolling import fuse_unrolled_lstms
from calibrate.prepare.loops.state import remove_resets
from calibrate.prepare.masks.idle import remove_idle_masks
from calibrate.prepare.masks.inputs import shrink_all_masks
from calibrate.prepare.mediapipe import standardize_transposed_convolutions
from calibrate.prepare.norms import rebuild_norms, spell_out_norms
from calibrate.prepare.rewriting import Prepared, Rewrite, apply, prepare
from calibrate.prepare.shapes import fix_input_shapes, make_static
from calibrate.prepare.split_outputs import split_outputs
from calibrate.prepare.transposes import cancel_transposes
from calibrate.prepare.weight_kernels import use_weight_kernels
from qtools.graph import Model
from qtools.text import counted

__all__ = [
    "FOR_FLOAT_ACTIVATIONS",
    "LOWERINGS",
    "REPAIRS",
    "REPLACING",
    "Prepared",
    "Rewrite",
    "apply",
    "fix_input_shapes",
    "integer_interface",
    "prepare",
    "reshape_interface",
    "to_float",
]


REPAIRS: tuple[Rewrite, ...] = (
    remove_idle_masks,
    shrink_all_masks,
    remove_idle_clamps,
    cast_ids_first,
    restore_dilations,
    bound_exponentials,
    lower_convolutions,
    complete_layers,
    balance_joined_features,
    replace_loops,
    fuse_unrolled_lstms,
    cancel_transposes,
    rebuild_norms,
    fuse_activations,
)
# These remove operators that a recipe may name.
REPLACING: tuple[Rewrite, ...] = (
    cast_ids_first,
    restore_dilations,
    bound_exponentials,
    lower_convolutions,
    balance_joined_features,
    replace_loops,
    fuse_unrolled_lstms,
    cancel_transposes,
    fuse_activations,
)
LOWERINGS: tuple[Rewrite, ...] = (spell_out_norms, lower_operators)  # into operators that the target runs
FOR_FLOAT_ACTIVATIONS: tuple[Rewrite, ...] = (remove_idle_masks, complete_layers, use_weight_kernels)


def to_float(model: Model, *, for_integers: bool = True) -> list[str]:
    """Make a model as it was read into a plain float one, in place. Returns a note on each change."""
    remove_resets(model)
    notes = inline_composites(model, keep_weightless=not for_integers) + expand_sparse(model) + dequantize_model(model)
    notes += read_lists(model) + standardize_transposed_convolutions(model)
    refuse_flex(model)
    folded, moved = fold_constants(model), 0
    while count := move_constants_inward(model):  # each round goes one call deeper
        moved += count
        folded += fold_constants(model)
    check_weights(model)
    notes += describe_folding(folded)
    return notes + ([f"Moved {counted(moved, 'constant')} into the loop or branch that uses it."] if moved else [])


def reshape_interface(model: Model, context: Context) -> Remarks:
    """The changes to inputs and outputs that the user asked for, or that the target needs, in place."""
    remarks = make_static(model, context) + narrow_integers(model, context)
    return remarks + (split_outputs(model, context) if context.options.split_outputs else [])
