"""Time qtools and its peers in turn as whole processes, and print Markdown. Linux only.

FOLDER holds CASE/model.tflite and CASE/calib.npz. The peers' script is run as
`PYTHON SCRIPT {lq-fast,tf} MODEL DATA OUTPUT`; without it, the peers are left out.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from processes import Command, Runs, ratio, run_in_turn

HERE = Path(__file__).parent
QTOOLS = [Path(sys.executable).with_name("qtools")]
EFFORTS = ("fast", "default")
SAMPLES, OPERATORS, LARGE_MEBIBYTES = 300, 500, 2176
FORMS = {"plain .npz": "plain.npz", "compressed .npz": "compressed.npz", "JPEG folder": "images"}


def cases(args: argparse.Namespace, scratch: Path) -> None:
    found = {}
    for case in args.cases:
        files = [case / "model.tflite", case / "calib.npz"]
        commands = {effort: _calibrate(*files, effort, scratch) for effort in EFFORTS}
        commands["limit"] = [sys.executable, HERE / "float_inference.py", *files]
        for peer in ("lq-fast", "tf") if args.peers else ():
            commands[peer] = [args.peer_python, args.peers, peer, *files, scratch / "out.tflite"]
        for file in files:  # so that the first command does not pay for the disk
            subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
        found[case.name] = run_in_turn(commands, args.rounds, args.patience)
        print(case.name, {name: runs.shown("seconds") for name, runs in found[case.name].items()}, file=sys.stderr)
    pairs = [("fast", "limit"), *([("fast", "lq-fast"), ("default", "tf")] if args.peers else [])]
    _compare("Time, in seconds", found, pairs, "seconds")
    _compare("Peak memory, in MiB", found, pairs, "mebibytes")
    print("`limit` is plain float inference over the same samples, with one XNNPACK interpreter a core.")
    print("A geometric mean leaves out the cases on which either side fails.\n")


def release(args: argparse.Namespace, scratch: Path) -> None:
    if not args.earlier:
        return
    found = {}
    for case in args.cases:
        now = _calibrate(case / "model.tflite", case / "calib.npz", "default", scratch)
        earlier = ["env", f"PYTHONPATH={args.earlier.resolve()}", *now]
        found[case.name] = run_in_turn({"now": now, "earlier": earlier}, args.rounds, args.patience)
    for title, measure in (("seconds", "seconds"), ("peak MiB", "mebibytes")):
        _compare(f"The default beside an earlier release, in {title}", found, [("now", "earlier")], measure)


def samples(args: argparse.Namespace, scratch: Path) -> None:
    folders = [_generate("images", count, scratch) for count in (SAMPLES, 10 * SAMPLES)]
    rows = [
        [form, effort, *_growth(args, folders, name, effort, ["--std", 255])]
        for form, name in FORMS.items()
        for effort in EFFORTS
    ]
    title = f"Ten times the samples: {SAMPLES} and {10 * SAMPLES:,} pictures of 64 x 64, four convolutions"
    _table(title, ["Data", "Effort", "Seconds", "Ratio", "MiB", "Ratio"], rows)


def operators(args: argparse.Namespace, scratch: Path) -> None:
    folders = [_generate("chain", count, scratch) for count in (OPERATORS, 10 * OPERATORS)]
    rows = [[effort, *_growth(args, folders, "plain.npz", effort, [])] for effort in EFFORTS]
    title = f"Ten times the operators: chains of {OPERATORS} and {10 * OPERATORS:,}"
    _table(title, ["Effort", "Seconds", "Ratio", "MiB", "Ratio"], rows)


def startup(args: argparse.Namespace, scratch: Path) -> None:
    model = max((case / "model.tflite" for case in args.cases), key=lambda path: path.stat().st_size)
    commands: dict[str, Command] = {
        '`python -c "import numpy"`': [sys.executable, "-c", "import numpy"],
        "`qtools --help`": [*QTOOLS, "--help"],
        f"`qtools inspect` on {model.parent.name}": [*QTOOLS, "inspect", model],
    }
    found = run_in_turn(commands, 3 * args.rounds, args.patience)
    numpy = next(iter(found.values()))
    rows = [[name, runs.shown("seconds"), _number(ratio(runs, numpy))] for name, runs in found.items()]
    _table("Start-up", ["Command", "Seconds", "Ratio"], rows)


def large(args: argparse.Namespace, scratch: Path) -> None:
    folder = _generate("large", LARGE_MEBIBYTES, scratch)
    command = _calibrate(folder / "model.tflite", folder / "plain.npz", "fast", scratch)
    runs = run_in_turn({"fast": command}, 1, args.patience)["fast"]
    size = Runs(mebibytes=[(folder / "model.tflite").stat().st_size / 2**20])
    row = [size.shown("mebibytes"), runs.shown("seconds"), runs.shown("mebibytes")]
    header = ["Model, MiB", "Seconds", "Peak memory, MiB", "Ratio"]
    _table("A model over 2 GB at `--effort fast`, one run", header, [[*row, _number(ratio(runs, size, "mebibytes"))]])


PARTS = {part.__name__: part for part in (cases, release, samples, operators, startup, large)}


def _calibrate(model: Path, data: Path, effort: str, scratch: Path) -> Command:
    return [*QTOOLS, "calibrate", model, data, "--effort", effort, "-o", scratch / "out.tflite"]


def _generate(kind: str, size: int, scratch: Path) -> Path:
    """In a process of its own: a command's peak memory counts from that of the process that starts it."""
    folder = scratch / f"{kind}-{size}"
    subprocess.run([sys.executable, HERE / "workloads.py", kind, str(size), folder], check=True)
    return folder


