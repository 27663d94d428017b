"""Whisper and T5 from a config alone, with the ops that their ONNX exports have."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec

from edgemeter.formats.language.decoder import MAX_LAYERS
from edgemeter.formats.onnx import ONNX
from edgemeter.formats.writing import new_builder
from edgemeter.graph import blocks
from edgemeter.graph.attrs import Axis, MatMul
from edgemeter.graph.model import Graph, Tensor
from edgemeter.graph.workload import FRAMES_PER_S, EncoderDecoder
from edgemeter.records.errors import EdgemeterError, brief

_SWAP = 0, 2, 1, 3  # of the tokens and the heads

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_Layers = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]


class _Stack(NamedTuple):
    layers: int
    heads: int
    head_size: int
    ffn: int


class _Sizes(NamedTuple):
    width: int
    vocabulary: int
    encoder: _Stack
    decoder: _Stack
    activation: str
    is_gated: bool = False
    mels: int = 0  # of a spectrogram. A model of text has none, and has T5's norms, biases and positions
    frames: int = 0
    longest: int | None = None


class _Whisper(msgspec.Struct):
    d_model: _Size = 384
    vocab_size: _Size = 51865
    num_mel_bins: _Size = 80
    encoder_layers: _Layers = 4
    encoder_attention_heads: _Size = 6
    encoder_ffn_dim: _Size = 1536
    decoder_layers: _Layers = 4
    decoder_attention_heads: _Size = 6
    decoder_ffn_dim: _Size = 1536
    max_source_positions: _Size = 1500
    max_target_positions: _Size = 448

    def sizes(self) -> _Sizes:
        def stack(layers: int, heads: int, ffn: int) -> _Stack:
            return _Stack(layers, heads, max(self.d_model // heads, 1), ffn)

        encoder = stack(self.encoder_layers, self.encoder_attention_heads, self.encoder_ffn_dim)
        decoder = stack(self.decoder_layers, self.decoder_attention_heads, self.decoder_ffn_dim)
        speech = self.num_mel_bins, 2 * self.max_source_positions, self.max_target_positions
        return _Sizes(self.d_model, self.vocab_size, encoder, decoder, "gelu", False, *speech)


class _T5(msgspec.Struct):
    d_model: _Size = 512
    vocab_size: _Size = 32128
    d_kv: _Size = 64
    d_ff: _Size = 2048
    num_heads: _Size = 8
    num_layers: _Layers = 6
    num_decoder_layers: _Layers | None = None
    feed_forward_proj: str = "relu"

    def sizes(self) -> _Sizes:
        encoder = _Stack(self.num_layers, self.num_heads, self.d_kv, self.d_ff)
        decoder = encoder._replace(layers=self.num_decoder_layers or self.num_layers)
        activation = "relu" if self.feed_forward_proj.endswith("relu") else "gelu"
        return _Sizes(self.d_model, self.vocab_size, encoder, decoder, activation, "gated" in self.feed_forward_proj)


_BY_MODEL_TYPE: dict[str, type[_Whisper | _T5]] = {"whisper": _Whisper, "t5": _T5, "mt5": _T5}


def from_config(name: str, config: dict[str, Any]) -> EncoderDecoder | None:
    """None for another architecture, or one with a head that generates nothing."""
    known = _BY_MODEL_TYPE.get(str(config.get("model_type")))
    if not known or not any(
        head in str(config.get("architectures") or "Generation") for head in ("Generation", "LMHead")
    ):
        return None
    try:
        sizes = msgspec.convert(config, known).sizes()
    except msgspec.ValidationError as error:
        raise EdgemeterError(name, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    graphs = partial(_encoder, name, sizes), partial(_decoder, name, sizes)
    return EncoderDecoder(*graphs, sizes.frames / FRAMES_PER_S, sizes.longest)


def _encoder(name: str, sizes: _Sizes, tokens: int) -> Graph:
    ops = _Ops(sizes, sizes.encoder)
    x = ops.heard() if sizes.mels else ops.embedded(tokens)
    ops.name_since("encoder")
    for layer in range(sizes.encoder.layers):
        x = ops.feed_forward(ops.residual(x, partial(ops.self_attention, past=0)))
        ops.name_since(f"encoder.layers.{layer}")
    ops.norm(x)
    ops.name_since("encoder")
    return ops.graph(name)


def _decoder(name: str, sizes: _Sizes, encoded: int, past: int) -> Graph:
    ops = _Ops(sizes, sizes.decoder)
    x, source = ops.embedded(1), None if past else ops.net.input((1, encoded, sizes.width))
    ops.name_since("decoder")
    for layer in range(sizes.decoder.layers):
        x = ops.residual(x, partial(ops.self_attention, past=past))
        keys, values = (ops.heads(source) if source else ops.cached(encoded) for _ in range(2))
        x = ops.feed_forward(ops.residual(x, partial(ops.attention, keys=keys, values=values)))
        ops.name_since(f"decoder.layers.{layer}")
    ops.product(ops.norm(x), sizes.vocabulary)
    ops.name_since("lm_head")
    return ops.graph(name)


class _Ops:
    def __init__(self, sizes: _Sizes, stack: _Stack) -> None:
        self.net = new_builder(ONNX.name)
        self.sizes = sizes
        self.stack = stack
        self.named = 0

    def name_since(self, module: str) -> None:
        for node in self.net.nodes[self.named :]:
            node.scope = module
        self.named = len(self.net.nodes)

    def graph(self, name: str) -> Graph:
        found = self.net.graph()
        found.name = name
        return found

    def heard(self) -> Tensor:
        net, sizes = self.net, self.sizes
        x = net.input((1, sizes.mels, sizes.frames))
        for stride in (1, 2):
            x = blocks.spelled_gelu(net, net.conv(x, sizes.width, 3, stride))
        x = net.transpose(x, (0, 2, 1))
        return net.op("add", [x, net.constant(x.dims[1:])])

    def embedded(self, tokens: int) -> Tensor:
        net, sizes = self.net, self.sizes
        operands = [net.constant((sizes.vocabulary, sizes.width)), net.input((1, tokens), "int64")]
        return net.op("gather", operands, (1, tokens, sizes.width), attrs=Axis(0))

    def norm(self, x: Tensor) -> Tensor:
        return blocks.layer_norm(self.net, x) if self.sizes.mels else blocks.spelled_rms_norm(self.net, x)

    def product(self, x: Tensor, units: int) -> Tensor:
        depth = x.dims[-1]
        matrix, _ = self.net.weights(x, (depth, units), units, depth)
        return self.net.op("matmul", [x, matrix], (*x.dims[:-1], units), attrs=MatMul(depth))

    def dense(self, x: Tensor, units: int) -> Tensor:
        y = self.product(x, units)
        return self.net.op("add", [y, self.net.constant((units,))]) if self.sizes.mels else y

    def residual(self, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        return self.net.op("add", [x, self.dense(block(self.norm(x)), self.sizes.width)])

    def heads(self, x: Tensor) -> Tensor:
        _, heads, head_size, _ = self.stack
        return self.net.transpose(self.net.reshape(self.dense(x, heads * head_size), (1, -1, heads, head_size)), _SWAP)

    def cached(self, tokens: int) -> Tensor:
        return self.net.input((1, self.stack.heads, tokens, self.stack.head_size))

    def self_attention(self, x: Tensor, past: int) -> Tensor:
        keys, values = self.heads(x), self.heads(x)
        if past:
            keys, values = (self.net.concat([self.cached(past), each], 2) for each in (keys, values))
        return self.attention(x, keys, values)

    def attention(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        net = self.net
        scores = net.matmul(self.heads(x), net.transpose(keys, (0, 1, 3, 2)))
        if not self.sizes.mels:
            scores = net.op("add", [scores, net.input(scores.dims)])
        mixed = net.matmul(net.op("softmax", [scores]), values)
        return net.reshape(net.transpose(mixed, _SWAP), (1, x.dims[1], -1))

    def feed_forward(self, x: Tensor) -> Tensor:
        def widened(x: Tensor) -> Tensor:
            y = self.dense(x, self.stack.ffn)
            y = self.net.op("relu", [y]) if self.sizes.activation == "relu" else blocks.spelled_gelu(self.net, y)
            return self.net.op("mul", [y, self.dense(x, self.stack.ffn)]) if self.sizes.is_gated else y

        return self.residual(x, widened)
