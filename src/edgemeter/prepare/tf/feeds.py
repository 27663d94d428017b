"""Inputs that a TensorFlow graph accepts: words from its tables, and the files and records that it decodes."""

import io
import wave
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np

from edgemeter.formats.tensorflow.ends import Ends, data_inputs, producer
from edgemeter.formats.tensorflow.shapes import stated_dims
from edgemeter.prepare.checking import MAX_CHECKED, Array, Reference, take_reference, unloadable
from edgemeter.prepare.samples import Dims, Draw, Feeding, Guess, Slot, gather
from edgemeter.prepare.tf.document import Document
from edgemeter.prepare.tf.edges import all_nodes, nodes_by_name, output_types, plain, port_of, pruned, tensorflow
from edgemeter.prepare.tf.session import Loaded
from edgemeter.records.errors import RunError
from edgemeter.records.results.inspection import Port

# Tried in turn, until the graph runs: the size of a free dimension, and the shape of an input that states none.
_FREE_SIZES = (64, 224, 1)
_RANKS: tuple[Dims, ...] = ((None,), (), (None, None, None, 3), (None, None, None, 1), (None, None), (None, 1))
_UNKNOWN = b"not-in-any-vocabulary"
_WORDS = 8


def describe(document: Document, edges: dict[str, str], loaded: Loaded | None = None) -> list[Port]:
    """Each tensor's type and shape: from the signature, from its node, or as TensorFlow infers them."""
    tf, nodes = tensorflow(), nodes_by_name(document.graph_def)
    infos = [
        info
        for each in document.meta.signature_def.values()
        for info in (*each.inputs.values(), *each.outputs.values())
    ]
    stated = {plain(info.name): stated_dims(info.tensor_shape) for info in infos if info.tensor_shape.dim}
    found = []
    for key, edge in edges.items():
        node, port = nodes[producer(edge)], port_of(edge)
        dims = stated.get(edge) or _declared(node, port, document.graph_def.versions.producer)
        if loaded and not loaded.obstacle and (shape := loaded.tensor(edge).shape).rank is not None:
            dims = shape.as_list() if dims is None or shape.is_fully_defined() else dims
        code = (output_types(node) or [])[port : port + 1]
        sizes = None if dims is None else tuple(None if size is None or size < 0 else size for size in dims)
        found.append(Port(key, sizes, _dtype(tf, code[0]) if code else "unknown"))
    return found


def describe_ends(document: Document, ends: Ends) -> list[list[Port]]:
    """The inputs, then the outputs, named as tensors and not by a signature's keys."""
    return [describe(document, {edge: edge for edge in side.values()}) for side in ends]


def _dtype(tf: Any, code: int) -> str:
    try:
        return str(tf.as_dtype(code).base_dtype.name)
    except (TypeError, KeyError):
        return "unknown"


def _declared(node: Any, port: int, version: int) -> list[int] | None:
    if "shape" in node.attr and node.op.startswith("Placeholder") and (node.attr["shape"].shape.dim or version >= 22):
        return stated_dims(node.attr["shape"].shape)
    for key in ("_output_shapes", "output_shapes", "shapes"):
        if key in node.attr and port < len(node.attr[key].list.shape):
            return stated_dims(node.attr[key].list.shape[port])
    return None


def slots_of(loaded: Loaded) -> list[Slot]:
    ends = loaded.ends
    graph_def = pruned(loaded.document.graph_def, ends.outputs.values())
    slots = []
    for port in describe(loaded.document, ends.inputs, loaded):
        edge, dims = ends.inputs[port.name], port.shape
        words = [*(_keys(loaded, "O") or [b"the", b"cat", b"sat"]), _UNKNOWN] if port.dtype == "string" else []
        if words:
            draw = _strings(graph_def, words)
        else:
            draw = partial(_numbers, port.dtype, _keys(loaded, "i") if "int" in port.dtype else [])
        dims = () if dims is None and port.dtype == "bool" else dims
        slots.append(Slot(port.name, dims, port.dtype, draw, (edge, f"{edge}:0"), variety=len(words)))
    return slots


def reference_of(loaded: Loaded, feeding: Feeding) -> Reference:
    source, names = loaded.document.source, list(loaded.ends.outputs)
    if loaded.obstacle:
        return unloadable(source.name, names, loaded.obstacle)
    slots, failures, tried = slots_of(loaded), [], set()
    if odd := [slot for slot in slots if slot.dtype != "string" and slot.dtype not in np.sctypeDict]:
        return Reference(source.name, names, obstacle=f"input {odd[0].name} is a {odd[0].dtype}, which can't be made")
    for free, unstated in product(_FREE_SIZES, _RANKS):
        samples = gather(source.name, slots, feeding, source.notes, guess=Guess(free, unstated))
        if (shapes := tuple(each.shape for each in samples[0])) not in tried:
            tried.add(shapes)
            reference = take_reference(source.name, names, samples, loaded)
            if not reference.obstacle:
                return _if_repeatable(reference, loaded)
            failures.append(reference.obstacle)
        if feeding.data is not None or "Timed out" in failures[-1]:
            break
    if "No OpKernel" in failures[0]:  # a function's ops get their kernels only when it is called
        return Reference(source.name, names, obstacle=failures[0], loads=False)
    return Reference(source.name, names, obstacle=f"{failures[0]}; --data, --input or --input-shape may help")


