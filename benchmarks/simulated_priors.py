"""What the simulated cores are worth on real timings, beside the catalogue without them.

It reads what `scripts/catalogue/refit.py` left in build/benchmarks, so run that first.

Nine ncnn boards chose the pipeline model. Those, and the others outside the twelve judging boards, chose the priors.
For a device that is left out, the catalogue is fitted again without it, and calibrated on 20 random draws. The other
devices' tables stay in, with the same networks, which favours the figures without the cores. The Orin's tables have
only nine CNNs, so all nine are used.
"""

import argparse
import json
import os
import sys
import tempfile
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts" / "catalogue"))
import core_intervals
import core_priors
import kin
import networks
import published
import refit
import simulate_cores
from published import table_named

import edgemeter
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.training.fit.calibration import calibrate_from_kin
from edgemeter.training.fit.holdout import Timed

# No choice was made by their errors.
JUDGING_BOARDS = {
    "Cortex-A76": ("pi5", "rk3588s", "snapdragon-855-plus"),
    "Cortex-A72": ("pi4", "rk3399"),
    "Cortex-A55": ("rk3566", "orange-pi-cm4", "rock3a"),
    "Cortex-A53": ("pi3", "pi-zero2w", "ax630c", "uno-q"),
}
WITH_TRANSFORMERS = {
    "jetson-nano-onnx-4threads": "Cortex-A57",
    "jetson-agx-orin-onnx-1thread": "Cortex-A78",
    "jetson-agx-orin-tflite-1thread": "Cortex-A78",
}
FAMILY_LEFT_OUT, BOARD_LEFT_OUT, TRANSFORMERS_MEDIAN, REPEATS_WITHIN, BUILD_S = 0.7, 0.55, 0.15, 0.01, 3600
_DRAWS = 20
missed = []


@cache
def left_out():
    """By kin, by core, and each table's share of the second."""
    by_kin, by_core = (json.loads(path.read_text()) for path in (refit.BY_KIN, refit.BY_CORE))
    return by_kin, by_core, core_priors.choose_shares(published.tables(), by_kin, by_core)


def errors_of(name, predicted):
    return np.array(predicted) / [row.ms for row in table_named(name).rows] - 1


def within_10(errors):
    return np.mean(np.abs(errors) <= 0.1)


def shown(errors):
    return f"{within_10(errors):.0%}, {np.median(np.abs(errors)):.1%}"


def families_left_out():
    by_kin, by_core, shares = left_out()
    print("Each family left out. Within 10% and median error, from kin; from the core; as shipped")
    groups = {core: [f"{board}-ncnn-1thread" for board in boards] for core, boards in JUDGING_BOARDS.items()}
    groups["the judging boards"] = judged = [name for names in groups.values() for name in names]
    for table in (each for each in published.tables() if each.name in shares):
        groups.setdefault(f"{table.kin[0]}, {'one thread' if table.setup.threads == 1 else 'more'}", []).append(
            table.name
        )
    for group, names in groups.items():
        shipped = {name: core_priors.blended_ms(name, by_kin, by_core, shares[name]) for name in names}
        errors = [np.concatenate([errors_of(name, ms[name]) for name in names]) for ms in (by_kin, by_core, shipped)]
        kept = sum(bool(shares[name]) for name in names)
        print(f"  {group}: {'; '.join(map(shown, errors))} ({kept} of {len(names)} tables keep it)")
    if within_10(np.concatenate([errors_of(name, by_core[name]) for name in judged])) < FAMILY_LEFT_OUT:
        missed.append("families left out")


def catalogues_without(table):
    """Fitted again with no table of its device: from kin alone, and with the simulated cores."""
    others = [t for t in published.tables() if t.kin[0] == table.kin[0] and t.setup.device != table.setup.device]
    fits, _ = kin.fit_kin(others)
    both = fits, core_priors.with_cores(others, fits, left_out()[2])
    return [{each.name: refit.predictor(each, own[each.name]) for each in others if each.is_shipped} for own in both]


