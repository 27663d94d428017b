"""What a predictor answers."""

from typing import Any

import msgspec

from edgemeter.records.setup import Setup


class KernelCost(msgspec.Struct, frozen=True, gc=False):
    """`name` and `op` are the model's own. `fused` names the other ops that the kernel covers."""

    name: str
    op: str
    latency_ms: float
    fused: tuple[str, ...] = ()


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    """The kernels add up to `latency_ms`. When `unsupported` is not empty, that is a lower bound."""

    model: str
    predictor: str
    setup: Setup
    latency_ms: float
    low_ms: float
    high_ms: float
    lower_bound: bool
    kernels: tuple[KernelCost, ...]
    free: dict[str, int]  # ops that cost nothing at run time, by type
    unsupported: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `predict --json` prints."""
        return dict(msgspec.to_builtins(self))
