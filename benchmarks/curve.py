"""Plots accuracy against build time, from the scores that accuracy.py left in --folder."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

RUNTIMES = {"litert": "LiteRT", "onnxruntime": "ONNX Runtime"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("-o", "--output", default="build/benchmarks/build-time.png")
    options = parser.parse_args()
    figure = Figure((8, 3), layout="constrained")
    for axes, key, title in zip(
        figure.subplots(1, 2), ("within_10", "median_error"), ("Within 10%", "Median error"), strict=True
    ):
        for runtime, label in RUNTIMES.items():
            runs = [json.loads(path.read_text()) for path in options.folder.glob(f"{runtime}-1t-*.shared.scores.json")]
            axes.plot(*zip(*sorted((run["seconds"], 100 * run[key]) for run in runs), strict=True), "o-", label=label)
        axes.set(
            xscale="log", xlabel="Build time", ylabel="%", title=title, ylim=(0, 102 if key == "within_10" else None)
        )
        axes.set_xticks([30, 60, 120, 300, 600], ["30 s", "1 min", "2 min", "5 min", "10 min"])
        axes.minorticks_off()
    axes.legend()
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
