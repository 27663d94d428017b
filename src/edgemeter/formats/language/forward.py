"""A decoder's Graph at any tokens, as llama.cpp runs it."""

from functools import cached_property
from typing import NamedTuple

from edgemeter.formats.language.architectures import architecture_named
from edgemeter.formats.language.decoder import BATCH, CACHE_STEP, Decoder, of_layer
from edgemeter.formats.language.layer_ops import LayerOps
from edgemeter.formats.language.recurrences import RECURRENCES
from edgemeter.graph import attrs
from edgemeter.graph.model import DamagedModel, Graph, Tensor
from edgemeter.graph.ops import Op
from edgemeter.records.tokens import Cache

_ANGLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_KEY_PARTS = ("attn_k", "attn_v", "attn_k_norm")


class Batch(NamedTuple):
    tokens: int
    past: int = 0
    room: int = 0  # of the cache
    predicts: bool = True  # a token. Only the batch that ends a prompt does
    cache: Cache = Cache()


class UnknownTensor(Exception):
    """It belongs to an op that the known architectures lack."""


def graph_of(name: str, decoder: Decoder, batch: Batch) -> Graph:
    batch = batch._replace(predicts=batch.predicts or decoder.embeds)
    pass_ = _Pass(decoder, batch)
    try:
        result = pass_.run()
    except KeyError as error:
        raise DamagedModel(f"it has no tensor {error.args[0]}") from error
    except (ValueError, ArithmeticError) as error:
        raise DamagedModel("its tensors' shapes do not fit its sizes") from error
    if batch.predicts and (unread := sorted(decoder.weights.keys() - pass_.read.keys() - {"output.weight"})):
        raise UnknownTensor(unread[0])
    return Graph(name, "gguf", pass_.nodes, [pass_.ids], [result], decoder=decoder)


