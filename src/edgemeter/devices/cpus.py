"""Sets of cores, as people and kernels write them."""

import re
from collections.abc import Iterable, Sequence

from edgemeter.records.errors import UsageError
from edgemeter.records.setup import Cluster

_MAX_CPU = 4095


def parse_cpus(text: str) -> tuple[int, ...]:
    """The cores of a list such as `0,4-6` or `4 5 6`, or of a mask such as `0x70`. Empty for anything else."""
    text = re.sub(r"\s*,\s*|\s+", ",", re.sub(r"\s*-\s*", "-", text.strip().lower()))
    if re.fullmatch(r"0x[0-9a-f]{1,1024}", text):
        return tuple(cpu for cpu in range(_MAX_CPU + 1) if int(text, 16) >> cpu & 1)
    if not re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*", text):
        return ()
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return tuple(sorted({cpu for span in spans for cpu in range(min(span), max(span) + 1)}))


def choose_cpus(cpus: str | Iterable[int], allowed: Sequence[int], clusters: Sequence[Cluster]) -> tuple[int, ...]:
    """`big` is every allowed core above the slowest cluster."""
    text = cpus if isinstance(cpus, str) else ",".join(map(str, cpus))
    if text.strip().lower() == "big":
        slowest = min((cluster.max_khz or 0 for cluster in clusters), default=0)
        big = {cpu for cluster in clusters if (cluster.max_khz or 0) > slowest for cpu in cluster.cpus}
        if big and big.isdisjoint(allowed):
            raise UsageError("--cpus", "no big core is available", f"Choose from {list(allowed)}")
        return tuple(sorted(big.intersection(allowed) or allowed))
    if not (chosen := parse_cpus(text)):
        raise UsageError("--cpus", f"{cpus!r} names no cores", "Write a list such as 4-6, a mask such as 0x70, or big")
    if missing := sorted(set(chosen) - set(allowed)):  # the kernel would narrow the set without a word
        fix = f"Choose from {list(allowed)}" + ("; a mask starts with 0x" if text.isdigit() else "")
        raise UsageError("--cpus", f"core {missing[0]} is not available", fix)
    return chosen


def mask(cpus: Iterable[int]) -> str:
    """Bare hexadecimal, which both toybox's and util-linux's taskset take."""
    return f"{sum(1 << cpu for cpu in cpus):x}"
