"""How many seconds of audio a model hears or makes in one job."""

import math
import os
from typing import Annotated, NamedTuple

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, UsageError, brief
from edgemeter.records.files import read_text

_MOST_SECONDS = 1e6


class _Sound(msgspec.Struct):
    sample_rate: Annotated[float, msgspec.Meta(gt=0, le=1 << 24)]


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


def _stated_rate(graph: Graph) -> float | None:
    """A file of that name which states no rate is something else, such as a stored measurement."""
    if not any(tensor.dtype == "int64" for tensor in graph.inputs):  # a voice reads its phonemes' ids
        return None
    if graph.path and os.path.isfile(beside := f"{graph.path}.json") and "sample_rate" in (text := read_text(beside)):
        try:
            return float(decode_json(text, _Voice).audio.sample_rate)
        except msgspec.DecodeError as error:
            cause = f"its sample rate can't be read ({brief(error, 80)})"
            raise EdgemeterError(beside, cause, "Mend it, or give --sample-rate") from error
    return None