def _padded(count: int) -> int:
    return -(-count // CACHE_STEP) * CACHE_STEP


class _Pass(LayerOps):
    def __init__(self, decoder: Decoder, batch: Batch) -> None:
        super().__init__(decoder)
        self.batch = batch
        self.architecture = architecture_named(decoder.architecture)
        self.ids = Tensor("tokens", (1, batch.tokens), "int32")
        self.caches: dict[bool, list[Tensor]] = {}  # the latest, with the window and without

    def run(self) -> Tensor:
        x = self.embedded("token_embd")
        if self.has("per_layer_token_embd"):
            projected = self.norm("per_layer_proj_norm", self.dense("per_layer_model_proj", x))
            self.layer_inputs = self.op(Op.ADD, "layer_inputs", [projected, self.embedded("per_layer_token_embd")])
        x = self.across_streams("altup_proj", x)
        for layer in range(self.decoder.layers):
            self.prefix = f"blk.{layer}."
            x = self.layer(x, layer)
        if not self.batch.predicts:
            return x
        self.prefix = ""
        x = self.norm(self.architecture.output_norm, self.across_streams("altup_unembd_proj", x))
        if self.decoder.embeds:
            return self.dense("projector", x) if self.has("projector") else x
        return self.dense("output" if self.has("output") else "token_embd", x)

    def embedded(self, part: str) -> Tensor:
        (table,) = self.operands(part)
        _, width = table.dims
        return self.op(Op.GATHER, part, [table, self.ids], (*self.ids.dims, width), attrs.Axis(0))

    def layer(self, x: Tensor, layer: int) -> Tensor:
        is_last = layer + 1 == self.decoder.layers
        normed = self.norm("attn_norm", self.mixed_streams("predict", x))
        if (y := self.mixed_tokens(normed, layer)) is not None:
            if is_last and not self.batch.predicts:
                return y
            x = self.op(Op.ADD, "attn_sum", [x, y])
        if self.has("laurel_l"):
            low_rank = self.norm("laurel_post_norm", self.dense("laurel_r", self.dense("laurel_l", normed)))
            x = self.op(Op.ADD, "laurel_sum", [x, low_rank])
        # Only the last token goes on to be a prediction.
        if is_last and x.dims[1] > 1 and not self.decoder.embeds:
            x = normed = self.op(Op.SLICE, "last", [x], (1, 1, x.dims[-1]), attrs.Slice(None))
        if y is None or self.has("ffn_down") or self.has("ffn_gate_inp") or not self.architecture.recurrence:
            x = self.op(Op.ADD, "ffn_sum", [x, self.norm("post_ffw_norm", self.mixed_channels(x, normed))])
        return self.with_layer_input(self.mixed_streams("correct", x))

    def mixed_tokens(self, x: Tensor, layer: int) -> Tensor | None:
        """By attention, by a recurrence or by both. None for a layer that has only a feed-forward block."""
        recurrence = self.architecture.recurrence
        results = [self.attention(x, layer)] if self.has("attn_output") or not recurrence else []
        if recurrence and (self.has("ssm_out") or self.has("shortconv.out_proj")):
            results.append(RECURRENCES[recurrence](self, x))
        if not results:
            return None
        y = self.op(Op.ADD, "both", results) if len(results) > 1 else results[0]
        is_the_ffns = self.architecture.ffn_norm == "post_attention_norm.weight"
        return y if is_the_ffns else self.norm("post_attention_norm", y)

    def mixed_channels(self, x: Tensor, normed: Tensor) -> Tensor:
        norm = (self.architecture.ffn_norm or "ffn_norm").removesuffix(".weight")
        y = self.norm(norm, x) if self.has(norm) else normed
        if not self.has("ffn_gate_inp"):
            return self.feed_forward(y)
        if not self.has("ffn_down"):
            return self.mixture(y)
        routed = self.norm("post_ffw_norm_2", self.mixture(self.norm("pre_ffw_norm_2", x)))
        return self.op(Op.ADD, "with_dense", [self.norm("post_ffw_norm_1", self.feed_forward(y)), routed])

    def attention(self, x: Tensor, layer: int) -> Tensor:
        decoder, batch = self.decoder, self.batch
        heads, kv_heads = of_layer(decoder.heads, layer), of_layer(decoder.kv_heads, layer)
        q, *new = self.projected(x, heads, kv_heads, decoder.has_own_cache(layer))
        gate = q if self.architecture.has_gated_queries else None
        q = self.view("q", q, q.dims[-1] // 2) if gate else q
        if (new and q.size * kv_heads != new[0].size * heads) or q.dims[-1] % heads or heads % kv_heads:
            raise ValueError("heads")
        q = self.op(Op.ROTARY_EMBEDDING, "rope_q", [self.norm("attn_q_norm", q)])
        has_window = decoder.has_window(layer)
        if new:
            new[0] = self.op(Op.ROTARY_EMBEDDING, "rope_k", [self.norm("attn_k_norm", new[0])])
            self.caches[has_window] = self.cache(new, has_window)
        elif has_window not in self.caches:
            raise ValueError("shared caches")
        cache = self.caches[has_window]
        keys = self.keys(cache[0].dims[0], has_window)
        sizes = heads, kv_heads, batch.tokens, keys, q.size, max(keys - batch.tokens, 0)
        blocks = "" if cache[0].dtype == "f16" else cache[0].dtype
        settings = attrs.Attention(*sizes, causal=True, is_flash=batch.cache.is_flash, cache_dtype=blocks)
        # A layer that reads another's cache may still store the matrices for one of its own.
        others = [self.stored(name) for name in _ANGLES if name in decoder.weights]
        others += self.any_of("attn_sinks", *(() if new else _KEY_PARTS))
        inputs = [q, *new, *(cache if self.architecture.keeps_cache else ()), *others]
        width = new[1].dims[-1] * heads // kv_heads if new else q.dims[-1]
        y = self.op(Op.ATTENTION, "attention", inputs, (*x.dims[:2], width), settings)
        return self.dense("attn_output", self.gated("attn", y, self.view("gate", gate, y.dims[-1])) if gate else y)

    def projected(self, x: Tensor, heads: int, kv_heads: int, has_own_cache: bool) -> list[Tensor]:
        """The queries, and for a layer with a cache of its own the new keys and values."""
        if self.has("attn_qkv"):
            packed = self.dense("attn_qkv", x)
            query_heads = heads * (1 + self.architecture.has_gated_queries)
            depth = packed.dims[-1] // (query_heads + 2 * kv_heads)
            counts = {"q": query_heads, "k": kv_heads, "v": kv_heads}
            return [self.view(name, packed, count * depth) for name, count in counts.items()][: 1 + 2 * has_own_cache]
        q = self.dense("attn_q", x)
        if not has_own_cache:
            return [q]
        k = self.dense("attn_k", x)
        keys_are_values = self.architecture.has_post_norms and not self.has("attn_v")
        return [q, k, k if keys_are_values else self.dense("attn_v", x)]

    def cache(self, new: list[Tensor], has_window: bool) -> list[Tensor]:
        room = _padded(max(self.batch.room, self.batch.past + self.batch.tokens))
        if has_window:
            room = min(room, _padded(self.decoder.window + BATCH))
        keys, values = (tensor.dims[-1] for tensor in new)
        widths = keys, values if self.batch.cache.is_flash else max(values, self.widest_values)
        parts = zip(("keys", "values"), widths, self.batch.cache.dtypes, strict=True)
        return [self.state(name, (room, width), dtype) for name, width, dtype in parts]

    @cached_property
    def widest_values(self) -> int:
        """Without flash attention, llama.cpp pads every layer's values to these."""
        names = (f"blk.{layer}.attn_v.weight" for layer in range(self.decoder.layers))
        return max((self.decoder.weights[name].shape[0] for name in names if name in self.decoder.weights), default=0)

    def keys(self, room: int, has_window: bool) -> int:
        """That each query is multiplied by. Flash attention skips those that are masked."""
        batch = self.batch
        if not self.architecture.keeps_cache:
            return batch.tokens
        if not batch.cache.is_flash:
            return min(_padded(batch.past + batch.tokens), room)
        return min(batch.past + (batch.tokens + 1) // 2, self.decoder.window if has_window else room)

    def feed_forward(self, x: Tensor, suffix: str = "", experts: int = 0) -> Tensor:
        both = f"ffn_gate_up{suffix}"
        up = self.dense(both if self.has(both) else f"ffn_up{suffix}", x, experts)
        width = self.operands(f"ffn_down{suffix}")[0].dims[-1]
        gate = self.dense(f"ffn_gate{suffix}", x, experts) if self.has(f"ffn_gate{suffix}") else None
        if gate is None and up.dims[-1] != width:  # one matrix makes both halves
            gate, up = (self.view(f"ffn_{half}", up, width) for half in ("gate", "half"))
        y = self.op(self.architecture.activation, f"ffn_act{suffix}", [gate or up])
        return self.dense(f"ffn_down{suffix}", self.op(Op.MUL, f"ffn_mul{suffix}", [y, up]) if gate else y, experts)

    def mixture(self, x: Tensor) -> Tensor:
        scores = self.op(Op.SOFTMAX, "routing", [self.dense("ffn_gate_inp", x), *self.any_of("exp_probs_b.bias")])
        _, tokens, width = x.dims
        count, active = scores.dims[-1], self.decoder.active_experts
        if not 0 < active <= count:
            raise ValueError("experts")
        used = round(count * (1 - (1 - active / count) ** tokens))  # if each token chooses at random
        rows = self.op(Op.RESHAPE, "routed", [x, scores], (1, tokens * active, width))
        y = self.feed_forward(rows, "_exps", used)
        y = self.op(Op.SUM, "mixed", [y], x.dims, attrs.Reduce((1,)))
        if not self.has("ffn_up_shexp"):
            return y
        shared = self.feed_forward(x, "_shexp")
        if self.has("ffn_gate_inp_shexp"):
            shared = self.op(Op.MUL, "shared", [shared, self.dense("ffn_gate_inp_shexp", x)])
        return self.op(Op.ADD, "with_shared", [y, shared])

    def with_layer_input(self, x: Tensor) -> Tensor:
        """Gemma 3n and 4 give each layer an embedding of its own."""
        if self.has("inp_gate"):
            gate = self.dense("inp_gate", x)
            own = self.op(Op.RESHAPE, "layer_input", [self.layer_inputs], gate.dims)
            y = self.norm("post_norm", self.dense("proj", self.gated("inp", own, gate, Op.GELU)))
            x = self.op(Op.ADD, "inp_sum", [x, y])
        scales = self.any_of("layer_output_scale", "altup_correct_scale")
        return self.op(Op.MUL, "scaled", [x, *scales]) if scales else x

    def across_streams(self, part: str, x: Tensor) -> Tensor:
        """To Gemma 3n's other copies of the hidden state, or back from them."""
        if not self.has(part):
            return x
        (stack,) = self.operands(part)
        product = attrs.MatMul(x.dims[-1])
        others = self.op(Op.DENSE, part, [x, stack], (*x.dims[:-1], stack.size // x.dims[-1]), product)
        return self.op(Op.RESHAPE, f"{part}_active", [others], x.dims)

    def mixed_streams(self, stage: str, x: Tensor) -> Tensor:
        if not self.has(f"altup_{stage}_coef"):
            return x
        shares = self.dense(f"altup_{stage}_coef", self.dense("altup_router", self.norm("altup_router_norm", x)))
        every = (1, x.dims[1] * self.architecture.streams, x.dims[2])
        streams = self.op(Op.RESHAPE, f"{stage}_streams", [x, shares], every)
        for stream in range(self.architecture.streams):
            streams = self.op(Op.ADD, f"{stage}_{stream}", [self.op(Op.MUL, f"{stage}_share", [streams] * 2), streams])
        return self.op(Op.RESHAPE, f"{stage}_active", [streams], x.dims)
