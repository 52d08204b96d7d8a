"""TFLite Micro. Its rows are stated as differences from LiteRT's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec

from calibrate.rules.rule import ABORTS, INT8, INT16, REJECTED, SILENT, Limit, Rule, Scales, Table
from calibrate.rules.tflite import RULES, UNUSABLE, classes, micro, recurrent
from calibrate.runtime.arena import arena_of
from calibrate.runtime.workers import Workers
from calibrate.targets.releases import oldest_micro
from calibrate.targets.target import Target, Verification, how_to_install
from calibrate.targets.vendors import avoid_vendor_faults
from qtools.formats import read_model
from qtools.graph import Model, Op

_LACKS = (
    "EXP", "GELU", "LOG", "LSTM", "MATRIX_SET_DIAG", "RANK", "REDUCE_PROD", "RELU_0_TO_1", "RELU_N1_TO_1",
    "REVERSE_SEQUENCE", "SELECT", "SPARSE_TO_DENSE", "SQRT", "TILE", "TOPK_V2",
)  # fmt: skip
_LACKS_INT16 = (
    "BATCH_TO_SPACE_ND", "DIV", "EMBEDDING_LOOKUP", "EQUAL", "FILL", "GATHER", "GATHER_ND", "GREATER", "GREATER_EQUAL",
    "LESS", "LESS_EQUAL", "MIRROR_PAD", "NOT_EQUAL", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "SPACE_TO_BATCH_ND",
)  # fmt: skip
_CHECKS_SHARING = {
    "CONCATENATION": (INT8, "uint8"),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D", "AVERAGE_POOL_2D"), (INT8, "uint8", INT16)),
}
_RATIO_EFFECTS = {"SUB": ABORTS, "SQUARED_DIFFERENCE": SILENT}
_OTHER_INT16_KERNELS = {"SQUARED_DIFFERENCE": None, "UNIDIRECTIONAL_SEQUENCE_LSTM": None, "GREATER": SILENT}
_UNUSABLE_EFFECTS = {
    **dict.fromkeys(("SCATTER_ND", "MATRIX_DIAG", "NEG"), REJECTED),
    **dict.fromkeys(("ADD_N", "CUMSUM", "ZEROS_LIKE"), SILENT),
}

ESTIMATED_ARENA = "The arena size is a generous estimate: measuring it needs the 'tflm' extra, on x86-64 Linux."


def only_int8(rules: Mapping[str, Rule], kinds: Iterable[str]) -> dict[str, Rule]:
    return {kind: replace(rules[kind], versions={INT8: rules[kind].versions[INT8]}) for kind in kinds}


def _limited(rule: Rule, *limits: Limit) -> Rule:
    return replace(rule, limits=(*rule.limits, *limits))


def _pads(op: Op) -> bool:
    return not op.input(2).is_constant or bool(op.input(2).values.any())


def _with_its_faults(kind: str, rule: Rule) -> Rule:
    """It checks other things than LiteRT does, and nothing about a layer."""
    return replace(
        rule,
        checks_sharing=_CHECKS_SHARING.get(kind, ()),
        ratio=rule.ratio and replace(rule.ratio, effect=_RATIO_EFFECTS.get(kind, rule.ratio.effect)),
        other_kernels={INT16: _OTHER_INT16_KERNELS[kind]} if kind in _OTHER_INT16_KERNELS else {},
        limits=tuple(replace(limit, effect=SILENT) for limit in rule.limits) if rule.layer else rule.limits,
    )


def _rules() -> dict[str, Rule]:
    rules = {kind: _with_its_faults(kind, rule) for kind, rule in RULES.items() if kind not in _LACKS}
    rules |= only_int8(rules, _LACKS_INT16)
    rules |= {kind: _limited(rules[kind], *limits) for kind, limits in micro.LIMITS.items() if kind in rules}
    lstm = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    flat_logits = Limit(
        "fewer than 4,096 classes, or it aborts on flat logits", lambda op: classes(op) >= 4096, (INT8,)
    )
    return rules | {
        "CONV_2D": replace(rules["CONV_2D"], int4_weights=(INT8,)),
        "FULLY_CONNECTED": replace(rules["FULLY_CONNECTED"], int4_weights=(INT8,), int4_per_channel=False),
        "RELU6": replace(rules["RELU6"], scales=Scales.SELECTED, floor=None),  # it does not rescale
        "SPACE_TO_BATCH_ND": _limited(rules["SPACE_TO_BATCH_ND"], Limit("zero padding", _pads, effect=SILENT)),
        lstm: _limited(rules[lstm], recurrent.PLAIN_LSTM),
        # With an int8 output the kernel aborts once a row's exponentials add up to 512.
        "SOFTMAX": replace(
            rules["SOFTMAX"],
            wide_output=lambda op: (2**-16, -32768) if classes(op) >= 512 else None,
            cautions=(flat_logits,),
        ),
    }


TABLE = Table(
    "TFLite Micro",
    f"{__name__}:TABLE",
    _rules(),
    {kind: replace(row, effect=_UNUSABLE_EFFECTS.get(kind, row.effect)) for kind, row in UNUSABLE.items()},
    lacks=micro.lacks,
)


class Micro(Target):
    name, table, is_micro = "tflm", TABLE, True
    per_channel_dense = False  # several vendors' kernels refuse it, or silently use the first scale

    @property
    def runtime(self) -> str | None:
        return "tflm" if find_spec("tflite_micro") else None

    def verify(self, content: bytes, workers: Workers) -> Verification:
        warnings = interface_warnings(read_model(content))
        arena = arena_of(content)  # which loads the model, if the runtime is installed
        if not self.runtime:
            return Verification((), warnings, how_to_install("TFLite Micro", "tflm"), arena)
        return Verification(("Verified on TFLite Micro's portable kernels.",), warnings, arena=arena)

    def adapt(self, quantized: Model) -> None:
        avoid_vendor_faults(quantized)

    def oldest_runtime(self, model: Model) -> str | None:
        return oldest_micro(model)


def interface_warnings(model: Model) -> tuple[str, ...]:
    warnings = []
    if len(model.signatures) > 1:
        warnings.append("TFLite Micro runs a model's first subgraph only, so the other signatures are out of reach.")
    if dynamic := [t.name for t in model.graphs[0].inputs if -1 in (t.shape_signature or ())[1:]]:
        warnings.append(f"Input {dynamic[0]!r} has a dynamic size, which this target lacks. Fix it with --input-shape.")
    return tuple(warnings)
