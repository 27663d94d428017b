"""A decoder's Graph at any tokens. Its weights have GGUF's names, and which of them exist says which ops it has."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from edgemeter.graph import attrs
from edgemeter.graph.model import DamagedModel, Graph, Node, Shape, Tensor
from edgemeter.graph.ops import Op

MAX_LAYERS = 1024
BATCH = 512  # llama.cpp reads a prompt so many tokens at a time
CACHE_STEP = 256  # and attends to whole blocks of its cache

# By GGUF's name: of how many layers in a row all but the last have the sliding window.
ARCHITECTURES = {"gemma2": 2, "gemma3": 6} | dict.fromkeys(
    ("llama", "mistral3", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "phi2", "phi3", "phimoe"), 1
)
_ANGLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class Weights(NamedTuple):
    shape: Shape  # the outermost axis first
    dtype: str


class Decoder(NamedTuple):
    architecture: str
    layers: int
    heads: int
    kv_heads: int
    weights: Mapping[str, Weights]
    active_experts: int = 0
    window: int = 0
    windowed: tuple[bool, ...] = ()  # for each layer, whether it has the window. Empty: as its architecture has it
    max_tokens: int = 0  # the longest context that it was made for. 0: not stated
    embeds: bool = False  # it reads its input in one pass, and generates nothing
    unknown_quantization: str | None = None  # that its config states, where no type of weights stands for that

    def has_window(self, layer: int) -> bool:
        usual = (layer + 1) % ARCHITECTURES[self.architecture] > 0
        return bool(self.window) and (self.windowed[layer] if self.windowed else usual)

    def graph(self, name: str, tokens: int, past: int = 0, room: int = 0, *, predicts: bool = True) -> Graph:
        """`room` is the cache's size. Only a batch that ends the prompt `predicts` a token."""
        predicts = predicts or self.embeds
        pass_ = _Pass(self, tokens, past + tokens, max(room, past + tokens))
        try:
            result = pass_.run(predicts)
        except KeyError as error:
            raise DamagedModel(f"it has no tensor {error.args[0]}") from error
        except (ValueError, ArithmeticError) as error:
            raise DamagedModel("its tensors' shapes do not fit its sizes") from error
        if predicts and (unread := sorted(self.weights.keys() - pass_.read.keys() - {"output.weight"})):
            raise UnknownTensor(unread[0])
        return Graph(name, "gguf", pass_.nodes, [pass_.ids], [result], decoder=self)


def every_but_last(period: int | None, layers: int) -> tuple[bool, ...]:
    """The layers with the window, where of each `period` in a row only the last has none."""
    return tuple((layer + 1) % period > 0 for layer in range(layers)) if period else ()


class UnknownTensor(Exception):
    """It belongs to an op that the known architectures lack."""


