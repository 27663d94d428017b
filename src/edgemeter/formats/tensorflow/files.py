"""TensorFlow's files: GraphDef, MetaGraph, SavedModel, GraphItem and QuantizedGraph, in binary or text.

They are parsed, never loaded: TensorFlow's loaders run a model's initializers, and fail on many old files.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.format import ReadOptions
from edgemeter.formats.tensorflow.ends import Ends, deduce_ends
from edgemeter.formats.tensorflow.messages import message_type, unwrap_graph_item
from edgemeter.formats.tensorflow.reader import read_graph_def
from edgemeter.formats.tensorflow.text_proto import is_text_proto
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import DamagedModel, Graph, Tensor, check_count, checked_shape, reading_op
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import MAX_TEXT_BYTES, decode_text, plain_lines

_OP_NAME = re.compile(r"[A-Za-z_][\w>.\-]*")
_DEFAULT_SIGNATURE = "serving_default"


@dataclass(slots=True)
class Parsed:
    """Any of the files, as a MetaGraph and what that has no place for."""

    kind: str
    meta: Any
    gradients: dict[str, str] = field(default_factory=dict)  # a GraphItem's
    items: list[Any] = field(default_factory=list)  # a QuantizedGraph's


def read_tensorflow(name: str, data: Bytes, options: ReadOptions) -> Graph:
    input_shapes, signature, _ = options
    tf = need("tensorflow", name)
    parsed = parse(name, bytes(data))
    meta, notes = parsed.meta, list[str]()
    chosen = choose_signature(name, meta, signature, notes)
    stored = {}
    for item in parsed.items:
        with reading_op("quantized tensor", item.name):
            stored[item.name] = Tensor(item.name, checked_shape(item.shape), tf.as_dtype(item.dtype).name, True)
    ends = signature_ends(meta.signature_def[chosen]) if chosen else deduce_ends(name, meta.graph_def, stored.keys())
    with quietly():
        graph = read_graph_def(tf, name, meta.graph_def, ends, input_shapes, stored)
    graph.signature, graph.signatures = chosen, tuple(signatures_in(meta))
    graph.notes += notes
    return graph


def signatures_in(meta: Any) -> list[str]:
    return sorted(key for key in meta.signature_def if not key.startswith("__"))


def choose_signature(name: str, meta: Any, signature: str | None, notes: list[str]) -> str | None:
    names = signatures_in(meta)
    if signature is not None and signature not in names:
        fix = f"Use one of: {some(names, 10)}" if names else "Leave out --signature"
        raise EdgemeterError(name, f"no signature is called {signature!r}", fix)
    chosen = signature or (_DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in names else next(iter(names), None))
    if signature is None and chosen != _DEFAULT_SIGNATURE and len(names) > 1:
        notes.append(f"the signature {chosen} was read; --signature chooses among {some(names)}")
    return chosen


def new_meta(subject: str) -> Any:
    return need("tensorflow.core.protobuf.meta_graph_pb2", subject).MetaGraphDef()


def parse(name: str, data: bytes, *, may_be_empty: bool = False) -> Parsed:
    """Raises DamagedModel for what is none of these. `may_be_empty` admits a GraphDef with no nodes."""
    from google.protobuf import message, text_format

    text = None
    if is_text_proto(data):
        if len(data) > MAX_TEXT_BYTES:
            raise EdgemeterError(name, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB", "Save it in binary")
        text = plain_lines(decode_text(name, data))
        check_count(len(re.findall(r"\bnode(?:_def)?:?\s*[{<]", text)))  # parsing that many takes minutes
    failures, empty = [], None
    for kind, target, meta in _candidates(name):
        try:
            target.MergeFromString(data) if text is None else text_format.Parse(text, target)
            found = _unwrapped(kind, target, meta)
        except (message.DecodeError, text_format.ParseError, RecursionError, TypeError) as error:
            failures.append(error)
            continue
        graph_def = found.meta.graph_def
        check_count(len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function))
        if _holds_ops(found.meta.graph_def):
            return found
        if kind == "GraphDef" and not target.node and target.ListFields():
            empty = found
    if empty and may_be_empty:
        return empty
    if text is not None and failures:
        furthest = max(failures, key=lambda error: getattr(error, "GetLine", int)() or 0)
        raise DamagedModel(brief(furthest, 100))
    raise DamagedModel("it holds no whole graph")


def _candidates(name: str) -> Iterator[tuple[str, Any, Any]]:
    """Each kind, a message to parse into, and the MetaGraph that it ends up in."""
    bare, meta = new_meta(name), new_meta(name)
    yield "GraphDef", bare.graph_def, bare
    yield "MetaGraph", meta, meta
    yield "SavedModel", need("tensorflow.core.protobuf.saved_model_pb2", name).SavedModel(), new_meta(name)
    for kind in ("GraphItem", "QuantizedGraph"):
        yield kind, message_type(kind)(), new_meta(name)


def _unwrapped(kind: str, message: Any, meta: Any) -> Parsed:
    if kind == "SavedModel":
        whole = [each for each in message.meta_graphs if _holds_ops(each.graph_def)] or [meta]
        return Parsed(kind, next((each for each in whole if "serve" in each.meta_info_def.tags), whole[0]))
    if kind == "GraphItem" and message.graph_def.type_url.endswith("GraphDef"):
        return Parsed(kind, meta, unwrap_graph_item(message, meta))
    if kind == "QuantizedGraph":
        meta.graph_def.CopyFrom(message.graph)
        return Parsed(kind, meta, items=list(message.items))
    return Parsed(kind, meta)


def _holds_ops(graph_def: Any) -> bool:
    return bool(graph_def.node) and all(node.name and _OP_NAME.fullmatch(node.op) for node in graph_def.node)


def signature_ends(signature: Any) -> Ends:
    def tensors(ports: Any) -> dict[str, str]:
        return {key + suffix: name for key in sorted(ports) for suffix, name in _parts(ports[key])}

    return Ends(tensors(signature.inputs), tensors(signature.outputs))


def _parts(info: Any) -> list[tuple[str, str]]:
    if info.HasField("coo_sparse"):
        fields = ("values", "indices", "dense_shape")
        return [(f"/{field}", getattr(info.coo_sparse, f"{field}_tensor_name")) for field in fields]
    if info.HasField("composite_tensor"):
        return [(f"/{i}{s}", n) for i, part in enumerate(info.composite_tensor.components) for s, n in _parts(part)]
    return [("", info.name)]
