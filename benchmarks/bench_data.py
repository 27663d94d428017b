"""nn-Meter's benchmark networks and latencies, from `../shared/data/nn-meter-bench`."""

import csv
import subprocess
import sys
from pathlib import Path

import msgspec

import edgemeter
from edgemeter.formats.nn_meter.json_lines import read_entries
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.measuring.references import graphs_in
from edgemeter.predictor.lowering import lower_for
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.table_fit import RULES

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
DATA, PIXEL4 = SHARED / "data" / "nn-meter-bench", SHARED / "cases" / "pixel4"
CPU, ADRENO_640, ADRENO_630, MYRIAD = DEVICES = (
    "cortexA76cpu_tflite21",
    "adreno640gpu_tflite21",
    "adreno630gpu_tflite21",
    "myriadvpu_openvino2019r2",
)


def json_lines(work, name, *options):
    """The data set's own script writes the file, once. The whole set takes over 1 GB."""
    path = work / f"{name}.jsonl"
    if not DATA.is_dir():
        sys.exit(f"{DATA} is missing.")
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".part"), "wb") as file:
            subprocess.run([sys.executable, DATA / "to_jsonl.py", *options], stdout=file, check=True)
        path.with_suffix(".part").rename(path)
    return path


def base_networks(work):
    return json_lines(work, "base", "--all", "--ids", "_0$")


def latencies():
    """Each network's row of `latency.csv`, by its id."""
    with open(DATA / "latency.csv", newline="") as table:
        return {row["id"]: row for row in csv.DictReader(table)}


def kernels(work):
    """Each network's kernels, as `fit` finds them, so that many fits can share one reading."""
    return {
        name: Kernels.of([kernel.row() for kernel in lower_for(graph, frozenset(RULES), ANY_FORMAT).kernels])
        for name, graph in graphs_in(json_lines(work, "all"), None, None)
    }


def timed(device, rows, lowered):
    return [Timed(name, lowered[name], float(row[device])) for name, row in rows.items() if row[device]]


def graphs(work):
    """A function from an id to its IR, that reads only that line."""
    path, offsets, position = json_lines(work, "all"), {}, 0
    with open(path, "rb") as file:
        for entry, line in zip(read_entries(path), file, strict=True):
            offsets[entry.name], position = position, position + len(line)

    def graph(name):
        with open(path, "rb") as file:
            file.seek(offsets[name])
            return edgemeter.load(msgspec.json.decode(file.readline()))

    return graph
