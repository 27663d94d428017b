"""Checks the simulator itself, and chooses its pricing on the tuning boards. The judging boards play no part.

Needs `python -m edgemeter_simulator`. The comparison with LLVM's models needs `llvm-mca` 19 or later on the PATH.
"""

import argparse
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import least_squares

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts" / "catalogue"))
import networks
import published
from core_intervals import CLOCKS
from edgemeter_simulator.cores import cores
from edgemeter_simulator.driver import SimulatedCore
from edgemeter_simulator.emulator import Counts
from edgemeter_simulator.pricing import Pricer
from edgemeter_simulator.toolchain import toolchain

from edgemeter.devices.device import Device
from edgemeter.extend import ModelFile
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.target import choose_target

CACHE = Path(__file__).resolve().parents[1] / "build" / "benchmarks" / "simulator"
TUNING_BOARDS = {
    "eaidk-310": "cortex-a53",
    "snapdragon-410": "cortex-a53",
    "rk3568": "cortex-a55",
    "jetson-nano": "cortex-a57",
    "snapdragon-810": "cortex-a57",
    "rk3588": "cortex-a76",
    "snapdragon-675": "cortex-a76",
    "jetson-agx-orin": "cortex-a78",
    "jetson-orin-nano": "cortex-a78",
}
# Cores whose stalls are fitted together. No tuning board has a Cortex-A72.
ALIKE = ("cortex-a53", "cortex-a55"), ("cortex-a57",), ("cortex-a76", "cortex-a78")
_LLVM_MODELS = {"cortex-a53": "cortex-a55", "cortex-a76": "neoverse-n1"}  # which do better than the cores' own
_STALLS = "streamed_l1_miss", "scattered_l1_miss", "written_l1_miss", "memory_ns"
_USUAL_STALLS, _STALL_SIGMA, _NOISE = np.array([2, 6, 2, 6]), 0.7, 0.08


def simulated(core, runtime="ncnn"):
    return SimulatedCore(choose_target(RUNTIMES[runtime], Device(f"sim://{core}"), timeout_s=1200))


def ncnn_model(network):
    return ModelFile(networks.graph(network), networks.ncnn_param(network)[0].encode())


@cache
def rows_of(board):
    return next(table.rows for table in published.boards() if table.name == f"{board}-ncnn-1thread")


@cache
def counts_on(core):
    """Of every network of ncnn's benchmark."""
    path = CACHE / f"{core}.json"
    if not path.exists():
        found = {}
        with simulated(core) as driver:
            for row in rows_of("rk3588"):
                found[row.network] = driver.count(ncnn_model(row.network)).counts
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(found))
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Counts])


@cache
def pricer_of(core):
    return Pricer(cores()[core], toolchain().originals())


def by_instructions(core, counts):
    return counts.instructions - counts.cold_instructions


def by_pipeline(core, counts):
    return pricer_of(core).hot_cycles(counts)


def by_llvm(core, counts):
    cycles = _llvm_cycles(core)
    return sum(runs * cycles[block] for runs, block in counts.blocks)


@cache
def _llvm_cycles(core):
    """Of one more turn of each block, taken as a loop."""
    blocks = sorted({block for counts in counts_on(core).values() for _, block in counts.blocks})
    regions = ["\n".join(map(_for_llvm, pricer_of(core).instructions(block))) for block in blocks]
    source = "".join(f"# LLVM-MCA-BEGIN\n{region}\n# LLVM-MCA-END\n" for region in regions)
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={_LLVM_MODELS.get(core, core)}", "--all-views=false"]
    command += ["--summary-view", "-skip-unsupported-instructions=lack-sched", "-mattr=+v8.2a,+fullfp16,+dotprod"]

    def total(turns):
        done = subprocess.run([*command, f"-iterations={turns}"], input=source, text=True, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr[-400:])
        return np.array(re.findall(r"Total Cycles: +(\d+)", done.stdout), float)

    return dict(zip(blocks, (total(18) - total(6)) / 12, strict=True))


def _for_llvm(instruction):
    if instruction.kind == "branch":
        return "b #0"
    return "nop" if instruction.text.startswith(("mrs", "dc ", "unknown", "bti", "hint")) else instruction.text


def fitted_stalls(boards, model):
    """With one factor for each board, the stalls, those factors, and each board's log errors."""
    parts = []
    for board in boards:
        core, mhz = TUNING_BOARDS[board], CLOCKS[f"{board}-ncnn-1thread"]
        counts = [counts_on(core)[row.network] for row in rows_of(board)]
        cold = cores()[core].stalls.cold_instruction
        hot = np.array([model(core, each) + cold * each.cold_instructions for each in counts])
        misses = [[*msgspec.structs.astuple(each.misses[0]), each.misses[-1].total * mhz / 1000] for each in counts]
        parts.append((hot, np.array(misses), np.array([row.ms for row in rows_of(board)]) * mhz * 1000))

    def ratios(at):
        return [np.log((hot + misses @ (_USUAL_STALLS * np.exp(at))) / cycles) for hot, misses, cycles in parts]

    def residuals(at):
        return np.concatenate([*((each - np.median(each)) / _NOISE for each in ratios(at)), at / _STALL_SIGMA])

    best = least_squares(residuals, np.zeros(len(_STALLS)), loss="soft_l1").x
    return _USUAL_STALLS * np.exp(best), ratios(best)


def compare_models():
    models = {"instructions": by_instructions, "pipeline": by_pipeline}
    models |= {"llvm-mca": by_llvm} if shutil.which("llvm-mca") else {}
    for name, model in models.items():
        print(f"\n{name}: within 10% after one factor, and the simulated over the published time")
        everywhere = []
        for alike in ALIKE:
            boards = [board for board, core in TUNING_BOARDS.items() if core in alike]
            stalls, ratios = fitted_stalls(boards, model)
            print("  " + ", ".join(f"{stall} = {value:.1f}" for stall, value in zip(_STALLS, stalls, strict=True)))
            print(f"  slack = {np.exp(-np.median([np.median(own) for own in ratios])):.2f}")
            for board, own in zip(boards, ratios, strict=True):
                errors = np.abs(np.expm1(own - np.median(own)))
                everywhere.extend(errors)
                print(f"    {board:18} {np.mean(errors <= 0.1):4.0%}  {np.exp(np.median(own)):.2f}")
        print(f"  all: {np.mean(np.array(everywhere) <= 0.1):.0%}, median error {np.median(everywhere):.1%}")


def compare_hollowed():
    print("\nhollowed over whole runtime, in cycles")
    for core in ("cortex-a53", "cortex-a76"):
        with simulated(core) as driver:
            for network in ("blazeface", "squeezenet_int8", "shufflenet_v2"):
                counts = [driver.count(ncnn_model(network), is_hollowed=each).counts for each in (True, False)]
                hollowed, whole = (driver.pricer.cycles(each, driver.khz) for each in counts)
                print(f"  {core} {network:16} {hollowed / whole:.4f}")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ProcessPoolExecutor() as pool:
        list(pool.map(counts_on, {*TUNING_BOARDS.values()}))
    compare_models()
    compare_hollowed()


if __name__ == "__main__":
    main()
