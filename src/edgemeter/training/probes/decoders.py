"""Small language models for llama.cpp: a few layers of a real model's width, in one type of weights or in a mix."""

from typing import NamedTuple

from edgemeter.formats.language.decoder import Decoder
from edgemeter.formats.language.sizes import Sizes
from edgemeter.graph.dtypes import DTYPES
from edgemeter.lowering.rows import BLAS_ROWS
from edgemeter.training.probes.sampling import Sampler

# In the order of their probes: all that files commonly hold, and the commonest of those again.
TYPES = (
    *("q4_k", "q6_k", "q8_0", "q4_0", "f16", "q5_k", "q5_0", "q3_k", "q2_k", "bf16", "iq4_xs", "q5_1", "iq4_nl"),
    *("q4_k", "q6_k", "q8_0", "q4_0", "f16", "q5_k", "q5_0", "q4_1", "float32", "mxfp4"),
)
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3", "phi3")
_KINDS = ("wide", "wide", "vocabulary", "wide", "deep", "cache", "experts")  # each seed's, in turn
_WEIGHTS, _PROMPT_MACS, _FEW_ROWS_MACS, _ATTENTION_MACS = 1e8, 4e9, 4e8, 1e9  # of a probe at full scale


class Probe(NamedTuple):
    kind: str
    sizes: Sizes
    decoder: Decoder
    prompts: list[int]
    new: int
    cached: int


def _sizes(draw: Sampler, kind: str, scale: float) -> Sizes:
    architecture = "qwen3moe" if kind == "experts" else draw.choice(_ARCHITECTURES)
    hidden = 256 * (draw.randint(1, 3) if kind in ("deep", "cache") else draw.spread(2, max(11 * scale**0.5, 2)))
    head_size = draw.choice((64, 128) if architecture != "gemma3" else (128, 256))
    heads = hidden // head_size * (draw.choice((1, 2)) if architecture in ("qwen3", "gemma3") else 1)
    kv_heads = draw.choice([each for each in range(1, heads + 1) if heads % each == 0 and heads <= 8 * each])
    ffn = 256 * max(
        round(hidden * (draw.uniform(0.4, 1.5) if kind in ("cache", "experts") else draw.uniform(2.5, 5.5)) / 256), 1
    )
    experts, active = draw.choice(((8, 2), (16, 4), (32, 4))) if kind == "experts" else (0, 0)
    wanted = _WEIGHTS * scale * {"cache": 0.02, "deep": 0.5, "vocabulary": 0.3}.get(kind, 1) * draw.uniform(0.5, 1.4)
    layers = min(max(round(wanted / hidden / (3 * ffn * (experts or 1) + 3 * hidden)), 2), 24)
    vocabulary = round(_WEIGHTS * scale / hidden) if kind == "vocabulary" else draw.spread(500, 4000)
    window = draw.choice((512, 1024)) if architecture == "gemma3" else 0
    tied = architecture == "gemma3" or draw.chance(0.5)
    return Sizes(
        architecture, layers, hidden, ffn, heads, kv_heads, head_size, vocabulary, tied, experts, active, 0, window
    )


def draw_probe(seed: int, scale: float) -> Probe:
    """`scale` multiplies its weights and its work."""
    draw, kind, dtype = Sampler(f"decoder/{seed}"), _KINDS[seed % len(_KINDS)], TYPES[seed % len(TYPES)]
    sizes = _sizes(draw, kind, scale)
    decoder = sizes.decoder("F16")
    weights = {
        name: each._replace(dtype=dtype) if each.dtype == "f16" else each for name, each in decoder.weights.items()
    }
    assert all(weight.shape[-1] % DTYPES[weight.dtype].block_elements == 0 for weight in weights.values())
    per_token = sizes.layers * sizes.hidden * (3 * sizes.ffn * (sizes.active_experts or 1) + 3 * sizes.hidden)
    most = min(max(_PROMPT_MACS * scale / per_token, 2 * BLAS_ROWS), 512) if kind != "experts" else 2 * BLAS_ROWS
    prompts = [draw.spread(BLAS_ROWS if seed % 2 else most / 2, most)]
    if draw.chance(0.5):
        prompts.append(draw.spread(3, min(max(_FEW_ROWS_MACS * scale / per_token, 6), BLAS_ROWS - 1)))
    cached, width = 0, sizes.layers * sizes.heads * sizes.head_size
    if kind == "cache":  # filling it takes the square of its length
        cached = min(draw.spread(300, 3000), round((_ATTENTION_MACS * scale / width) ** 0.5))
        prompts[0] = min(prompts[0], max(cached // 5, BLAS_ROWS))
    return Probe(kind, sizes, decoder._replace(weights=weights), prompts[:1] if cached else prompts, 4, cached)
