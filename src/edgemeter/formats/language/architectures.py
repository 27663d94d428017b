"""The architectures of decoders, by GGUF's names. A row says only how its layers differ from Llama's.

A GGUF file states each layer's tensors, so a row is all that it needs. For a config, add its `model_type` and defaults
to `defaults.py`, and other names for its keys to `config_keys.py`. A case in `tests/test_architectures.py` checks it
against transformers and llama.cpp.
"""

from typing import Literal, NamedTuple

from edgemeter.graph.ops import Op

# What a layer may have in place of attention: a gated short convolution, Mamba-2, or a gated delta rule.
Recurrence = Literal["convolution", "mamba", "delta"]


class Architecture(NamedTuple):
    window_period: int = 1  # of so many layers in a row, all but the last have the sliding window
    activation: Op = Op.SILU
    biased: tuple[str, ...] = ()  # the starts of the names of the parts that have a bias
    recurrence: Recurrence | None = None
    ffn_norm: str | None = "ffn_norm.weight"  # None: the feed-forward block reads what attention read
    output_norm: str = "output_norm"
    has_gated_ffn: bool = True
    has_head_norms: bool = False  # on each head's queries and keys
    has_post_norms: bool = False  # on the results of attention and of the feed-forward block
    has_fused_matrices: bool = False  # one makes Q, K and V, and one both halves of the feed-forward block
    has_gated_queries: bool = False  # their matrix also makes a gate for attention's result
    has_sinks: bool = False
    has_shared_gate: bool = False  # for the expert that every token goes to
    streams: int = 1  # copies of the hidden state that each layer predicts and corrects
    own_caches: int = 0  # the first so many layers have a cache, and the others read theirs. 0: as the file states
    keeps_cache: bool = True


_LLAMA = Architecture()
_QWEN2 = Architecture(biased=("attn_q", "attn_k", "attn_v"), has_shared_gate=True)
_QWEN3 = Architecture(has_head_norms=True)
_QWEN35 = _QWEN3._replace(
    recurrence="delta", ffn_norm="post_attention_norm.weight", has_gated_queries=True, has_shared_gate=True
)
_GEMMA = Architecture(activation=Op.GELU)
_GEMMA3 = _GEMMA._replace(window_period=6, has_post_norms=True, has_head_norms=True)
_PHI2 = _GEMMA._replace(biased=("attn", "ffn", "output"), ffn_norm=None, has_gated_ffn=False)
_MAMBA = Architecture(recurrence="mamba")
_LFM2 = _QWEN3._replace(recurrence="convolution", output_norm="token_embd_norm")

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral3", "smollm3", "granite", "granitemoe", "phimoe"), _LLAMA),
    **dict.fromkeys(("ernie4_5", "exaone", "minicpm"), _LLAMA),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen2vl"), _QWEN2),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), _QWEN3),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN35),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "granitehybrid": _MAMBA,
    "mamba2": _MAMBA._replace(ffn_norm=None),
    "falcon-h1": _MAMBA._replace(ffn_norm="ffn_norm"),
    "nemotron_h": _MAMBA._replace(ffn_norm=None, has_gated_ffn=False),  # its squared ReLU is priced as a SiLU
    "gemma": _GEMMA,
    "gemma2": _GEMMA._replace(window_period=2, has_post_norms=True),
    "gemma3": _GEMMA3,
    "gemma3n": _GEMMA3._replace(window_period=5, streams=4, own_caches=20),
    "gemma4": _GEMMA3,
    "gpt-oss": Architecture(
        window_period=2,
        biased=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_"),
        ffn_norm="post_attention_norm.weight",
        has_sinks=True,
    ),
    "phi2": _PHI2,
    "phi3": Architecture(has_fused_matrices=True),
}
VISION = "a vision tower"  # in no GGUF file of a decoder
_ALL = ARCHITECTURES | {VISION: _PHI2._replace(ffn_norm="ffn_norm.weight", keeps_cache=False)}


def architecture_named(name: str) -> Architecture:
    return _ALL[name]
