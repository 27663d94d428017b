"""The simulated cores' errors and intervals, from real boards at their nominal clocks, with no timing of them."""

from collections import defaultdict
from functools import cache

import kin
import networks
import numpy as np
import published
from core_priors import core_of
from msgspec.structs import replace

from edgemeter.predictor.catalogue import simulated_paths
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.file import at_clock, read_predictor, write_predictor
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.results.evaluation import Z90, Scored, score

# Of the core that ran each table, in MHz. Only tables of one thread on the very core that was simulated.
CLOCKS = {
    **{
        f"{board}-ncnn-1thread": mhz
        for board, mhz in {
            "pi3": 1400,
            "pi-zero2w": 1000,
            "ax630c": 1200,
            "uno-q": 2000,
            "eaidk-310": 1300,
            "snapdragon-410": 1200,
            "rk3566": 1800,
            "orange-pi-cm4": 1800,
            "rock3a": 2000,
            "rk3568": 2000,
            "jetson-nano": 1430,
            "snapdragon-810": 1960,
            "pi4": 1800,
            "rk3399": 1800,
            "pi5": 2400,
            "rk3588s": 2400,
            "rk3588": 2300,
            "snapdragon-855-plus": 2960,
            "snapdragon-675": 2000,
            "jetson-agx-orin": 2200,
            "jetson-orin-nano": 1500,
        }.items()
    },
    "pixel4-tflite-1large": 2840,
    "pixel4-tflite-1med": 2420,
    "pixel4-tflite-1small": 1790,
    "mi8se-tflite-1small": 1700,
    "a03s-tflite-1large": 2300,
    "a03s-tflite-1small": 1800,
    "jetson-agx-orin-tflite-1thread": 2200,
    "jetson-agx-orin-onnx-1thread": 2200,
}
_FEW_BOARDS = 3  # show too little of how boards differ, so the interval is at least that of all runtimes together


@cache
def core_predictors():
    return {path.stem: read_predictor(path) for path in simulated_paths()}


@cache
def own_kernels(network, precision, core):
    """As the core's predictor lowers the network. None if it has an op with no cost."""
    stored = core_predictors()[core]
    lowered = lower_for(networks.graph(network), frozenset(stored.rules), stored.model_format, precision=precision)
    return None if lowered.unpriced else [kernel.row() for kernel in lowered.kernels]


def simulated_ms(table):
    """Its rows, each with its core's prediction."""
    core = core_of(table)
    models = CostModels(at_clock(core_predictors()[core], 1000 * CLOCKS[table.name]))
    lowered = ((row, own_kernels(row.network, row.precision, core)) for row in table.rows)
    return [(row, estimate_known(models, kernels).total_ms) for row, kernels in lowered if kernels]


def _spread(boards):
    """Each board counts alike."""
    sizes = np.abs(np.log([ms / row.ms for board in boards for row, ms in board]))
    weights = [kin.weights([row.family for row, _ in board]) for board in boards]
    weights = np.concatenate([each / each.sum() for each in weights])
    return round(float(np.quantile(sizes, 0.9, weights=weights, method="inverted_cdf")) / Z90, 4)


def write():
    """Few boards have any one core, so all the cores of a runtime share their figures."""
    by_runtime = defaultdict(list)
    for table in (each for each in published.tables() if each.name in CLOCKS):
        by_runtime[core_predictors()[core_of(table)].setup.runtime].append(simulated_ms(table))
    widest = _spread([board for boards in by_runtime.values() for board in boards])
    for path in simulated_paths():
        stored = core_predictors()[path.stem]
        boards = by_runtime[stored.setup.runtime]
        spread = max(_spread(boards), widest if len(boards) < _FEW_BOARDS else 0)
        reach = np.exp(Z90 * spread)
        found = score([Scored(r.network, r.ms, ms, ms / reach, ms * reach) for board in boards for r, ms in board])
        tables = f"{len(boards)} published tables of real cores" if boards[1:] else "one published table of a real core"
        scope = f"simulated runs of generated models, and to no timing (its error is on {tables})"
        write_predictor(
            path, replace(stored, spread=spread, validation=replace(found, models=(), raw=None), scope=scope)
        )
