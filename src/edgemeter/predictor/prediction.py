"""What a predictor answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec

from edgemeter.records.budget import Budget, Verdict, judge_frame_rate, judge_predicted, judge_speed, worst
from edgemeter.records.doubts import Doubt
from edgemeter.records.results.shown import Shown
from edgemeter.records.results.steps import StepTime
from edgemeter.records.setup import Setup

# What a predictor rests on, the firmest first: its maker's own timings, a public table, or a simulated core.
Basis = Literal["measured", "published", "simulated"]


class KernelCost(msgspec.Struct, frozen=True, gc=False):
    """`name` and `op` are the model's own. `fused` names the other ops that the kernel covers."""

    name: str
    op: str
    latency_ms: float
    fused: tuple[str, ...] = ()
    module: str = ""  # the path of the user's module or layer. Empty if the file does not say
    shape: tuple[int, ...] | None = None  # of its result
    macs: int | None = None
    kind: str | None = None  # the cost model that it asks for, as op/precision/variant
    window: tuple[int, ...] | None = None  # of a convolution or a pool
    unit: str | None = None  # that runs it: `cpu`, `gpu` or `npu`


class KernelsOnDemand(Sequence[KernelCost]):
    """Stands for a tuple of kernels, which a search seldom looks at."""

    def __init__(self, make: Callable[..., Iterable[KernelCost]], *arguments: Any) -> None:
        self._make = make
        self._arguments = arguments

    @cached_property
    def _all(self) -> tuple[KernelCost, ...]:
        return tuple(self._make(*self._arguments))

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __iter__(self) -> Iterator[KernelCost]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __eq__(self, other: object) -> bool:
        return self._all == (other._all if isinstance(other, KernelsOnDemand) else other)

    def __hash__(self) -> int:
        return hash(self._all)

    def __add__(self, other: Iterable[KernelCost]) -> tuple[KernelCost, ...]:
        return (*self, *other)

    def __repr__(self) -> str:
        return repr(self._all)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._all,)


class Prediction(Shown, frozen=True, kw_only=True):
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
    doubts: tuple[Doubt, ...] = ()
    dims: dict[str, int] = {}  # the named dimensions that were given a size
    untimed_share: float | None = None  # of `latency_ms`, in kernels of a kind that the predictor never timed
    precision: str | None = None  # that a float model was priced in, if one was asked for
    basis: Basis = "measured"
    device: str | None = None  # that was asked for with `on`
    fps: float | None = None  # runs a second, one after the other. A language model has none
    memory_mb: float | None = None  # a Measurement's `peak_memory_mb`
    memory_low_mb: float | None = None
    memory_high_mb: float | None = None
    runtime_memory_mb: float | None = None  # that the runtime itself takes at its first model, besides
    flash_mb: float | None = None  # of a microcontroller: the weights and the runtime's code
    energy_mj: float | None = None  # of one run, if the predictor's table had energies
    energy_low_mj: float | None = None
    energy_high_mj: float | None = None
    energy_includes: str | None = None
    steps: tuple[StepTime, ...] = ()  # of a job that has several
    audio_seconds: float | None = None
    real_time_factor: float | None = None  # seconds of work for each second of audio
    # Of a language model, whose `latency_ms` is its whole reply.
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    context: int | None = None  # the tokens that the cache has room for
    first_token_ms: float | None = None
    first_token_ms_low: float | None = None
    first_token_ms_high: float | None = None
    prefill_tokens_per_s: float | None = None
    prefill_tokens_per_s_low: float | None = None
    prefill_tokens_per_s_high: float | None = None
    decode_tokens_per_s: float | None = None
    decode_tokens_per_s_low: float | None = None
    decode_tokens_per_s_high: float | None = None
    prefill_limit: Literal["bandwidth", "compute"] | None = None
    decode_limit: Literal["bandwidth", "compute"] | None = None
    decode_by_context: tuple[tuple[int, float], ...] = ()  # tokens in the cache, and tokens a second after them
    check_command: str | None = None  # that times the same tokens on the device
    budget: dict[str, float] = {}  # the limits that were given, by the names of their arguments
    verdict: Verdict | None = None  # against the budget, if one was given
    verdict_reason: str | None = None


def judged(found: Prediction, budget: Budget) -> Prediction:
    judgements = [
        judge_predicted(each, limit, each.of(found), found.latency_ms, found.doubts) for each, limit in budget.limits()
    ]
    if budget.min_fps is not None:
        judgements.append(judge_frame_rate(budget.min_fps, found.fps, found.high_ms, found.doubts))
    if budget.min_tokens_per_s is not None:
        speeds = found.decode_tokens_per_s, found.decode_tokens_per_s_low
        judgements.append(judge_speed(budget.min_tokens_per_s, found.new_tokens, *speeds, found.doubts))
    limits = {name: float(limit) for name, limit in budget._asdict().items() if limit is not None}
    return msgspec.structs.replace(found, budget=limits, **worst(judgements)._asdict()) if judgements else found
