"""The zoo as `.pte` files: which the exporter refuses, and whether each is read, and predicted, as its source is."""

import argparse
import sys
from pathlib import Path

import judged
import numpy as np

import edgemeter

MACS_TOLERANCE = 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor", help="one that was built for ExecuTorch")
    parser.add_argument("--models", choices=("tuning", "report"), default="report")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    predictor = edgemeter.Predictor.load(options.predictor)
    paths = judged.zoo_paths(options.models, "executorch", options.folder)
    for refusal in sorted(paths[0].parent.glob("*.refused")):
        print(f"refused: {refusal.stem}: {refusal.read_text()[:100]}")
    pairs = [(path, path.with_suffix(".pt2")) for path in paths if ".float." in path.name]
    macs = np.abs([edgemeter.inspect(made).macs / edgemeter.inspect(source).macs - 1 for made, source in pairs])
    times = np.abs([predictor.predict(a).latency_ms / predictor.predict(b).latency_ms - 1 for b, a in pairs])
    print(f"{len(paths)} files, {len(pairs)} of them in float")
    print(f"multiply-adds: {np.mean(macs <= MACS_TOLERANCE):.0%} within 1% of the source's, at worst {macs.max():.2%}")
    print(
        f"with no export: {np.mean(times <= 0.1):.0%} within 10% of the file's prediction, at worst {times.max():.1%}"
    )
    if macs.max() > MACS_TOLERANCE:
        sys.exit("missed: multiply-adds")


if __name__ == "__main__":
    main()