def calibrated(name, core, count, is_timed, is_judged):
    """The errors on the judged rows that were not drawn, and whether each was inside its interval."""
    table, found = table_named(name), defaultdict(list)
    before, after = catalogues_without(table)
    ways = {"kin": (before, None), "kin and core": (after, core)}
    draw, rows = np.random.default_rng(0), [row for row in table.rows if is_timed(row)]
    for _ in range(_DRAWS):
        drawn = [rows[index] for index in draw.permutation(len(rows))[:count]]
        timed = [Timed(row.network, row.kernels, row.ms) for row in drawn]
        for way, (catalogue, cpu) in ways.items():
            stored = calibrate_from_kin(catalogue, timed, replace(table.setup, cpu=cpu))
            models = CostModels(stored)
            for row in (each for each in table.rows if is_judged(each) and each not in drawn):
                times = estimate_known(models, row.kernels.rows())
                low, high = times.interval(stored.spread)
                found[way].append((times.total_ms / row.ms - 1, low <= row.ms <= high))
    return {way: np.array(each) for way, each in found.items()}


def _is_any(row):
    return True


def _is_transformer(row):
    return row.family in networks.TRANSFORMERS


def _is_cnn(row):
    return not _is_transformer(row)


def _compared(found):
    return "; ".join(f"{way} {shown(each[:, 0])}, {each[:, 1].mean():.0%} covered" for way, each in found.items())


def boards_left_out(pool):
    boards = [(f"{board}-ncnn-1thread", core) for core, own in JUDGING_BOARDS.items() for board in own]
    found = [job.result() for job in [pool.submit(calibrated, *each, 3, _is_any, _is_any) for each in boards]]
    joined = {way: np.concatenate([each[way] for each in found]) for way in found[0]}
    print(f"A board left out, from three timings: {_compared(joined)}")
    if within_10(joined["kin and core"][:, 0]) < BOARD_LEFT_OUT:
        missed.append("boards left out")


def transformers(pool):
    print("Transformers, with the device left out, from ten CNNs, or all that it has")
    jobs = {
        name: pool.submit(calibrated, name, core, 10, _is_cnn, _is_transformer)
        for name, core in WITH_TRANSFORMERS.items()
    }
    for name, job in jobs.items():
        found = job.result()
        print(f"  {name}, {len(found['kin']) // _DRAWS} networks: {_compared(found)}")
        without, with_core = (np.median(np.abs(each[:, 0])) for each in found.values())
        if with_core > TRANSFORMERS_MEDIAN or with_core >= without:
            missed.append(f"transformers on {name}")


def with_no_timing():
    print("The cores themselves, at a board's nominal clock")
    errors = defaultdict(list)
    for name in core_intervals.CLOCKS:
        table = table_named(name)
        errors[table.kin[0]] += [ms / row.ms - 1 for row, ms in core_intervals.simulated_ms(table)]
    for runtime, own in errors.items():
        print(f"  {runtime}: {shown(own)}, at a median of {1 + np.median(own):.2f} of the published time")


def _timed_build(name):
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        predictor = edgemeter.Predictor.load(simulate_cores.build(name, Path(folder)))
        return predictor, time.monotonic() - started


def repeats(pool, name):
    """Two builds at once, compared on the networks of ncnn's benchmark."""
    (first, first_s), (second, second_s) = pool.map(_timed_build, [name] * 2)
    graphs = map(networks.graph, networks.ncnn_graphs())
    gaps = [abs(second.predict(graph).latency_ms / first.predict(graph).latency_ms - 1) for graph in graphs]
    print(f"{name}: the builds differ by a median of {np.median(gaps):.2%}, and at most {max(gaps):.2%}")
    if max(gaps) > REPEATS_WITHIN or max(first_s, second_s) > BUILD_S:
        missed.append(f"repeating {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", metavar="NAME", help="only build this core's predictor twice")
    name = parser.parse_args().repeat
    with ProcessPoolExecutor() as pool:
        if name:
            repeats(pool, name)
        else:
            families_left_out()
            boards_left_out(pool)
            transformers(pool)
            with_no_timing()
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
