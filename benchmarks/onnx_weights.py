"""Measure qtools' forms of ONNX weights beside `quantize_dynamic`, and write the second part of reports/onnx.md.

Run: python benchmarks/onnx_weights.py EFFICIENTNET MINILM [--cache FOLDER], on x86-64 with VNNI and with valgrind.
Each folder holds model.onnx, calib.npz and eval.npz. Models that are in the cache folder are not made again.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from qtools.dtypes import Array
from qtools.files import write_atomically

REPORT = Path(__file__).resolve().parent.parent / "reports" / "onnx.md"
HEADING = "# ONNX: forms of weights\n"
INTRODUCTION = """
Written by `python benchmarks/onnx_weights.py EFFICIENTNET MINILM`, with ONNX Runtime {version} on x86-64 with VNNI.

SQNR is against the float model on separate evaluation samples. Time is the least CPU time for one sample on one
thread, with the models run in turn. "Without VNNI" is the change in SQNR on the first {few} samples under
`valgrind --tool=none`, whose processor has AVX2 alone. "Made in" is the CPU time of the whole command, start-up
included. `quantize_dynamic` has a scale for each channel.
"""
PEER, NO_DATA = "quantize_dynamic", ", no data"
PEER_SCRIPT = "import sys, onnxruntime.quantization as q; q.quantize_dynamic(*sys.argv[1:], per_channel=True)"
STATIC = ["--onnx-weights int8", "--onnx-weights int8-full", "--onnx-weights uint8"]
DYNAMIC = "--activations dynamic"
EMULATED = [*STATIC[:2], PEER, DYNAMIC]
FOR_TRANSFORMERS = [
    PEER,
    DYNAMIC + NO_DATA,
    DYNAMIC,
    f"{DYNAMIC} --onnx-weights uint8{NO_DATA}",
    f"{DYNAMIC} --weights int4 --block 32{NO_DATA}",
    f"{DYNAMIC} --weights int4 --block 32",
    f"--activations float32{NO_DATA}",
    f"--activations float32 --weights float16{NO_DATA}",
]
FEW, ROUNDS = 2, 25


def make(case: Path, setting: str, folder: Path) -> tuple[Path, float]:
    """The model, and the CPU seconds that it took."""
    path, model = folder / f"{''.join(filter(str.isalnum, setting))}.onnx", case / "model.onnx"
    if not (record := path.with_suffix(".json")).exists():
        data = [] if setting.endswith(NO_DATA) else [case / "calib.npz"]
        ours = ["-m", "calibrate", "calibrate", model, *data, "-o", path, *setting.removesuffix(NO_DATA).split()]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        arguments = ["-c", PEER_SCRIPT, model, path] if setting == PEER else ours
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        record.write_text(json.dumps(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    return path, json.loads(record.read_text())


def open_session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def feeds_of(path: Path) -> list[dict[str, Array]]:
    data = {name: values for name, values in np.load(path).items() if name != "labels"}
    return [{name: values[n : n + 1] for name, values in data.items()} for n in range(len(next(iter(data.values()))))]


def outputs(session: ort.InferenceSession, feeds: list[dict[str, Array]]) -> Array:
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def sqnr(wanted: Array, got: Array) -> float:
    return float(10 * np.log10(np.square(wanted, dtype=float).sum() / np.square(wanted - got, dtype=float).sum()))


def without_vnni(paths: list[Path], feeds: list[dict[str, Array]], folder: Path) -> list[Array]:
    np.savez(few := folder / "few.npz", **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    if missing := [path for path in paths if not path.with_suffix(".npy").exists()]:
        subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, __file__, few, *missing, "--run"], check=True)
    return [np.load(path.with_suffix(".npy")) for path in paths]


def section(title: str, case: Path, settings: list[str], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    made, feeds = {setting: make(case, setting, folder) for setting in settings}, feeds_of(case / "eval.npz")
    emulated = {setting: made[setting][0] for setting in settings if setting in EMULATED}
    plain = dict(zip(emulated, without_vnni(list(emulated.values()), feeds[:FEW], folder), strict=True))
    sessions = [open_session(path) for path in (case / "model.onnx", *(path for path, _ in made.values()))]
    times = np.full(len(sessions), np.inf)
    for number, session in [entry for entry in enumerate(sessions) for _ in range(3)] * ROUNDS:
        start = time.process_time()
        session.run(None, feeds[0])
        times[number] = min(times[number], 1000 * (time.process_time() - start))
    wanted, rows = outputs(sessions[0], feeds), []
    for (setting, (path, seconds)), session, milliseconds in zip(made.items(), sessions[1:], times[1:], strict=True):
        got, name = outputs(session, feeds), f"`{setting.removesuffix(NO_DATA)}`" + NO_DATA * setting.endswith(NO_DATA)
        change = (
            f"{sqnr(wanted[:FEW], plain[setting]) - sqnr(wanted[:FEW], got[:FEW]):+.1f}" if setting in plain else ""
        )
        rows.append(
            f"| {name} | {sqnr(wanted, got):.1f} | {change} | {path.stat().st_size / 1e6:.1f} | {milliseconds:.1f} "
            f"| {seconds:.1f} |\n"
        )
    return (
        f"\n## {title}\n\n{len(feeds)} evaluation samples. The float model takes {times[0]:.1f} ms.\n\n"
        "| Setting | SQNR (dB) | Without VNNI | MB | ms | Made in (s) |\n|---|--:|--:|--:|--:|--:|\n" + "".join(rows)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "qtools-onnx-weights")
    parser.add_argument("--run", action="store_true", help="only run the models after the first path on its samples")
    args = parser.parse_args()
    if args.run:
        for path in args.paths[1:]:
            np.save(path.with_suffix(".npy"), outputs(open_session(path), feeds_of(args.paths[0])))
        return
    efficientnet, minilm = args.paths
    text = HEADING + INTRODUCTION.format(version=ort.__version__, few=FEW)
    text += section("EfficientNet-Lite0, by form", efficientnet, STATIC, args.cache / "efficientnet")
    text += section("all-MiniLM-L6-v2, by form", minilm, STATIC + FOR_TRANSFORMERS, args.cache / "minilm")
    write_atomically(REPORT, REPORT.read_text().partition(HEADING)[0].rstrip() + "\n\n" + text)


if __name__ == "__main__":
    main()
