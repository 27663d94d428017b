"""What a language model's prediction has besides: its speeds, and what limits them."""

import shlex
from collections.abc import Sequence
from typing import Any, Literal

from msgspec.structs import astuple

from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.graph.workload import DECODE
from edgemeter.lowering.rows import PACKED_PRECISIONS, Size
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.workloads import Priced, Reply, summed
from edgemeter.records.doubts import Doubt
from edgemeter.records.quantities import TIME
from edgemeter.records.runtimes import facts_named
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import Cache, Tokens

_SIDE, _MATRICES = 8192, 8  # far more weights than any cache holds
_NEAR_BANDWIDTH = 0.6
_ITEM_BYTES = ITEM_BYTES | PACKED_PRECISIONS | {"dynamic": 1, "qdq": 1}


def bandwidth(cost_models: CostModels) -> float:
    """Bytes for each ms: the fastest that the device reads weights of any type, when it multiplies one row by them."""
    rates = [0.0]
    for key in cost_models.timed_keys:
        if key.op is Op.DENSE and key.variant == "vector":
            size = Size(1, _SIDE, _SIDE, reads=_SIDE, writes=_SIDE, item_bytes=4)
            size.weight_bytes = _SIDE**2 * _ITEM_BYTES[key.precision]
            total_ms = estimate_known(cost_models, [(key, astuple(size), 1)] * _MATRICES).total_ms
            rates.append(size.weight_bytes * _MATRICES / total_ms)
    return max(rates)


def _weight_bytes(graph: Graph) -> float:
    """That one run reads."""
    return sum(
        node.inputs[1].nbytes * (node.attrs.experts / node.inputs[1].dims[0] if node.attrs.experts else 1)
        for node in graph.walk()
        if node.op in (Op.DENSE, Op.MATMUL) and node.attrs and node.inputs[1].constant
    )


def _limit(steps: Sequence[Priced], bytes_per_ms: float) -> Literal["bandwidth", "compute"] | None:
    if not (steps and bytes_per_ms):
        return None
    reached = sum(_weight_bytes(step.graph) * step.calls for step, _ in steps) / summed(steps)["latency_ms"]
    return "bandwidth" if reached >= _NEAR_BANDWIDTH * bytes_per_ms else "compute"


def past_context(reply: Reply) -> list[Doubt]:
    room = reply.tokens.room
    limit = reply.longest_context
    if not limit or room <= limit:
        return []
    message = f"a context of {room:,} tokens is past the {limit:,} that the model was made for; use fewer"
    return [Doubt("past_context", message, "unbounded")]


def other_attention(reply: Reply, timed: Setup) -> list[Doubt]:
    if reply.tokens.cache.flash_attention is not False or not timed.flash_attention:
        return []
    return [Doubt("unstated_conditions", "the predictor was timed with flash attention, and never without", "bounded")]


def check_command(reply: Reply, setup: Setup) -> str | None:
    """Of the four tests that it runs, ours are the prompt with an empty cache, and the new tokens after the prompt."""
    if not (program := facts_named(setup.runtime).checked_by):
        return None
    tokens = reply.tokens
    words = [program, "-m", reply.path or "MODEL.gguf", "-p", tokens.read, "-n", tokens.new]
    if tokens.new and (depth := tokens.cached + tokens.read):
        words += "-d", f"{tokens.cached},{depth}" if tokens.read else depth
    words += ("-t", setup.threads) if setup.threads else ()
    words += ("-ngl", 0) if setup.delegate == "none" else ()
    words += Cache(tokens.cache.dtype, setup.flash_attention).arguments()
    return shlex.join(map(str, words))


def reply_fields(
    tokens: Tokens, steps: Sequence[Priced], curve: Sequence[Priced], bytes_per_ms: float
) -> dict[str, Any]:
    """With no `bytes_per_ms`, what limits each phase is unknown."""
    prefill, decode = ([step for step in steps if (step.step.name == DECODE) == is_so] for is_so in (False, True))
    decoded = sum(step.calls for step, _ in decode)
    prefill_sums, decode_sums = summed(prefill), summed(decode)
    likely, fastest, slowest = (tokens.speeds(prefill_sums[key], decode_sums[key], decoded) for key in TIME.keys)
    fields: dict[str, Any] = dict(likely)
    for name in likely:
        low, high = (fastest, slowest) if name.endswith("_ms") else (slowest, fastest)
        fields |= {f"{name}_low": low[name], f"{name}_high": high[name]}
    return fields | {
        "prompt_tokens": tokens.prompt,
        "new_tokens": tokens.new,
        "context": tokens.room,
        "prefill_limit": _limit(prefill, bytes_per_ms),
        "decode_limit": _limit(decode, bytes_per_ms),
        "decode_by_context": tuple((step.calls, 1000 / own.latency_ms) for step, own in curve),
    }