def _if_repeatable(reference: Reference, loaded: Loaded) -> Reference:
    drawn = [
        node.name
        for node in all_nodes(pruned(loaded.document.graph_def, loaded.ends.outputs.values()))
        if is_random(node.op)
    ]
    if drawn and not all(map(np.array_equal, reference.results[0], loaded(reference.samples[0]))):
        reference.obstacle = f"{drawn[0]} makes the outputs random"
    return reference


def is_random(op: str) -> bool:
    return op.startswith(("Random", "TruncatedNormal", "Multinomial"))


def _numbers(dtype: str, keys: list[Any], random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A few floats are settings, such as thresholds and scales, for which an extreme can be ruinous."""
    if keys:
        return np.asarray(random.choice([*keys, max(keys) // 2 + 7919], shape)).astype(dtype)
    if dtype == "bool" or "int" in dtype:
        low, high = (0, 255) if dtype == "uint8" else (0 if dtype == "bool" or np.prod(shape) > 1 else 1, 1)
        return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
    return np.asarray(random.uniform(0.5, 0.75, shape) if np.prod(shape) <= 4 else random.random(shape), dtype)


def _keys(loaded: Loaded, kind: str) -> list[Any]:
    """Some keys of the tables whose keys are of this NumPy kind."""
    found = []
    for name in sorted(name for name in loaded.needed if "HashTable" in loaded.nodes[name].op):
        with suppress(RunError):
            keys = loaded.table(name)[0]
            found += sorted(keys.ravel().tolist())[:: keys.size // _WORDS + 1] if keys.dtype.kind == kind else []
    return found[:: len(found) // (MAX_CHECKED - 1) + 1]


def _strings(graph_def: Any, words: list[bytes]) -> Draw:
    ops = {node.op for node in all_nodes(graph_def)}
    parser = next((node for node in graph_def.node if node.op.startswith("ParseExample")), None)
    turns = cycle(words)

    def one(random: np.random.Generator) -> bytes:
        if "DecodeWav" in ops:
            return _sound(random)
        if image := next((op for op in ("DecodeJpeg", "DecodePng", "DecodeImage") if op in ops), None):
            return _picture(random, "PNG" if image == "DecodePng" else "JPEG")
        if parser is not None:
            return _example(nodes_by_name(graph_def), parser, words, random)
        if any(op.startswith("StringSplit") for op in ops):
            return b" ".join(words[i] for i in random.integers(len(words), size=20))
        return next(turns)

    return lambda random, shape: np.array([one(random) for _ in range(int(np.prod(shape)))], object).reshape(shape)


def _sound(random: np.random.Generator) -> bytes:
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(random.integers(-8000, 8000, 16_000).astype("<i2").tobytes())
        return file.getvalue()


def _picture(random: np.random.Generator, kind: str) -> bytes:
    from PIL import Image

    with io.BytesIO() as file:
        Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)).save(file, kind)
        return file.getvalue()


def _example(nodes: dict[str, Any], parser: Any, words: list[bytes], random: np.random.Generator) -> bytes:
    """A tf.Example with each feature that the parser names."""
    tf, attr = tensorflow(), parser.attr
    types = [*attr["sparse_types"].list.type, *attr["Tdense"].list.type]
    sizes = [1] * len(attr["sparse_types"].list.type)
    sizes += [int(np.prod([abs(dim.size) for dim in shape.dim])) for shape in attr["dense_shapes"].list.shape]
    example = tf.train.Example()
    for key, code, size in zip(_constant_strings(nodes, data_inputs(parser)[2:]), types, sizes, strict=False):
        feature = example.features.feature[key.decode(errors="replace")]
        if code == tf.string:
            feature.bytes_list.value.extend(words[i] for i in random.integers(len(words), size=size))
        elif code == tf.int64:
            feature.int64_list.value.extend(random.integers(2, size=size))
        else:
            feature.float_list.value.extend(random.random(size))
    return bytes(example.SerializeToString())


def _constant_strings(nodes: dict[str, Any], edges: list[str]) -> Iterator[bytes]:
    for node in (nodes[producer(edge)] for edge in edges):
        yield from node.attr["value"].tensor.string_val if node.op == "Const" else ()
