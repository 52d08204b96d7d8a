"""Verification with each target's own tool, where that is installed."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from calibrate.rules import table_for
from calibrate.rules.rule import FLOAT
from calibrate.rules.targets import LEFT_ON_CPU
from calibrate.runtime import open_session, vela
from calibrate.runtime.workers import Workers
from qtools.formats import read_model
from qtools.graph import Model, Op
from qtools.text import shorten

_NAMED = 3  # operators of each kind


def verification_runtime(target: str) -> str | None:
    """A `Runnable.runtime`. An NPU cannot be run here, and TFLite Micro lacks some of its kernels."""
    return "tflm" if target == "tflm" and find_spec("tflite_micro") else None


def verify_on_target(content: bytes, target: str, workers: Workers) -> tuple[list[str], list[str]]:
    """Notes and warnings. Raises a `QtoolsError` if the target's tool refuses the model."""
    if target == "litert":
        return [], []
    model = read_model(content)
    warnings = _interface_warnings(model)
    if target == "tflm":
        if not verification_runtime(target):
            return [], [*warnings, _not_verified("TFLite Micro", "tflm")]
        next(workers.stream(partial(_load, content), 1, "Loading on TFLite Micro"))
        return ["Verified on TFLite Micro."], warnings
    if not find_spec("ethosu"):
        expected = [op for op in model.ops() if op.kind in LEFT_ON_CPU or any(t.dtype == FLOAT for t in op.operands)]
        return [], [*warnings, *_cpu_warning("Vela will leave", expected), _not_verified("Vela", "ethos-u")]
    accelerator = vela.U55  # the narrowest
    if flags := [t.name for graph in model.graphs for t in [*graph.inputs, *graph.outputs] if t.dtype == "bool"]:
        accelerator = vela.U85
        warnings.append(
            f"This model compiles for the Ethos-U85 but not the U55, where Vela fails on a bool that enters or leaves "
            f"a subgraph, as {shorten(flags[0])!r} does."
        )
    left = vela.operators_left_on_cpu(content, accelerator)
    note = f"Compiled by Vela for {accelerator}" + ("." if left else ": every operator is on the NPU.")
    kernels = table_for("tflite", "tflm").rules
    if stranded := sorted({op.kind for op in left if op.kind in table_for("tflite", target).rules.keys() - kernels}):
        warnings.append(f"TFLite Micro has no integer kernel for {', '.join(stranded)}, which Vela left on the CPU.")
    return [note], warnings + _cpu_warning("Vela left", left)


def _load(content: bytes) -> Iterator[None]:
    open_session(read_model(content), "tflm", content)
    yield None


def _interface_warnings(model: Model) -> list[str]:
    warnings = []
    if len(model.signatures) > 1:
        warnings.append("TFLite Micro runs a model's first subgraph only, so the other signatures are out of reach.")
    if dynamic := [t.name for t in model.graphs[0].inputs if -1 in (t.shape_signature or ())[1:]]:
        warnings.append(f"Input {dynamic[0]!r} has a dynamic size, which this target lacks. Fix it with --input-shape.")
    return warnings


def _not_verified(tool: str, extra: str) -> str:
    return f"Verified on LiteRT only. To verify with {tool}, run in the qtools checkout: pip install '.[{extra}]'"


def _cpu_warning(verb: str, ops: list[Op]) -> list[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for op in ops:
        names[op.label].append(repr(shorten(op.outputs[0].name, 40)) if op.outputs else "no output")
    kinds = (
        f"{kind} ({', '.join(found[:_NAMED])}{f' and {len(found) - _NAMED} more' * (len(found) > _NAMED)})"
        for kind, found in names.items()
    )
    return [f"{verb} {len(ops)} operator{'s' * (len(ops) > 1)} on the CPU: {'; '.join(kinds)}."] if ops else []
