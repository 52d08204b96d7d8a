"""Time single operators on each target, and write the rates that fit them to calibrate/targets/costs.json.

    python scripts/fit_costs.py [TARGET...]

Run it on an idle machine. docs/modes.md says what the units are, and what is assumed where nothing can be run.
"""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from calibrate.plan import OpConfig, Scheme, make_plan
from calibrate.rewrite import rewrite
from calibrate.runtime import open_session, vela
from calibrate.targets import TARGETS
from calibrate.targets.costs import CONVERSION, family_of, measures
from qtools.formats import write_model
from qtools.graph import Graph, Model, Op, Quantization, Tensor

FILE = Path(__file__).parent.parent / "calibrate/targets/costs.json"
FORMS = {
    "litert": ("float32", "int8", "int16", "dynamic"),
    "tflm": ("float32", "int8", "int16"),
    "ethos-u": ("int8", "int16"),
}
SIZES = {
    "litert": ((1, 64), (2, 512), (8, 16), (8, 256), (24, 32), (16, 128), (8, 768), (12, 384)),
    "tflm": ((1, 32), (2, 96), (8, 8), (8, 32), (16, 16)),
}
SIZES["ethos-u"] = ((1, 128), (8, 16), (8, 96), (24, 32))
FLOAT_ON_A_MICROCONTROLLER = 4  # times int8: vendors' libraries have fast integer kernels only
CYCLES_OF_THE_CPU = 10  # of a Cortex-M beside the NPU, for a nanosecond of the portable kernels on a computer
RNG = np.random.default_rng(0)


def operators(side, width):
    """One of each family, on [1, side, side, width]."""
    shape = (1, side, side, width)

    def one(kind, *operands, inputs=(shape,), result=shape, **options):
        given = [Tensor(f"x{n}", shape=own) for n, own in enumerate(inputs)]
        constants = [
            Tensor.constant(f"c{n}", RNG.normal(size=c) / 8)
            if isinstance(c, tuple)
            else Tensor.constant(f"c{n}", c, "int32")
            for n, c in enumerate(operands)
        ]
        return Op(kind, given + constants, [Tensor("y", shape=result)], options)

    window, rows = {"padding": 0, "stride_h": 1, "stride_w": 1}, side * side
    yield one("CONV_2D", (width, 3, 3, width), (width,), **window)
    yield one("CONV_2D", (width, 1, 1, width), (width,), **window)
    yield one("DEPTHWISE_CONV_2D", (1, 3, 3, width), (width,), depth_multiplier=1, **window)
    yield one("FULLY_CONNECTED", (width, width), (width,), inputs=[(rows, width)], result=(rows, width))
    yield one("BATCH_MATMUL", inputs=[(2, rows, width), (2, width, rows)], result=(2, rows, rows))
    yield one("SOFTMAX", beta=1.0)
    yield one("MEAN", [1, 2], result=(1, 1, 1, width), keep_dims=True)
    yield one("ADD", inputs=[shape, shape])
    yield one("MUL", inputs=[shape, shape])
    yield one("TANH")
    yield one("TRANSPOSE", [0, 2, 1, 3])
    yield one("RESHAPE", [rows, width], result=(rows, width))


def in_form(op, form, table):
    model = Model([Graph([t for t in op.operands if not t.is_constant], op.outputs, [op])])
    if form == "float32":
        return model
    ranges = {tensor.name: (-8.0, 8.0) for tensor in model.tensors() if not tensor.is_constant}
    plan = make_plan(model, table, ranges, Scheme(OpConfig(form), form if form.startswith("int") else "float32"))
    return rewrite(plan).model if plan.precision[op] == form else None


def conversion(size, form):
    ends = {"int8": ("float32", "int8"), "int16": ("int8", "int16"), "float32": ("float32", "int8")}[form]
    x, y = (
        Tensor(name, dtype, (1, size), quantization=Quantization.of(0.1) if "int" in dtype else None)
        for name, dtype in zip("xy", ends, strict=True)
    )
    return Model([Graph([x], [y], [Op("QUANTIZE", [x], [y])])])


def nanoseconds(model, runtime):
    session = open_session(model, runtime)
    session.run({t.name: RNG.integers(-8, 8, t.shape).astype(t.dtype) for t in model.graphs[0].inputs})
    times = []
    while len(times) < 3 or (sum(times) < 5e6 and len(times) < 200):
        start = time.perf_counter_ns()
        session.interpreter.invoke()
        times.append(time.perf_counter_ns() - start)
    return min(times)


def cycles(model):
    compiled = vela.compile_for(write_model(model), vela.U55)
    return None if compiled.left_on_cpu else compiled.figures["cycles"]


def fit(name):
    table, rows = TARGETS[name].table, {}
    measure = cycles if name == "ethos-u" else partial(nanoseconds, runtime=name)
    for side, width in SIZES[name]:
        for form in FORMS[name]:
            models = [
                (family_of(op, table), measures(op, table), in_form(op, form, table)) for op in operators(side, width)
            ]
            if form != "dynamic":
                models.append((CONVERSION, (1, side * side * width, 0, 0), conversion(side * side * width, form)))
            for family, amounts, model in models:
                if model and (cost := measure(model)):
                    rows.setdefault(family, {}).setdefault(form, []).append(np.array(amounts) / cost)
    errors = []
    for forms in rows.values():
        for form, relative in forms.items():  # each row is divided by its measurement, so errors are relative
            unit = np.max(relative, axis=0) + 1e-30
            forms[form] = nnls(relative / unit, np.ones(len(relative)))[0] / unit
            errors += list(np.abs(np.array(relative) @ forms[form] - 1))
    print(
        f"{name}: {len(errors)} operators, half of them fitted within {np.median(errors):.0%} "
        f"and nine in ten within {np.quantile(errors, 0.9):.0%}"
    )
    return rows


def main():
    found = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in sys.argv[1:] or FORMS:
        rates = fit(name)
        for family, on_cpu in found["tflm"].items() if name == "ethos-u" else ():
            left = {form: np.array(own) * CYCLES_OF_THE_CPU for form, own in on_cpu.items()}
            rates[family] = left | rates.get(family, {})
        for forms in rates.values() if name == "tflm" else ():
            forms["float32"] = np.maximum(forms["float32"], FLOAT_ON_A_MICROCONTROLLER * forms["int8"])
        found[name] = {
            family: {form: [float(f"{x:.3g}") for x in own] for form, own in forms.items()}
            for family, forms in rates.items()
        }
    FILE.write_text(
        re.sub(r"\[[^\]]*\]", lambda row: json.dumps(json.loads(row[0])), json.dumps(found, indent=1)) + "\n"
    )


if __name__ == "__main__":
    main()
