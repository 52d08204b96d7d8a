"""Lint a quantized .tflite model, from any tool, for what a runtime refuses, dies on or gets silently wrong."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibrate.check import floating, kernels, layers, limits, portability
from calibrate.check.faults import CALIBRATE_AGAIN, NOTE, Fault, Faults
from calibrate.check.recurrent import recurrent_faults
from calibrate.check.sharing import sharing_faults
from calibrate.check.site import STORED, Site, float_twin, quoted, scale
from calibrate.check.tensors import file_faults, tensor_faults
from calibrate.rules.rule import ABORTS, REJECTED, SILENT, Scales
from calibrate.runtime import RuntimeCrash, open_session
from calibrate.runtime.workers import Workers
from calibrate.targets import TARGETS, Target
from qtools.errors import InputError, QtoolsError
from qtools.formats import read_model
from qtools.graph import Model, Op, Tensor
from qtools.text import shorten

_SCALE_RULES = (
    layers.layer_faults,
    layers.bias_faults,
    limits.fixed_output_faults,
    limits.ratio_faults,
    limits.input_faults,
    limits.domain_faults,
    recurrent_faults,
    portability.portability_faults,
)
_MALFORMED = (AssertionError, LookupError, ValueError, ArithmeticError)  # from operands that are missing or misshapen


@dataclass(frozen=True)
class Finding:
    rule: str
    effect: str  # rejected, aborts, silent, or note
    kind: str  # of the subject: "model", "tensor", or an operator's type
    subgraph: int | None
    index: int | None  # of the operator or tensor, as `qtools inspect` counts
    name: str | None  # the tensor's, or that of the operator's first output
    problem: str
    fix: str

    @property
    def is_fault(self) -> bool:
        return self.effect != NOTE

    @property
    def subject(self) -> str:
        if self.index is None:
            return "the model"
        what = f"tensor {self.index}" if self.kind == "tensor" else f"operator {self.index}, {self.kind}"
        return (
            f"subgraph {self.subgraph}, " * bool(self.subgraph)
            + what
            + f" {shorten(self.name or '')!r}" * bool(self.name)
        )


def lint(content: bytes, target: str) -> list[Finding]:
    """All that can be told from the file alone, faults before notes."""
    model = read_model(content)
    if model.format != "tflite":
        caution = portability.onnx_caution(model) if model.format == "onnx" else ""
        raise InputError(f"Only .tflite models run on these targets, and this is a .{model.format} model.{caution}")
    if not any(t.is_quantized or (t.is_constant and t.dtype == "float16") for t in model.tensors()):
        raise InputError(f"The model has no quantized tensor, so there is nothing to check. {CALIBRATE_AGAIN}")
    places = {
        item: (number, index)
        for number, graph in enumerate(model.graphs)
        for items in (graph.ops, graph.declared)
        for index, item in enumerate(items)
    }
    findings = []
    with np.errstate(all="ignore"):
        for subject, fault in _faults(model, content, TARGETS[target]):
            if effect := fault.micro if TARGETS[target].is_micro else fault.litert:
                kind = subject.label if isinstance(subject, Op) else "tensor" if subject else "model"
                named = next(iter(subject.outputs), None) if isinstance(subject, Op) else subject
                subgraph, index = places[subject] if subject else (None, None)
                name = named.name if named else None
                findings.append(Finding(fault.rule, effect, kind, subgraph, index, name, fault.problem, fault.fix))
    return sorted(dict.fromkeys(findings), key=lambda finding: not finding.is_fault)


def load(content: bytes, target: str) -> tuple[list[Finding], list[str]]:
    """What the target's own runtime or compiler makes of the model, and a sentence on each that accepted it."""
    workers = Workers(1)
    try:
        if not TARGETS[target].is_micro:
            return [], list(workers.stream(partial(_load_on_litert, content), [1], "Loading"))
        verified = TARGETS[target].verify(content, workers)
    except QtoolsError as failure:
        if isinstance(failure, RuntimeCrash):
            failure.unless_killed()
        said = str(failure).rstrip(".")
        fix = f"Mend any other finding first. {CALIBRATE_AGAIN}"
        effect = ABORTS if isinstance(failure, RuntimeCrash) else REJECTED
        return [Finding("load", effect, "model", None, None, None, f"{said[:1].upper()}{said[1:]}.", fix)], []
    unloaded = [f"Not loaded on the target. {verified.missing_tool}"] if verified.missing_tool else []
    notes = [Finding("target", NOTE, "model", None, None, None, said, "") for said in (*verified.warnings, *unloaded)]
    return notes, list(verified.notes)


def _load_on_litert(content: bytes) -> Iterator[str]:
    open_session(read_model(content), content=content)
    yield "Loaded on LiteRT."


def _faults(model: Model, content: bytes, target: Target) -> Iterator[tuple[Op | Tensor | None, Fault]]:
    twin = float_twin(model)
    producers = {tensor: op for graph in model.graphs for tensor, op in graph.producers().items()}
    yield from ((None, fault) for fault in file_faults(model, content))
    yield from portability.mediapipe_faults(model)
    for tensor in model.tensors():
        yield from ((tensor, fault) for fault in tensor_faults(tensor, producers.get(tensor)))
    for op, float_op in zip(model.ops(), twin.ops(), strict=True):
        try:
            yield from ((op, fault) for fault in _operator_faults(Site(op, float_op, target, producers)))
        except _MALFORMED:
            problem = "Its operands do not have the number, types or shapes that this operator takes."
            yield op, Fault("malformed", problem, CALIBRATE_AGAIN, REJECTED, SILENT)
    with suppress(*_MALFORMED):  # reported just above, or by the runtime
        yield from sharing_faults(model, twin, target)


def _operator_faults(site: Site) -> Faults:
    yield from kernels.conversion_faults(site)
    yield from kernels.vela_faults(site)
    yield from floating.block_faults(site)
    yield from floating.float_activation_faults(site)
    if site.precision is None or any(map(floating.block_of, site.op.operands)):
        return
    yield from kernels.kernel_faults(site)
    yield from kernels.operand_faults(site)
    ends = [t for t in [*site.op.operands, *site.op.outputs] if t.dtype in STORED]
    if site.rule and site.rule.scales is Scales.FREE and (bare := [t for t in ends if not t.is_quantized]):
        problem = f"{quoted(bare[0])} is {bare[0].dtype} but has no scale."
        yield Fault("no-encoding", problem, "Give it a scale and a zero point.", SILENT, SILENT)
    elif all(t.is_constant or 0 < scale(t) < np.inf for t in ends if t.is_quantized):  # else the tensor is at fault
        for rule in _SCALE_RULES:
            yield from rule(site)
