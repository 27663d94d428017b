"""A decoder as a GGUF file of noise, which llama.cpp runs as fast as a trained one."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from edgemeter.formats.language.architectures import architecture_named
from edgemeter.formats.language.decoder import Decoder, Weights, of_layer
from edgemeter.formats.language.header import ALIGNMENT, Value, header_bytes, stored_bytes
from edgemeter.formats.language.sizes import Sizes

_PERIOD = 16_382  # bytes, within gzip's window, so that a file crosses a link quickly
_DECAY = np.array(-1, "<f4").tobytes()  # a recurrence's state would overflow with a positive rate
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
# What llama.cpp refuses to load an architecture without. None of it changes a timing.
_NEEDED: dict[str, dict[str, Value]] = {
    "granite": {"logit_scale": 1.0},
    "lfm2": {"expert_gating_func": 2},
    **{name: {"rope.dimension_sections": (8, 4, 4, 0)} for name in ("qwen2vl", "qwen3vl", "qwen35")},
}


def write_gguf(sizes: Sizes, decoder: Decoder) -> Iterator[bytes]:
    """In pieces. It has no tokenizer, which llama-bench does not need."""
    metadata = {f"{sizes.architecture}.{key}": value for key, value in _settings(sizes).items()}
    general = {"general.architecture": sizes.architecture, "tokenizer.ggml.model": "none"}
    tensors = dict(decoder.weights)
    if sizes.architecture == "gemma4":  # its converter adds these factors, which are no parameters of the model
        tensors["rope_freqs.weight"] = Weights((of_layer(sizes.head_size, -1) // 2,), "float32")
    yield header_bytes({**general, **metadata}, tensors)
    for name, weights in tensors.items():
        size = stored_bytes(weights)
        noise = _DECAY if name.endswith("ssm_a") else _noise(weights.dtype)
        yield (noise * (size // len(noise) + 1))[:size] + bytes(-size % ALIGNMENT)


def _settings(sizes: Sizes) -> dict[str, Value]:
    layers = range(sizes.layers)
    head_sizes = {bool(sizes.windowed and sizes.windowed[i]): of_layer(sizes.head_size, i) for i in layers}
    head_size = head_sizes.get(False) or head_sizes[True]
    has_dense_beside = bool(sizes.shared_ffn) and architecture_named(sizes.architecture).has_post_norms
    own: dict[str, Value] = {
        "block_count": sizes.layers,
        "context_length": 1 << 17,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.shared_ffn if has_dense_beside else sizes.ffn,
        "vocab_size": sizes.vocabulary,
        "attention.head_count": sizes.heads if sizes.kv_heads or not sizes.recurrent else sizes.recurrent.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        **dict.fromkeys(_HEAD_SIZES, head_size),
        **_NEEDED.get(sizes.architecture.removesuffix("moe"), {}),
    }
    optional: dict[str, Value] = {
        "attention.sliding_window": sizes.window,
        "expert_count": sizes.experts,
        "expert_used_count": sizes.active_experts,
        "expert_feed_forward_length": sizes.experts and of_layer(sizes.ffn, -1),
        "expert_shared_feed_forward_length": sizes.shared_ffn,
        "leading_dense_block_count": sizes.dense_layers,
        "attention.shared_kv_layers": sizes.shared_caches,
    }
    if sizes.architecture == "gemma4":
        own |= {f"{key}_swa": head_sizes.get(True, head_size) for key in _HEAD_SIZES}
        own["attention.sliding_window_pattern"] = sizes.windowed
        own["embedding_length_per_layer_input"] = sizes.layer_input[1] if sizes.layer_input else 0
    if recurrent := sizes.recurrent:
        names = "conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count"
        is_convolution = architecture_named(sizes.architecture).recurrence == "convolution"
        listed = {"shortconv.l_cache": recurrent.taps} if is_convolution else {}
        own |= listed or {f"ssm.{name}": size for name, size in zip(names, recurrent[1:], strict=False)}
    if architecture_named(sizes.architecture).recurrence == "delta":  # it states one count for all layers
        own["attention.head_count_kv"] = max(of_layer(sizes.kv_heads, layer) for layer in layers)
    return own | {key: value for key, value in optional.items() if value}


@cache
def _noise(dtype: str) -> bytes:
    """No value is zero, denormal or large, since each of those can change a timing."""
    draw = np.random.default_rng(0)
    if dtype in ("float32", "bf16"):
        values = draw.uniform(0.01, 0.05, _PERIOD // 2).astype("<f4") * draw.choice(
            np.array([-1, 1], "<f4"), _PERIOD // 2
        )
        return bytes((values if dtype == "float32" else values.view("<u2")[1::2]).tobytes())
    # Any two of these bytes are a small float16, wherever in a block its scales lie.
    choices = [0x78, 0x79] if dtype == "mxfp4" else [8, 9, 10, 11, 136, 137, 138, 139]
    return draw.choice(np.array(choices, np.uint8), _PERIOD).tobytes()
