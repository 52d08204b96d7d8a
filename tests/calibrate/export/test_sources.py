"""Exported code is compiled with every warning an error, and run against the stand-ins in stubs/."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from calibrate import calibrate, export_c
from qtools.formats import read_model, write_model
from tests.calibrate.rules.cases import lstm, model_of
from tests.calibrate.rules.support import isolated, needs_tflm, run_micro
from tests.calibrate.support import cnn, command
from tests.support import ROOT, Builder

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")
pytestmark = [needs_compiler, needs_tflm]

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion", "-Wundef", "-Werror"]
SELF_TEST = """
#include "model_vectors.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
int main() {
  tflite::MicroMutableOpResolver<MODEL_OPERATOR_COUNT> resolver;
  tflite::MicroInterpreter interpreter(model_data, resolver, nullptr, 0);
  if (!model_register_operators(resolver) || interpreter.AllocateTensors() != kTfLiteOk) return 1;
  std::printf("%ld\\n", model_self_test(interpreter));
}
"""


def run(folder, *arguments):
    done = subprocess.run(list(map(str, arguments)), cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.split()


def build(folder, content, main):
    graph = read_model(content).graphs[0]
    sizes = [str(t.size * np.dtype(t.dtype).itemsize) for t in [*graph.inputs, *graph.outputs]]
    stub = [f"-DSTUB_INPUTS={len(graph.inputs)}", f"-DSTUB_TENSORS={len(sizes)}", f"-DSTUB_BYTES={','.join(sizes)}"]
    (folder / "main.cc").write_text(main)
    if sources := sorted(folder.glob("*.c")):
        run(folder, "gcc", "-std=c99", *STRICT, "-c", *sources)
    parts = [*folder.glob("*.cc"), *folder.glob("*.o")]
    run(folder, "g++", "-std=c++11", *STRICT, *stub, "-I", Path(__file__).with_name("stubs"), *parts, "-o", "main")


def stored(tensors, reals, count):
    """Sample by sample, as the stand-in reads and writes them."""
    columns = []
    for tensor, values in zip(tensors, reals, strict=True):
        if tensor.is_quantized:
            limits, q = np.iinfo(tensor.dtype), tensor.quantization
            values = np.clip(np.rint(values / q.scale[0]) + q.zero_point[0], limits.min, limits.max)
        columns.append(values.astype(tensor.dtype))
    return b"".join(column[sample].tobytes() for sample in range(count) for column in columns)


def two_inputs():
    b = Builder()
    first, second = b.input('*/ #error "x" /* ??/\n', (1, 6)), b.input("error x\\", (1, 6))
    total = b.op("ADD", [first, second], name="\u00e9\u202e\u65e5")
    return b.bytes(total, b.dense(total, 3, name="\u65e5")), b.samples(8)


def recurrent():
    b = Builder()
    return write_model(model_of(b, lstm(b, b.input("x", (1, 5, 4))))), b.samples(8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "suffix", "options", "operators"),
    [
        (two_inputs, ".c", {"activations": "int16"}, ["Add", "FullyConnected"]),
        (two_inputs, ".cc", {"io": "float32"}, ["Add", "Dequantize", "FullyConnected", "Quantize"]),
        (recurrent, ".c", {}, ["UnidirectionalSequenceLSTM", *["Reset"] * 4]),
    ],
)
def test_the_self_test_feeds_the_samples_and_counts_wrong_outputs(tmp_path, make, suffix, options, operators):
    model, data = make()
    content = calibrate(model, data, target="tflm", effort="fast", **options).model
    export_c(content, tmp_path / f"model{suffix}", vectors=data, samples=3)
    build(tmp_path, content, SELF_TEST)
    graph = read_model(content).graphs[0]
    outputs = bytearray(stored(graph.outputs, isolated(run_micro, content, data), 3))
    (tmp_path / "outputs.bin").write_bytes(outputs)
    assert run(tmp_path, "./main") == [*operators, "0"]
    assert (tmp_path / "inputs.bin").read_bytes() == stored(graph.inputs, data.values(), 3)
    outputs[-1] ^= 1
    (tmp_path / "outputs.bin").write_bytes(outputs)
    assert run(tmp_path, "./main")[-1] == "1"
    (tmp_path / "outputs.bin").write_bytes(b"")
    assert run(tmp_path, "./main")[-1] == "-1"


@pytest.mark.slow
def test_the_manual_goes_from_a_float_model_to_main(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, data = cnn(12)
    Path("model.tflite").write_bytes(model)
    np.savez("data.npz", **data)
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/targets.md").read_text("utf-8"), re.M | re.S))
    assert [command(capsys, *line.split()[1:])[0] for line in blocks["sh"].splitlines()] == [0, 0]
    content = Path("model_int8.tflite").read_bytes()
    build(tmp_path, content, blocks["cpp"])
    (scores,) = isolated(run_micro, content, data)
    Path("outputs.bin").write_bytes(stored(read_model(content).graphs[0].outputs, [scores], 5))
    np.testing.assert_allclose(np.array(run(tmp_path, "./main")[-9::2], float), scores[4], atol=1e-5)
    exec(blocks["python"], {})
    assert Path("trace.npz").is_file()


def test_vectors_of_another_model_do_not_compile(tmp_path):
    export_c(cnn(seed=1)[0], tmp_path / "model.c", vectors=cnn()[1])
    export_c(cnn(seed=2)[0], tmp_path / "model.c")
    with pytest.raises(AssertionError, match="belong to another model"):
        run(tmp_path, "gcc", "-c", "model_vectors.c")
