"""Small language models for llama.cpp: a few layers of a real model's width, in one type of weights or in a mix."""

from typing import NamedTuple

from edgemeter.formats.language.decoder import Decoder, every_but_last, of_layer
from edgemeter.formats.language.sizes import Recurrent, Sizes
from edgemeter.graph.dtypes import DTYPES
from edgemeter.lowering.rows import BLAS_ROWS
from edgemeter.records.tokens import Cache
from edgemeter.training.probes.sampling import Sampler

# In the order of their probes: all that files commonly hold, and the commonest of those again.
TYPES = (
    *("q4_k", "q6_k", "q8_0", "q4_0", "f16", "q5_k", "q5_0", "q3_k", "q2_k", "bf16", "iq4_xs", "q5_1", "iq4_nl"),
    *("q4_k", "q6_k", "q8_0", "q4_0", "f16", "q5_k", "q5_0", "q4_1", "float32", "mxfp4"),
)
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3", "phi3")
_HYBRIDS = ("qwen35", "granitehybrid", "qwen35", "lfm2", "granitehybrid")
_CACHES = (Cache("f16", True), Cache("q8_0", True), Cache("f16", True), Cache("q4_0", True))
# Each seed's, in turn.
_KINDS = ("wide", "wide", "vocabulary", "wide", "deep", "cache", "experts", "hybrid", "wide", "flash", "hybrid")
_WEIGHTS, _PROMPT_MACS, _FEW_ROWS_MACS, _ATTENTION_MACS = 1e8, 4e9, 4e8, 1e9  # of a probe at full scale


class Probe(NamedTuple):
    kind: str
    sizes: Sizes
    decoder: Decoder
    prompts: list[int]
    new: int
    cached: int
    cache: Cache = Cache()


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


def _hybrid(draw: Sampler, architecture: str, sizes: Sizes) -> Sizes:
    """With few weights beside its recurrences, whose cost would else be lost among theirs."""
    layers = 4 * draw.randint(1, 2)
    recurs = every_but_last(4, layers)
    head_size = 128 if architecture == "qwen35" else 64
    channels = 512 * draw.randint(1, 4)
    groups = max(channels // head_size // draw.choice((1, 2)), 1) if architecture == "qwen35" else 1
    recurrent = Recurrent(recurs, 3 if architecture == "lfm2" else 4, channels, 128, channels // head_size, groups)
    if architecture != "qwen35":  # llama.cpp takes Mamba's to be twice as wide as the model
        recurrent = recurrent._replace(channels=2 * sizes.hidden, heads=2 * sizes.hidden // head_size)
    kv_heads = tuple(int(not each) for each in recurs)
    sizes = sizes._replace(heads=sizes.hidden // of_layer(sizes.head_size, 0))
    ffn = sizes.hidden
    return sizes._replace(
        architecture=architecture, layers=layers, ffn=ffn, kv_heads=kv_heads, window=0, recurrent=recurrent
    )


def draw_probe(seed: int, scale: float) -> Probe:
    """`scale` multiplies its weights and its work."""
    draw, kind, dtype = Sampler(f"decoder/{seed}"), _KINDS[seed % len(_KINDS)], TYPES[seed % len(TYPES)]
    turn = seed // len(_KINDS)
    cache = _CACHES[turn % len(_CACHES)] if kind == "flash" else Cache()
    sizes = _sizes(draw, {"flash": "cache", "hybrid": "deep"}.get(kind, kind), scale)
    ffn, head_size = of_layer(sizes.ffn, 0), of_layer(sizes.head_size, 0)
    if kind == "hybrid":
        sizes = _hybrid(draw, _HYBRIDS[(2 * turn + seed % 2) % len(_HYBRIDS)], sizes)
    decoder = sizes.decoder("F16")
    weights = {
        name: each._replace(dtype=dtype) if each.dtype == "f16" else each for name, each in decoder.weights.items()
    }
    assert all(weight.shape[-1] % DTYPES[weight.dtype].block_elements == 0 for weight in weights.values())
    per_token = sizes.layers * sizes.hidden * (3 * ffn * (sizes.active_experts or 1) + 3 * sizes.hidden)
    most = min(max(_PROMPT_MACS * scale / per_token, 2 * BLAS_ROWS), 512) if kind != "experts" else 2 * BLAS_ROWS
    prompts = [draw.spread(BLAS_ROWS if seed % 2 else most / 2, most)]
    if draw.chance(0.5):
        prompts.append(draw.spread(3, min(max(_FEW_ROWS_MACS * scale / per_token, 6), BLAS_ROWS - 1)))
    cached, width = 0, sizes.layers * sizes.heads * head_size
    if kind in ("cache", "flash"):  # filling it takes the square of its length
        cached = min(draw.spread(300, 3000), round((_ATTENTION_MACS * scale / width) ** 0.5))
        prompts[0] = min(prompts[0], max(cached // 5, BLAS_ROWS))
    return Probe(kind, sizes, decoder._replace(weights=weights), prompts[:1] if cached else prompts, 4, cached, cache)
