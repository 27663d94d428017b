"""How far off the catalogue shows that an estimate can be, for each case of a doubt with a bound."""

from collections import defaultdict

import micro_tables
import msgspec
import networks
from msgspec.structs import replace

from edgemeter.predictor.bounds import BOUNDS, Bounds, Split, case_of
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known

_FEW_OPS = 10
_EVERY = 4  # of a table's networks, for its kernels


def int8_over_float(table):
    """Of each network that was timed in both."""
    times = {}
    for row in table.rows:
        precision = "int8" if row.network.endswith("_int8") else row.precision
        times[row.network.removesuffix("_int8"), precision] = row.ms
    return [
        ms / times[name, None]
        for (name, precision), ms in times.items()
        if precision == "int8" and (name, None) in times
    ]


def over_stand_ins(table, stored):
    """For each kind of kernel: its case, and its fitted time over what its stand-in would give without it."""
    kernels, whole = defaultdict(list), CostModels(stored)
    for row in table.rows[::_EVERY]:
        for kernel in row.kernels.rows():
            kernels[kernel[0]].append(kernel)
    for key, own in kernels.items():
        without = CostModels(
            replace(stored, kinds={other: kind for other, kind in stored.kinds.items() if other != key})
        )
        if stand_in := without.match(key):
            case = case_of(key, is_op_timed=stand_in.key.op == key.op)
            yield case, estimate_known(whole, own).total_ms / estimate_known(without, own).total_ms


def split():
    """From Qualcomm's models that left the NPU in part on one runtime, and stayed on it on another."""
    rows = [row for row in networks.records("qai-hub/latency.csv.xz") if row["unit"] == "npu"]
    whole, parted = defaultdict(list), []
    for row in rows:
        job, left = (
            (row["model"], row["component"], row["device"], row["precision"]),
            int(row["layers_total"]) - int(row["layers_npu"]),
        )
        if left:
            parted.append((job, left, float(row["latency_ms"])))
        else:
            whole[job].append(float(row["latency_ms"]))
    pairs = [(left, ms, min(whole[job])) for job, left, ms in parted if job in whole]
    return Split(
        ops=_FEW_OPS,
        added_ms=round(max(ms - own for left, ms, own in pairs if left <= _FEW_OPS), 1),
        slowdown=round(max(ms / own for _, ms, own in pairs)),
    )


def write(fitted):
    """`fitted` has each shipped table with its predictor from kin alone: a core's kinds would be other stand-ins."""
    ratios = defaultdict(lambda: defaultdict(list))
    for table, stored in fitted:
        ratios["int8"][table.kin[0]] += int8_over_float(table)
        for case, ratio in over_stand_ins(table, stored):
            ratios[case][table.kin[0]].append(ratio)
    ratios["int8"]["micro cpu"] += [1 / each for each in micro_tables.float_over_int8()]
    ends = {
        case: {group: (float(f"{min(own):.2g}"), float(f"{max(own):.3g}")) for group, own in groups.items() if own}
        for case, groups in ratios.items()
    }
    BOUNDS.write_bytes(msgspec.json.encode(Bounds(ends, split())) + b"\n")
