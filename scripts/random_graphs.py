"""Calibrate seeded random float graphs, for each target in turn. Needs the test extra.

Each must give a result that runs and is within 1 dB of min/max or better, or one true message. A graph depends on its
number alone, so `--first N --count 1` repeats it. Exits 1 if any falls short.
"""

import argparse
import statistics
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.e2e.graph_trials import can_run, target_of, trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    args = parser.parse_args()
    seeds, outcomes = list(filter(can_run, range(args.first, args.first + args.count))), []
    for seed, outcome in zip(seeds, trials(seeds), strict=True):
        outcomes.append((target_of(seed), outcome))
        if outcome.kind != "result" or outcome.detail:
            print(f"{seed} {target_of(seed)} {outcome.kind}: {outcome.detail}", flush=True)
    for target in dict.fromkeys(target for target, _ in outcomes):
        own = [outcome for name, outcome in outcomes if name == target]
        gain = statistics.mean(
            [outcome.gain_db for outcome in own if outcome.kind.startswith(("result", "worse"))] or [0]
        )
        print(f"{target}: {dict(Counter(outcome.kind for outcome in own))}, mean gain over min/max {gain:+.2f} dB")
    return int(not all(outcome.holds for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
