"""A decoder as its sizes and weights. Those have GGUF's names, and which of them exist says which ops it has."""

from collections.abc import Mapping
from typing import NamedTuple

from edgemeter.formats.language.architectures import architecture_named
from edgemeter.graph.model import Shape

MAX_LAYERS = 1024
BATCH = 512  # llama.cpp reads a prompt so many tokens at a time
CACHE_STEP = 256  # and attends to whole blocks of its cache

ByLayer = int | tuple[int, ...]  # one size for all layers, or one for each


class Weights(NamedTuple):
    shape: Shape  # the outermost axis first
    dtype: str


class Vision(NamedTuple):
    """What one image costs a vision-language model."""

    tower: "Decoder"
    patches: int
    tokens: int  # that it adds to the prompt


class Decoder(NamedTuple):
    architecture: str
    layers: int
    heads: ByLayer
    kv_heads: ByLayer
    weights: Mapping[str, Weights]
    active_experts: int = 0
    window: int = 0
    windowed: tuple[bool, ...] = ()  # for each layer, whether it has the window. Empty: as its architecture has it
    max_tokens: int = 0  # the longest context that it was made for. 0: not stated
    embeds: bool = False  # it reads its input in one pass, and generates nothing
    unknown_quantization: str | None = None  # that its config states, where no type of weights stands for that
    state_size: int = 0  # of each channel of a recurrent layer
    shared_caches: int = 0  # the last so many layers read an earlier layer's cache
    vision: Vision | None = None

    def has_window(self, layer: int) -> bool:
        usual = (layer + 1) % architecture_named(self.architecture).window_period > 0
        return bool(self.window) and (self.windowed[layer] if self.windowed else usual)

    def has_own_cache(self, layer: int) -> bool:
        return layer < self.layers - self.shared_caches


def of_layer(sizes: ByLayer, layer: int) -> int:
    return sizes if isinstance(sizes, int) else sizes[layer]


def every_but_last(period: int | None, layers: int) -> tuple[bool, ...]:
    """The layers with the window, where of each `period` in a row only the last has none."""
    return tuple((layer + 1) % period > 0 for layer in range(layers)) if period else ()
