"""The cores that can be simulated, as cores.toml describes them."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from edgemeter import EdgemeterError


class Timing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of one kind of instruction. A wider one than `bytes` is several pieces."""

    units: list[list[str]]  # each piece takes one unit from each of these lists
    latency: int = 1
    accumulate: int = 0  # the latency into the next accumulator, where that is shorter
    bytes: int = 16
    cycles: int = 1  # for which a piece holds its units


class Pipeline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    width: int  # instructions in a cycle
    window: int  # of instructions that may run out of order. It is 0 for an in-order core
    timings: dict[str, Timing]


class Stalls(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a run pays on top of its hot blocks."""

    cold_instruction: float  # cycles
    streamed_l1_miss: float
    scattered_l1_miss: float
    written_l1_miss: float
    memory_ns: float  # for each line that misses the last cache
    slack: float  # what multiplies all of it: real boards lose time in ways that are not modelled


class Core(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    qemu_cpu: str
    midr: int
    has_dot_product: bool  # and float16 arithmetic
    mhz: int  # unless another clock is asked for
    l1_kb: int
    l2_kb: int
    l3_kb: int
    pipeline: Pipeline
    stalls: Stalls


@cache
def cores() -> dict[str, Core]:
    tables: dict[str, Any] = {}
    for name, table in tomllib.loads(Path(__file__).with_name("cores.toml").read_text("utf-8")).items():
        tables[name] = _merged(tables.get(table.pop("like", None), {}), table)
    return msgspec.convert(tables, dict[str, Core])


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _merged(base[key], changes[key]) for key in base.keys() & changes if isinstance(base[key], dict)}
    return base | changes | nested


def core_named(name: str) -> Core:
    if name not in cores():
        raise EdgemeterError(f"sim://{name}", "this core cannot be simulated", f"Use {', '.join(cores())}")
    return cores()[name]
