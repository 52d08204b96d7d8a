"""Apply rewrites to a float model, and keep only those under which it still computes what the user's does."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from calibrate.context import Caution, Context, Remarks
from calibrate.runtime import RuntimeFailure
from qtools.graph import Model
from qtools.graph.edit import drop_dead_ops, name_uniquely

Rewrite = Callable[[Model, Context], Remarks]  # in place

_SAME_DB = 40.0  # float32's own rounding, and the curves that stand in for others, stay well above this
_SECONDS, _FEWEST = 0.5, 4  # of samples to check that on


@dataclass(frozen=True)
class Prepared:
    whole: Model  # with each norm as a stand-in, which can be edited but not run
    model: Model
    remarks: Remarks
    lowering_remarks: Remarks


def prepare(repairs: Sequence[Rewrite], lowerings: Sequence[Rewrite], model: Model, context: Context) -> Prepared:
    def attempt(kept: Sequence[Rewrite]) -> Prepared:
        whole, remarks = apply((r for r in repairs if r in kept), model, context)
        lowered, lowering_remarks = apply((r for r in lowerings if r in kept), whole, context)
        return Prepared(whole, lowered, remarks, lowering_remarks)

    every = [*lowerings, *repairs]  # no repair can run without the lowerings
    if not _fault(prepared := attempt(every), context):
        return prepared
    kept: list[Rewrite] = []
    cautions = []
    for rewrite in every:
        if fault := _fault(attempt([*kept, rewrite]), context):
            name = rewrite.__name__.replace("_", " ")
            cautions.append(Caution(f"Left out the rewrite '{name}', because {fault}."))
        else:
            kept.append(rewrite)
    prepared = attempt(kept)
    return Prepared(prepared.whole, prepared.model, prepared.remarks + cautions, prepared.lowering_remarks)


def _fault(prepared: Prepared, context: Context) -> str | None:
    if not context.reference or not prepared.remarks + prepared.lowering_remarks:  # each change has its remark
        return None
    reference = context.reference.only(context.affordable(prepared.model, context.reference.indices, _SECONDS, _FEWEST))
    try:
        agreement = reference.measure_model(prepared.model).sqnr_db
    except RuntimeFailure as failure:
        return f"the float model no longer ran: {failure}"
    return f"it changed the float model's outputs ({agreement:.1f} dB)" if agreement < _SAME_DB else None


def apply(rewrites: Iterable[Rewrite], model: Model, context: Context) -> tuple[Model, Remarks]:
    """On a copy."""
    model, remarks = model.copy(), []
    for rewrite in rewrites:
        _tidy(model)
        remarks += rewrite(model, context)
    _tidy(model)
    return model, remarks


def _tidy(model: Model) -> None:
    for graph in model.graphs:
        drop_dead_ops(graph)
    name_uniquely(model)
