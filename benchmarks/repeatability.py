"""Measures the shared models twice, minutes apart, and says how well the two agree."""

import argparse
import sys
from pathlib import Path

import judged
import numpy as np
from accuracy import MIN_MS
from record import measured

MAX_DISAGREEMENT = 0.03


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=judged.FORMATS, default="litert")
    parser.add_argument("--duration", type=float, default=2.0, help="seconds for each model")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    paths = judged.model_paths(options.runtime, options.folder)
    first, second = ({each.model: each for each in measured(paths, options.runtime, options.duration)} for _ in "12")
    pairs = [(each, second[name]) for name, each in first.items() if name in second and each.latency_ms >= MIN_MS]
    raw = np.log([b.latency_ms / a.latency_ms for a, b in pairs])
    removed = np.abs(raw - np.log([b.yardstick_ms / a.yardstick_ms for a, b in pairs]))
    print(f"median {np.median(removed):.1%}, worst {max(removed):.1%}; raw {np.median(np.abs(raw)):.1%}")
    if np.median(removed) > MAX_DISAGREEMENT:
        sys.exit("missed: repeatability")


if __name__ == "__main__":
    main()
