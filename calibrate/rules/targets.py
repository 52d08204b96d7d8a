"""The rows for microcontrollers, as differences from LiteRT's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from calibrate.rules.rule import INT8, Limit, Rule, Scales
from calibrate.rules.tflite import RULES, classes, recurrent
from qtools.graph import Op

_MICRO_LACKS = (
    "EXP", "GELU", "LOG", "LSTM", "MATRIX_SET_DIAG", "RANK", "REDUCE_PROD", "RELU_0_TO_1", "RELU_N1_TO_1",
    "REVERSE_SEQUENCE", "SELECT", "SPARSE_TO_DENSE", "SQRT", "TILE", "TOPK_V2",
)  # fmt: skip
_MICRO_LACKS_INT16 = (
    "BATCH_TO_SPACE_ND", "DIV", "EMBEDDING_LOOKUP", "EQUAL", "FILL", "GATHER", "GATHER_ND", "GREATER", "GREATER_EQUAL",
    "LESS", "LESS_EQUAL", "MIRROR_PAD", "NOT_EQUAL", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "SPACE_TO_BATCH_ND",
)  # fmt: skip
_NPU_ONLY, _NPU_ONLY_INT8 = ("EXP", "LOG"), ("GELU", "RELU_0_TO_1", "RELU_N1_TO_1", "TILE")

# What Vela leaves on the CPU whatever the shapes, for the Ethos-U55.
LEFT_ON_CPU = frozenset((
    "ARG_MIN", "ASSIGN_VARIABLE", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "CALL_ONCE", "DEPTH_TO_SPACE", "DIV",
    "DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "EQUAL", "FILL", "GATHER", "GATHER_ND", "GREATER", "GREATER_EQUAL",
    "IF", "L2_NORMALIZATION", "LESS", "LESS_EQUAL", "LOG_SOFTMAX", "NOT_EQUAL", "READ_VARIABLE", "REVERSE_V2",
    "SELECT_V2", "SHAPE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SVDF", "VAR_HANDLE", "WHILE",
))  # fmt: skip


def _only_int8(rules: Mapping[str, Rule], kinds: Iterable[str]) -> dict[str, Rule]:
    return {kind: replace(rules[kind], versions={INT8: rules[kind].versions[INT8]}) for kind in kinds}


def _limited(rule: Rule, *limits: Limit) -> Rule:
    return replace(rule, limits=(*rule.limits, *limits))


def _pads(op: Op) -> bool:
    return not op.input(2).is_constant or bool(op.input(2).values.any())


def _micro() -> dict[str, Rule]:
    rules = {kind: rule for kind, rule in RULES.items() if kind not in _MICRO_LACKS}
    rules |= _only_int8(rules, _MICRO_LACKS_INT16)
    lstm = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    flat_logits = Limit(
        "fewer than 4,096 classes, or it aborts on flat logits", lambda op: classes(op) >= 4096, (INT8,)
    )
    return rules | {
        "CONV_2D": replace(rules["CONV_2D"], int4_weights=(INT8,)),
        "FULLY_CONNECTED": replace(rules["FULLY_CONNECTED"], int4_weights=(INT8,), int4_per_channel=False),
        "RELU6": replace(rules["RELU6"], scales=Scales.SELECTED, floor=None),  # it does not rescale
        "SPACE_TO_BATCH_ND": _limited(rules["SPACE_TO_BATCH_ND"], Limit("zero padding", _pads)),
        lstm: _limited(rules[lstm], recurrent.PLAIN_LSTM),
        # With an int8 output the kernel aborts once a row's exponentials add up to 512.
        "SOFTMAX": replace(
            rules["SOFTMAX"],
            wide_output=lambda op: (2**-16, -32768) if classes(op) >= 512 else None,
            cautions=(flat_logits,),
        ),
    }


def _ethos_u(micro: Mapping[str, Rule]) -> dict[str, Rule]:
    """What is not on the NPU runs on TFLite Micro. int4 weights and an int16 PRELU fail Vela's whole compile."""
    rules = {kind: replace(rule, int4_weights=()) for kind, rule in micro.items()}
    return (
        rules | {kind: RULES[kind] for kind in (*_NPU_ONLY, "SOFTMAX")} | _only_int8(RULES, (*_NPU_ONLY_INT8, "PRELU"))
    )


TFLM_RULES = _micro()
ETHOS_U_RULES = _ethos_u(TFLM_RULES)
