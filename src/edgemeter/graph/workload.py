"""A step of a workload. A CNN is one step, and a language model's reply is several."""

from collections.abc import Callable
from typing import NamedTuple

from edgemeter.graph.model import Graph

WHOLE = "model"  # the name of a plain model's only step
DECODE = "decode"  # the steps that each make one token. All others come before the first
FRAMES_PER_S = 100  # of Whisper's spectrogram


class Step(NamedTuple):
    name: str  # steps that do one job at several sizes share it, as those of `prefill` do
    graph: Graph
    calls: int = 1
    model: str = ""  # steps of one model share its memory, and those of several are all held at once


class EncoderDecoder(NamedTuple):
    """The Graphs of a model that encodes its input once, and then writes a token at a time."""

    encoder: Callable[[int], Graph]  # at so many tokens of input
    decoder: Callable[[int, int], Graph]  # at the encoder's length and the tokens so far. At none, it fills the cache
    window_s: float = 0.0  # of the speech that one pass of the encoder hears. 0: it reads text
    longest: int | None = None  # reply that it was made for
    has_two_decoders: bool = False  # the first token has a model of its own
