"""A GGUF file, or a Hugging Face config, to a Graph. Only headers are read."""

import mmap
import os
import re
from functools import partial
from typing import Any

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.hub import has_file
from edgemeter.formats.input_shapes import PAST, TOKENS, InputShapes, Shapes, dims_of, resolve_inputs
from edgemeter.formats.language.architectures import ARCHITECTURES
from edgemeter.formats.language.config import read_config
from edgemeter.formats.language.decoder import MAX_LAYERS, ByLayer, Decoder, every_but_last
from edgemeter.formats.language.forward import Batch, UnknownTensor, graph_of
from edgemeter.formats.language.header import UNKNOWN_TYPE, Header, read_header
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import DamagedModel, Graph, Node, PastLimit, Tensor
from edgemeter.graph.ops import Op
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import open_input

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_PATTERN = "attention.sliding_window_pattern"
_POOLING_FILE = "modules.json"  # of sentence-transformers
_MEASURE = "Time it with `edgemeter measure MODEL`"


class NotUnderstood(EdgemeterError):
    """A sound GGUF file whose ops edgemeter cannot work out. llama.cpp needs only the file, which `graph` names."""

    graph: Graph


def read_gguf(name: str, data: Bytes, options: ReadOptions, size: int | None = None) -> Graph:
    """With the `size` of the file, `data` need hold only its header."""
    header, others = _whole(name, data, size or len(data)), list[str]()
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
                weights |= _whole(path, part, len(part)).weights
    header, parts = header._replace(weights=weights), tuple(map(os.path.basename, others))
    try:
        graph = _bound(name, _decoder(name, header), options.input_shapes)
    except NotUnderstood as error:
        error.graph = _opaque(name, header)
        error.graph.external_files = parts
        raise
    graph.external_files = parts
    return graph


def read_decoder(name: str, config: dict[str, Any], shapes: InputShapes) -> Graph:
    decoder, notes = read_config(name, config, is_pooled=has_file(name, _POOLING_FILE))
    graph = _bound(name, decoder, shapes)
    graph.notes += notes
    return graph


def _whole(name: str, data: Bytes, size: int) -> Header:
    header = read_header(data)
    if size < header.size:
        raise DamagedModel(f"{os.path.basename(name)} has {size:,} of the {header.size:,} bytes that it states")
    return header


def _embeds(header: Header) -> bool:
    architecture = header.metadata.get("general.architecture")
    is_pooled = bool(header.metadata.get(f"{architecture}.pooling_type"))
    return is_pooled or header.metadata.get(f"{architecture}.attention.causal") is False


def _opaque(name: str, header: Header) -> Graph:
    """One unknown op that reads all the weights."""
    architecture, tokens = str(header.metadata.get("general.architecture")), Tensor("tokens", (1, 1), "int32")
    weights = (Tensor(key, *each, constant=True) for key, each in header.weights.items())
    node = Node(architecture, Op.UNKNOWN, architecture, (tokens, *weights), (Tensor("result", None, "float32"),))
    decoder = Decoder(architecture, 0, 0, 0, header.weights, embeds=_embeds(header))
    return Graph(name, "gguf", [node], [tokens], list(node.outputs), path=name, decoder=decoder)


def _decoder(name: str, header: Header) -> Decoder:
    def checked(key: str, found: Any, least: int) -> int:
        if type(found) is not int or found < least:
            raise DamagedModel(f"its {key} is {brief(found, 40)}, and not a number from {least} up")
        return found

    def count(key: str, default: Any = None, least: int = 1) -> int:
        return checked(key, header.metadata.get(f"{architecture}.{key}", default), least)

    def by_layer(key: str, default: ByLayer | None = None) -> ByLayer:
        """A layer with a recurrence may have no heads."""
        least = 0 if ARCHITECTURES[architecture].recurrence else 1
        found = header.metadata.get(f"{architecture}.{key}", default)
        if isinstance(found, list | tuple) and len(found) == stored_layers:
            counts = tuple(checked(key, each, least) for each in found)
            return counts if len(set(counts)) > 1 else counts[0]
        return checked(key, found, least)

    if (architecture := str(header.metadata.get("general.architecture"))) not in ARCHITECTURES:
        fix = f"{_MEASURE}, or use one of: {some(list(ARCHITECTURES), 12)}"
        raise NotUnderstood(name, f"edgemeter does not know the architecture {brief(architecture, 40)}", fix)
    if unknown := next((key for key, each in header.weights.items() if each.dtype == UNKNOWN_TYPE), None):
        cause = f"{brief(unknown, 60)} has a type that edgemeter does not know"
        raise NotUnderstood(name, cause, f"{_MEASURE}, or give another quantization")
    if (stored_layers := count("block_count")) > MAX_LAYERS:
        raise PastLimit(f"it has more than {MAX_LAYERS:,} layers")
    layers = max(stored_layers - count("nextn_predict_layers", 0, 0), 1)  # the last only draft further tokens
    drafting = tuple(f"blk.{layer}." for layer in range(layers, stored_layers))
    heads, pattern = by_layer("attention.head_count"), header.metadata.get(f"{architecture}.{_PATTERN}")
    is_listed = isinstance(pattern, list) and len(pattern) == stored_layers
    own_caches = ARCHITECTURES[architecture].own_caches
    return Decoder(
        architecture,
        layers,
        heads,
        by_layer("attention.head_count_kv", heads),
        {key: each for key, each in header.weights.items() if not key.startswith(drafting)},
        count("expert_used_count", 0, 0),
        count("attention.sliding_window", 0, 0),
        windowed=tuple(map(bool, pattern or ())) if is_listed else every_but_last(count(_PATTERN, 0, 0), layers),
        max_tokens=count("context_length", 0, 0),
        embeds=_embeds(header),
        state_size=count("ssm.state_size", 0, 0),
        shared_caches=max(layers - own_caches, 0) if own_caches else count("attention.shared_kv_layers", 0, 0),
    )


def _bound(name: str, decoder: Decoder, shapes: InputShapes) -> Graph:
    """At one token, unless the dimension `sequence` is given."""
    notes, dims = list[str](), {key: size for key, size in dims_of(shapes).items() if key not in (TOKENS, PAST)}
    given = (type(shapes) if isinstance(shapes, Shapes) else Shapes)(dict(shapes), {"sequence": 1} | dims)
    _, tokens = resolve_inputs(name, {"tokens": [1, "sequence"]}, given, notes, resizable=False)["tokens"]
    try:
        graph = graph_of(name, decoder, Batch(max(tokens, 1)))
    except UnknownTensor as error:
        cause = f"its tensor {brief(error, 60)} is no part of the {decoder.architecture} that edgemeter knows"
        raise NotUnderstood(name, cause, _MEASURE) from error
    if decoder.embeds:
        notes.append("it is an embedding model, so it reads its input once and generates no tokens")
    graph.notes, graph.bind = notes, partial(_rebound, name, decoder)
    return graph


def _rebound(name: str, decoder: Decoder, options: ReadOptions) -> Graph:
    return _bound(name, decoder, options.input_shapes)
