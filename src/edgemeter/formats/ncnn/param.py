"""The text of a `.param` file: a magic number, two counts, then a line for each layer."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from edgemeter.graph.model import DamagedModel, check_count

MAGIC = "7767517"
UNSET = -233  # as a size: leave this axis out, or take what is left

_ARRAY = -23300  # an array's key is this, less its parameter's id, and its first number is its length
_INTEGER = re.compile(r"[+-]?[0-9]{1,10}")


class Layer(NamedTuple):
    type: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    params: dict[int, Any]  # by id: a number, a list of them, or a string

    def whole(self, key: int, default: int = 0) -> int:
        return int(self.params.get(key, default))

    def wholes(self, key: int) -> list[int]:
        found = self.params.get(key, [])
        return list(map(int, found if isinstance(found, list) else [found]))


def parse_param(text: str) -> list[Layer]:
    lines = [words for line in text.splitlines() if (words := line.split()) and not words[0].startswith("#")]
    if len(lines) < 2 or len(lines[1]) != 2 or not all(map(_INTEGER.fullmatch, lines[1])):
        raise DamagedModel("its second line is not the counts of layers and blobs")
    check_count(count := int(lines[1][0]))
    if count != len(lines) - 2:
        raise DamagedModel(f"it states {count} layers, and has {len(lines) - 2}")
    return list(map(_layer, lines[2:]))


def _layer(words: list[str]) -> Layer:
    counts = [int(word) for word in words[2:4] if _INTEGER.fullmatch(word)]
    if len(counts) < 2 or min(counts) < 0 or len(words) < 4 + sum(counts):
        raise DamagedModel(f"the line of {' '.join(words[:2])} does not list its inputs and outputs")
    middle, end, params = 4 + counts[0], 4 + sum(counts), {}
    for key, equals, text in (word.partition("=") for word in words[end:]):
        if not (equals and text and _INTEGER.fullmatch(key)):
            raise DamagedModel(f"{words[1]} has the parameter {key + equals + text!r}")
        values: list[Any] = [text] if text.startswith('"') else list(map(_value, text.split(",")))
        if int(key) <= _ARRAY:
            params[_ARRAY - int(key)] = values[1:]
        else:
            params[int(key)] = values if len(values) > 1 else values[0]
    return Layer(words[0], words[1], words[4:middle], words[middle:end], params)


def _value(text: str) -> Any:
    try:
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    except ValueError:
        return text


def param_text(layers: Sequence[Layer]) -> str:
    def pair(key: int, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"{_ARRAY - key}={','.join(map(number, (len(value), *value)))}"
        return f"{key}={number(value)}"

    def number(value: Any) -> str:
        return f"{value:e}" if isinstance(value, float) else str(int(value))

    def line(layer: Layer) -> str:
        head = layer.type, layer.name, str(len(layer.inputs)), str(len(layer.outputs))
        return " ".join((*head, *layer.inputs, *layer.outputs, *(pair(*each) for each in layer.params.items())))

    counts = f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"
    return "\n".join((MAGIC, counts, *map(line, layers))) + "\n"
