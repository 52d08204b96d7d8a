"""Run `calibrate`, `inspect` and `check` on damaged models and data. Linux only; needs the test extra.

Each trial runs in a fork under caps on time and memory, and must end in a result or a QtoolsError. A trial's damage
depends on its number alone, so `--first N --count 1` repeats it. Exits 1 if any trial fails.
"""

import argparse
import gc
import io
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from mutations import damage_bytes, damage_data, damage_structure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from calibrate import calibrate  # noqa: E402
from calibrate.cli.main import parse  # noqa: E402
from calibrate.runtime import (  # noqa: E402
    RuntimeFailure,
    isolation,
    open_session,
)
from qtools.errors import QtoolsError  # noqa: E402
from qtools.formats import read_model, write_model  # noqa: E402
from tests.calibrate.rules.cases import CASES, case_model  # noqa: E402
from tests.qtools.formats.onnx_models import small_cnn  # noqa: E402

SECONDS, SECONDS_FOR_ONE_RUN, MEMORY = 60, 2, 3 << 30
COMMANDS = {"calibrate fast": 60, "calibrate default": 10, "inspect": 15, "check": 15}
FORMATS = {"tflite": 84, "circle": 8, "onnx": 8}
OFTEN = ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "WHILE", "IF", "LSTM"]
GOOD = ("result", "clear error")


@dataclass
class Seed:
    name: str
    model: bytes
    data: bytes
    quantized: bytes | None = None


def seeds(cases: Path | None) -> dict[str, list[Seed]]:
    """A model for each operator, a Circle and an ONNX network, and any CASE/model.tflite with its calib.npz."""

    def packed(arrays: dict[str, np.ndarray]) -> bytes:
        np.savez(file := io.BytesIO(), **{name: values[:4] for name, values in arrays.items()})
        return file.getvalue()

    built = {kind: case_model(kind) for kind in CASES}
    tflite = {kind: Seed(kind, write_model(model), packed(data)) for kind, (model, data) in built.items()}
    given = [
        Seed(path.parent.name, path.read_bytes(), packed(np.load(path.with_name("calib.npz"))))
        for path in (sorted(cases.glob("*/model.tflite")) if cases else [])
    ]
    circle, (net, output) = ROOT / "tests/samples/tico_cnn.circle", small_cnn()
    return {
        "tflite": [*tflite.values(), *[tflite[kind] for kind in OFTEN] * 4, *given * 2],
        "circle": [Seed("circle", circle.read_bytes(), packed({"x": np.load(circle.with_suffix(".npz"))["x"]}))],
        "onnx": [Seed("onnx", net.bytes(output), packed(net.samples()))],
    }


def prepare(number: int, pool: dict[str, list[Seed]], folder: Path) -> tuple[str, str, list[object]]:
    """Write one trial's files. Returns its command's name, a description, and the arguments."""
    rng = Random(number)
    command, format = (rng.choices(list(shares), list(shares.values()))[0] for shares in (COMMANDS, FORMATS))
    seed, model, data = rng.choice(pool[format]), folder / "model", folder / "data.npz"
    data.write_bytes(seed.data)
    content = seed.model
    if command == "check" or rng.random() < 0.15:
        content = seed.quantized = seed.quantized or calibrate(content, data, effort="fast", jobs=1).model
    if command.startswith("calibrate") and rng.random() < 0.15:
        kind, arrays = damage_data(rng, seed.data)
        kind += " in the data"
        data.write_bytes(arrays)
    else:
        kind, content = rng.choice([damage_bytes, damage_structure])(rng, content)
    model.write_bytes(content)
    flags = {
        "inspect": rng.choice([["--all"], ["--json"], ["--kernel-params"]]),
        "check": ["--target", rng.choice(["litert", "litert", "tflm"])],
    }.get(command, [data, "--effort", command.split()[-1], "--jobs", 1, "-o", folder / "out"])
    return command, f"{command} on {seed.name}, {kind}", [command.split()[0], model, *flags]


def attempt(arguments: list[object]) -> str:
    """In a fork. The outcome, or what went wrong and where."""

    def capped() -> Iterator[str]:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(SECONDS)
        yield _run(arguments)

    with isolation.Child(capped) as child:
        try:
            return str(child.receive())
        except RuntimeFailure as failure:
            return f"hang or crash: {failure}"


def _run(arguments: list[object]) -> str:
    try:
        with redirect_stdout(io.StringIO()):
            args = parse([str(argument) for argument in arguments])
            args.run(args)
    except QtoolsError:
        return "clear error"
    except Exception as error:
        trace = "".join(traceback.format_tb(error.__traceback__) + getattr(error, "__notes__", []))
        places = [line.split(f"{ROOT}/")[1] for line in trace.split("\n") if f'File "{ROOT}/' in line]
        return f"{type(error).__name__} at {' < '.join(places[:-4:-1])}: {str(error)[:120]}".replace('"', "")
    return "result"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="N")
    parser.add_argument("--trials", type=int, nargs="+", metavar="N", help="only these")
    parser.add_argument("--cases", type=Path, metavar="FOLDER", help="more models to damage")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    isolation.SECONDS_FOR_ONE_RUN = SECONDS_FOR_ONE_RUN
    isolation.is_single_threaded = lambda: True  # a trial is a closure, which only a fork can be given
    pool, tally = seeds(args.cases), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder:
        _warm_up(pool, Path(folder))
        for number in args.trials or range(args.first, args.first + args.count):
            command, description, arguments = prepare(number, pool, Path(folder))
            outcome = attempt(arguments)
            tally[command, outcome if outcome in GOOD else "failure"] += 1
            if outcome not in GOOD:
                print(f"{number}: {description}: {outcome}", file=sys.stderr, flush=True)
    print("| Command | Results | Clear errors | Failures |\n|---|---|---|---|")
    for command in COMMANDS:
        print(f"| {command} |", *(f"{tally[command, outcome]} |" for outcome in (*GOOD, "failure")))
    return int(any(outcome == "failure" for _, outcome in tally))


def _warm_up(pool: dict[str, list[Seed]], folder: Path) -> None:
    """Import everything once, on sound files."""
    model, data, output = (folder / name for name in ("model", "data.npz", "out"))
    for seed in (pool["onnx"][0], pool["circle"][0], pool["tflite"][-1]):
        model.write_bytes(seed.model)
        data.write_bytes(seed.data)
        for arguments in (
            ["calibrate", model, data, "-o", output],
            ["inspect", output, "--all"],
            ["check", output],
            ["inspect", output, "--kernel-params"],
        ):
            _run(arguments)
    open_session(read_model(model))  # the runtime examines the processor once
    gc.freeze()


if __name__ == "__main__":
    sys.exit(main())
