"""From a source's records, which name their networks by a recipe, to the rows and the tables that the fit takes."""

import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from statistics import median

import recipes
from networks import Row, Table, is_stored, records

from edgemeter import Setup
from edgemeter.records.hardware import known_hardware
from edgemeter.training.fit.table_fit import rules_for

_RUNTIMES = {"tflite": "benchmark_model", "onnx": "onnxruntime"}  # by their names in a predictor's
_KINS = {"onnx": "onnxruntime", "stedgeai": "micro"}
_PRECISIONS = {"int8": "int8", "uint8": "int8"}  # a float16 engine or file is priced from the float graph

_wanted = {}  # the recipes that the tables name, in order


def wanted(recipe):
    """Its name. `build_graphs` will build it."""
    _wanted[recipe] = None
    return recipe.name


def rows_of(source):
    """Rows of one graph in one precision become their median."""
    twins = defaultdict(list)
    for row in source:
        if row["library"] == "deeplite-torch-zoo":
            network = f"yolobench-{row['constructor']}-{row['input_nchw'].rpartition('x')[2]}"
        elif recipe := recipes.Recipe.of(row):
            network = wanted(recipe)
        else:
            continue
        twins[network, _PRECISIONS.get(row["precision"])].append(row)
    return [Row(*key, _median(rows, "latency_ms"), _median(rows, "energy_mj")) for key, rows in twins.items()]


def _median(rows, column):
    values = [float(row[column]) for row in rows if row.get(column)]
    return median(values) if values else None


def steady(rows):
    """Without both rows of a step where a larger input was timed as faster."""
    sizes = defaultdict(list)
    for row in rows:
        constructor, _, side = row.network.rpartition("-")
        sizes[constructor].append((int(side), row))
    steps = [(small, large) for own in sizes.values() for (_, small), (_, large) in pairwise(sorted(own))]
    erratic = {row for small, large in steps if large.ms < small.ms for row in (small, large)}
    return [row for row in rows if row not in erratic]


def table_of(name, kin, credit, date, rows, *, note=None, **setup):
    device, runtime, unit = name.rsplit("-", 2)
    record = known_hardware()[device]
    processor = unit if unit in ("gpu", "npu") else "cpu"
    stated = Setup(
        device=device,
        product=record.product,
        cpu=record.cores if processor == "cpu" else record.chip,
        runtime=_RUNTIMES.get(runtime, runtime),
        delegate=None if setup.get("threads") else processor,
        ram_bytes=record.ram_bytes,
        storage_bytes=record.flash_bytes,
    )
    widest = f"{_KINS.get(runtime, runtime)} {processor}"
    stated = stated.updated(Setup(**setup))
    rows = [row._replace(rules=rules_for(stated)) for row in rows]
    return Table(name, stated, (widest, *kin), credit, date, rows, note, teaches_widest=False)


def grouped(folder, *columns):
    groups = defaultdict(list)
    for row in records(f"{folder}/latency.csv.xz"):
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def build_graphs():
    """The recipes that could not be built."""
    missing = [recipe for recipe in _wanted if not (is_stored(recipe.name) or recipes.is_built(recipe.name))]
    if not missing:
        return set()
    print(f"building {len(missing)} graphs in {recipes.CACHE}", file=sys.stderr)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor() as pool:
        causes = dict(zip(missing, pool.map(recipes.build, missing), strict=True))
    for recipe, cause in causes.items():
        if cause:
            print(f"left out {recipe.name}: {cause}", file=sys.stderr)
    return {recipe.name for recipe, cause in causes.items() if cause}