def _padded(count: int) -> int:
    return -(-count // CACHE_STEP) * CACHE_STEP


class _Pass:
    def __init__(self, decoder: Decoder, tokens: int, keys: int, room: int) -> None:
        self.decoder, self.keys, self.room, self.prefix = decoder, keys, room, ""
        self.ids = Tensor("tokens", (1, tokens), "int32")
        self.nodes: list[Node] = []
        self.read: dict[str, Tensor] = {}

    def has(self, part: str) -> bool:
        return f"{self.prefix}{part}.weight" in self.decoder.weights

    def stored(self, name: str) -> Tensor:
        if name not in self.read:
            self.read[name] = Tensor(name, *self.decoder.weights[name], constant=True)
        return self.read[name]

    def operands(self, part: str) -> list[Tensor]:
        names = (f"{self.prefix}{part}.{kind}" for kind in ("weight", "bias"))
        return [self.stored(name) for name in names if name.endswith("weight") or name in self.decoder.weights]

    def op(
        self, op: Op, part: str, inputs: list[Tensor], shape: Shape | None = None, settings: object = None
    ) -> Tensor:
        result = Tensor(self.prefix + part, shape or inputs[0].shape, "float32")
        scope = result.name.rstrip(".")
        self.nodes.append(Node(result.name, op, op.upper(), tuple(inputs), (result,), settings, scope=scope))
        return result

    def norm(self, part: str, x: Tensor) -> Tensor:
        if not self.has(part):
            return x
        operands = self.operands(part)
        op = Op.LAYER_NORM if len(operands) > 1 else Op.RMS_NORM
        return self.op(op, part, [x, *operands], settings=attrs.Row(operands[0].size))

    def dense(self, part: str, x: Tensor, experts: int = 0) -> Tensor:
        weights, *bias = self.operands(part)
        *_, columns, depth = (1, *weights.dims)
        if depth != x.dims[-1] or len(weights.dims) > 2 + bool(experts):
            raise ValueError(part)
        product = attrs.MatMul(depth, experts=experts)
        return self.op(Op.DENSE, part, [x, weights, *bias], (*x.dims[:-1], columns), product)

    def run(self, predicts: bool) -> Tensor:
        table = self.stored("token_embd.weight")
        _, width = table.dims
        x = self.op(Op.GATHER, "token_embd", [table, self.ids], (*self.ids.dims, width), attrs.Axis(0))
        for layer in range(self.decoder.layers):
            self.prefix = f"blk.{layer}."
            normed = self.norm("attn_norm", x)
            y = self.norm("post_attention_norm", self.attention(normed, layer))
            if layer + 1 == self.decoder.layers and not predicts:
                return y
            x = self.op(Op.ADD, "attn_sum", [x, y])
            # Only the last token goes on to be a prediction.
            if layer + 1 == self.decoder.layers and x.dims[1] > 1 and not self.decoder.embeds:
                x = normed = self.op(Op.SLICE, "last", [x], (1, 1, width), attrs.Slice(None))
            y = self.norm("ffn_norm", x) if self.has("ffn_norm") else normed
            y = self.mixture(y) if self.has("ffn_gate_inp") else self.feed_forward(y)
            x = self.op(Op.ADD, "ffn_sum", [x, self.norm("post_ffw_norm", y)])
        self.prefix = ""
        x = self.norm("output_norm", x)
        return x if self.decoder.embeds else self.dense("output" if self.has("output") else "token_embd", x)

    def attention(self, x: Tensor, layer: int) -> Tensor:
        decoder, tokens = self.decoder, x.dims[1]
        if self.has("attn_qkv"):
            packed = self.dense("attn_qkv", x)
            depth = packed.dims[-1] // (decoder.heads + 2 * decoder.kv_heads)
            sizes = (("q", decoder.heads), ("k", decoder.kv_heads), ("v", decoder.kv_heads))
            q, k, v = (self.op(Op.RESHAPE, name, [packed], (1, tokens, heads * depth)) for name, heads in sizes)
        else:
            q, k, v = (self.dense(f"attn_{name}", x) for name in "qkv")
        if (
            q.size * decoder.kv_heads != k.size * decoder.heads
            or q.dims[-1] % decoder.heads
            or decoder.heads % decoder.kv_heads
        ):
            raise ValueError("heads")
        angles = [self.stored(name) for name in _ANGLES if name in decoder.weights]
        q = self.op(Op.ROTARY_EMBEDDING, "rope_q", [self.norm("attn_q_norm", q)])
        k = self.op(Op.ROTARY_EMBEDDING, "rope_k", [self.norm("attn_k_norm", k)])
        room = _padded(self.room)
        if decoder.has_window(layer):
            room = min(room, _padded(decoder.window + BATCH))
        cache = Tensor(f"{self.prefix}cache", (room, k.dims[-1] + v.dims[-1]), "f16", constant=True, variable=True)
        keys = min(_padded(self.keys), room)
        heads = attrs.Attention(decoder.heads, decoder.kv_heads, tokens, keys, q.size, max(keys - tokens, 0), True)
        shape = 1, tokens, v.dims[-1] * decoder.heads // decoder.kv_heads
        return self.dense("attn_output", self.op(Op.ATTENTION, "attention", [q, k, v, cache, *angles], shape, heads))

    def feed_forward(self, x: Tensor, suffix: str = "", experts: int = 0) -> Tensor:
        up, curve = self.dense(f"ffn_up{suffix}", x, experts), f"ffn_act{suffix}"
        is_gelu = re.match("gemma|phi2", self.decoder.architecture)
        hidden = (*up.dims[:-1], self.operands(f"ffn_down{suffix}")[0].dims[-1])
        gate = self.dense(f"ffn_gate{suffix}", x, experts) if self.has(f"ffn_gate{suffix}") else None
        if gate is None and up.shape != hidden:  # one matrix makes both halves
            gate, up = (self.op(Op.RESHAPE, f"ffn_{half}", [up], hidden) for half in ("gate", "half"))
        y = self.op(Op.GELU if is_gelu else Op.SILU, curve, [gate or up])
        return self.dense(f"ffn_down{suffix}", self.op(Op.MUL, f"ffn_mul{suffix}", [y, up]) if gate else y, experts)

    def mixture(self, x: Tensor) -> Tensor:
        scores, (_, tokens, width) = self.op(Op.SOFTMAX, "routing", [self.dense("ffn_gate_inp", x)]), x.dims
        count, active = scores.dims[-1], self.decoder.active_experts
        if not 0 < active <= count:
            raise ValueError("experts")
        used = round(count * (1 - (1 - active / count) ** tokens))  # if each token chooses at random
        rows = self.op(Op.RESHAPE, "routed", [x, scores], (1, tokens * active, width))
        y = self.feed_forward(rows, "_exps", used)
        y = self.op(Op.SUM, "mixed", [y], x.dims, attrs.Reduce((1,)))
        if self.has("ffn_up_shexp"):
            shared = self.op(Op.MUL, "shared", [self.feed_forward(x, "_shexp"), self.dense("ffn_gate_inp_shexp", x)])
            y = self.op(Op.ADD, "with_shared", [y, shared])
        return y