def _growth(args: argparse.Namespace, folders: list[Path], data: str, effort: str, flags: Command) -> list[str]:
    commands = {f.name: [*_calibrate(f / "model.tflite", f / data, effort, f), *flags] for f in folders}
    small, big = run_in_turn(commands, args.rounds, args.patience).values()
    return [
        cell
        for measure in ("seconds", "mebibytes")
        for cell in (f"{small.shown(measure)}, {big.shown(measure)}", _number(ratio(big, small, measure)))
    ]


def _compare(title: str, found: dict[str, dict[str, Runs]], pairs: list[tuple[str, str]], measure: str) -> None:
    ratios = {case: [ratio(runs[a], runs[b], measure) for a, b in pairs] for case, runs in found.items()}
    names = list(next(iter(found.values())))
    rows = [
        [case, *(found[case][name].shown(measure) for name in names), *map(_number, ratios[case])] for case in found
    ]
    columns = [[value for value in column if value] for column in zip(*ratios.values(), strict=True)]
    means = [_number(statistics.geometric_mean(column) if column else None) for column in columns]
    header = ["Case", *names, *(f"{a} / {b}" for a, b in pairs)]
    _table(title, header, [*rows, ["**Geometric mean**", *[""] * len(names), *means]])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    print(f"## {title}\n", *lines, "", sep="\n", flush=True)


def _describe_method(args: argparse.Namespace) -> None:
    names = [
        line.split(":")[1].strip() for line in Path("/proc/cpuinfo").read_text().split("\n") if "model name" in line
    ]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB; "
        f"Python {platform.python_version()}, LiteRT {version('ai-edge-litert')}, NumPy {version('numpy')}.\n\n"
        f"Whole processes run in turn for {args.rounds} rounds; a command drops out once it has taken "
        f"{args.patience:g} s in all.\nFigures are medians, and a ratio is the median of each round's ratio. "
        "Memory is the higher of the largest process's peak\nresident size and the sampled sum of proportional set "
        "sizes over the process tree, mapped files included.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", type=Path, metavar="SCRIPT")
    parser.add_argument("--peer-python", type=Path, default=sys.executable, metavar="PYTHON")
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="of a release to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=20, metavar="SECONDS", help="no more rounds after this long")
    parser.add_argument("--cases", metavar="A,B", help="default: all")
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    args = parser.parse_args()
    present = {model.parent.name: model.parent for model in sorted(args.folder.glob("*/model.tflite"))}
    names = args.cases.split(",") if args.cases else list(present)
    if not names or not set(names) <= set(present):
        parser.error(f"the cases in {args.folder} are: {', '.join(present) or 'none'}")
    args.cases = [present[name] for name in names]
    _describe_method(args)
    for name in args.only or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](args, Path(scratch))


if __name__ == "__main__":
    main()
