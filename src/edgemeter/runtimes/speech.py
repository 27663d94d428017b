"""How many seconds of audio a model hears or makes in one job."""

import math
import os
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import read_text

_MOST_SECONDS = 1e6


class _Sound(msgspec.Struct):
    sample_rate: Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]


class _Voice(msgspec.Struct):
    """The file beside one of Piper's."""

    audio: _Sound


class Audio(NamedTuple):
    seconds: float | None = None
    sample_rate: int | None = None  # of the model's first output

    def checked(self) -> "Audio":
        if self.seconds is not None and not 0 < self.seconds <= _MOST_SECONDS:
            raise UsageError("--audio-seconds", f"{self.seconds} is out of range", "Give a positive number of seconds")
        if self.sample_rate is not None and not 0 < self.sample_rate < math.inf:
            raise UsageError("--sample-rate", f"{self.sample_rate} is not a rate", "Give the samples in a second")
        if self.seconds and self.sample_rate:
            raise UsageError("--sample-rate", "--audio-seconds gives the length already", "Give one or the other")
        return self

    def seconds_of(self, graph: Graph) -> float | None:
        """None if that is unknown. An output that generated inputs gave has no meaningful length."""
        if self.seconds or graph.sized_by or not (graph.outputs and graph.outputs[0].shape):
            return self.seconds
        rate = self.sample_rate or _stated_rate(graph)
        return max(graph.outputs[0].dims) / rate if rate else None


NO_AUDIO = Audio()


def _stated_rate(graph: Graph) -> int | None:
    if graph.path and os.path.isfile(beside := f"{graph.path}.json"):
        with suppress(EdgemeterError, msgspec.DecodeError):  # the file is something else
            return int(decode_json(read_text(beside), _Voice).audio.sample_rate)
    return None
