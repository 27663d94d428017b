"""A GGUF file, or a Hugging Face config, to a Graph. Only headers are read."""

import mmap
import os
import re
from functools import partial
from typing import Any

from edgemeter.formats.catalog import ReadOptions
from edgemeter.formats.input_shapes import PAST, TOKENS, InputShapes, Shapes, dims_of, resolve_inputs
from edgemeter.formats.language.config import read_config
from edgemeter.formats.language.decoder import ARCHITECTURES, MAX_LAYERS, Decoder, UnknownTensor
from edgemeter.formats.language.header import Header, UnknownType, read_header
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import DamagedModel, Graph
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import open_input

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


def read_gguf(name: str, data: Bytes, options: ReadOptions) -> Graph:
    header, others = _whole(name, data), list[str]()
    weights, count = dict(header.weights), header.metadata.get("split.count") or 1
    if count != 1:
        if not (named := _PART.fullmatch(name)) or int(named[3]) != count:
            cause = f"it is one of {brief(count, 20)} parts, and its name does not end in -00001-of-N.gguf"
            raise EdgemeterError(name, cause, "Give the parts their first names")
        first, *others = (f"{named[1]}-{number:05}-of-{named[3]}.gguf" for number in range(1, count + 1))
        if header.metadata.get("split.no"):
            raise EdgemeterError(name, "this is a later part of a split model", f"Name {os.path.basename(first)}")
        for path in others:
            with open_input(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as part:
                weights |= _whole(path, part).weights
    graph = _bound(name, _decoder(name, header._replace(weights=weights)), options.input_shapes)
    graph.external_files = tuple(map(os.path.basename, others))
    return graph


def read_decoder(name: str, config: dict[str, Any], shapes: InputShapes) -> Graph:
    decoder, notes = read_config(name, config)
    graph = _bound(name, decoder, shapes)
    graph.notes += notes
    return graph


def _whole(name: str, data: Bytes) -> Header:
    try:
        header = read_header(data)
    except UnknownType as error:
        raise EdgemeterError(name, f"{error}, which edgemeter does not know", "Give another quantization") from error
    if len(data) < header.size:
        raise DamagedModel(f"{os.path.basename(name)} has {len(data):,} of the {header.size:,} bytes that it states")
    return header


def _decoder(name: str, header: Header) -> Decoder:
    def count(key: str, default: Any = None, least: int = 1, most: int = 1 << 24) -> int:
        found = header.metadata.get(f"{architecture}.{key}", default)
        if type(found) is not int or not least <= found <= most:
            raise DamagedModel(f"its {key} is {brief(found, 40)}, and not a number from {least} to {most:,}")
        return found

    if (architecture := str(header.metadata.get("general.architecture"))) not in ARCHITECTURES:
        fix = f"Measure it with llama-bench, or use one of: {some(sorted(ARCHITECTURES), 20)}"
        raise EdgemeterError(name, f"edgemeter does not know the architecture {brief(architecture, 40)}", fix)
    heads = count("attention.head_count")
    return Decoder(
        architecture,
        count("block_count", most=MAX_LAYERS),
        heads,
        count("attention.head_count_kv", heads),
        header.weights,
        count("expert_used_count", 0, 0),
        count("attention.sliding_window", 0, 0),
    )


def _bound(name: str, decoder: Decoder, shapes: InputShapes) -> Graph:
    """At one token, unless the dimension `sequence` is given."""
    notes, dims = list[str](), {key: size for key, size in dims_of(shapes).items() if key not in (TOKENS, PAST)}
    given = (type(shapes) if isinstance(shapes, Shapes) else Shapes)(dict(shapes), {"sequence": 1} | dims)
    _, tokens = resolve_inputs(name, {"tokens": [1, "sequence"]}, given, notes, resizable=False)["tokens"]
    try:
        graph = decoder.graph(name, max(tokens, 1))
    except UnknownTensor as error:
        cause = f"its tensor {brief(error, 60)} is no part of the {decoder.architecture} that edgemeter knows"
        raise EdgemeterError(name, cause, "Measure it with llama-bench") from error
    graph.notes, graph.bind = notes, partial(_rebound, name, decoder)
    return graph


def _rebound(name: str, decoder: Decoder, options: ReadOptions) -> Graph:
    return _bound(name, decoder, options.input_shapes)
