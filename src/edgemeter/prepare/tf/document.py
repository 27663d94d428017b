"""A TensorFlow model in any of its forms, held as a MetaGraph, and written back."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.format import MAX_PROTOBUF_BYTES
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.reading import reading
from edgemeter.formats.tensorflow import KERAS, TENSORFLOW
from edgemeter.formats.tensorflow.checkpoints import checkpoint_files, checkpoint_prefix, latest_checkpoint
from edgemeter.formats.tensorflow.ends import Ends, deduce_ends, is_feed, producer
from edgemeter.formats.tensorflow.files import Parsed, choose_signature, new_meta, parse, signature_ends
from edgemeter.formats.tensorflow.messages import SAVERS, TABLE_INITIALIZERS, VARIABLES, message_type, wrap_graph_item
from edgemeter.prepare.sources import Source
from edgemeter.prepare.tf.edges import INITIALIZER, copied, nodes_by_name, output_types, plain, port_of, upstream
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.files import StrPath, open_input

_TEXT_ENDINGS = (".pbtxt", ".txt", ".prototxt", ".textproto")


@dataclass(slots=True)
class Document:
    source: Source
    kind: str
    meta: Any
    gradients: dict[str, str] = field(default_factory=dict)  # a GraphItem's
    items: list[Any] = field(default_factory=list)  # a QuantizedGraph's
    checkpoint: str | None = None
    stated: Ends | None = None  # by a signature, or by the user
    signature: str | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def graph_def(self) -> Any:
        return self.meta.graph_def

    def copy(self) -> "Document":
        stated = self.stated and Ends(*map(dict, self.stated))
        return replace(self, meta=copied(self.meta), stated=stated, items=list(map(copied, self.items)))

    def ends(self) -> Ends:
        """The outputs, and those inputs that they need."""
        with reading(self.name, TENSORFLOW):
            ends = self.stated or deduce_ends(self.name, self.graph_def, {item.name for item in self.items})
        return self.ends_for(ends.outputs, ends.inputs)

    def ends_for(self, outputs: dict[str, str], inputs: dict[str, str]) -> Ends:
        nodes, stored = nodes_by_name(self.graph_def), {item.name for item in self.items}
        for edge in (*outputs.values(), *inputs.values()):
            self.check_edge(nodes, edge)
        cut = {producer(edge) for edge in inputs.values()}
        feeds = {name for name, node in nodes.items() if is_feed(node.op)} - cut - stored
        needed = upstream(nodes, outputs.values(), cut | feeds)
        found = {key: plain(edge) for key, edge in inputs.items() if producer(edge) in needed}
        read = {plain(edge) for name in needed - cut - feeds for edge in nodes[name].input if edge[0] != "^"}
        found |= {edge: edge for edge in sorted(read) if producer(edge) in feeds}
        return Ends(found, {key: plain(edge) for key, edge in outputs.items()})

    def choose_outputs(self, names: Sequence[str]) -> None:
        """Each is a node, a tensor or a key of the signature."""
        if names := [names] if isinstance(names, str) else [part for name in names for part in name.split(",")]:
            known = self.stated or Ends({}, {})
            self.stated = self.ends_for({plain(name): known.outputs.get(name, name) for name in names}, known.inputs)

    def check_edge(self, nodes: dict[str, Any], edge: str) -> None:
        name, colon, port = edge.partition(":")
        if name not in nodes or (colon and not (port.isascii() and port.isdigit())):
            raise self.no_such_node(edge)
        if (types := output_types(nodes[name])) is not None and port_of(edge) >= len(types):
            raise EdgemeterError(self.name, f"{name} has no output {port_of(edge)}", "Name a node that gives a value")

    def no_such_node(self, name: str) -> EdgemeterError:
        from difflib import get_close_matches

        close = get_close_matches(name, [node.name for node in self.graph_def.node[:20_000]])
        fix = (
            f"Did you mean {some(close)}? `edgemeter graph list MODEL` shows all"
            if close
            else "See `edgemeter graph list MODEL`"
        )
        return EdgemeterError(self.name, f"no node is called {name!r}", fix)

    def collection(self, key: str) -> list[Any]:
        held = self.meta.collection_def.get(key)
        kind = None if held is None else held.WhichOneof("kind")
        return list(getattr(held, kind).value) if kind else []

    def variables(self, key: str = VARIABLES) -> list[str]:
        """Those that a collection lists."""
        kind = need("tensorflow.core.framework.variable_pb2", self.name).VariableDef
        return [each.variable_name for each in self._messages(key, kind)]

    def savers(self) -> list[Any]:
        own = [self.meta.saver_def] if self.meta.saver_def.restore_op_name else []
        return self._messages(SAVERS, type(self.meta.saver_def)) or own

    def _messages(self, key: str, kind: Any) -> list[Any]:
        from google.protobuf.message import DecodeError

        try:
            return [kind.FromString(each) for each in self.collection(key) if isinstance(each, bytes)]
        except DecodeError as error:
            raise EdgemeterError(self.name, f"its list of {key} is damaged", "Export it again") from error

    def initializers(self) -> list[str]:
        """The nodes that a loader runs once, after the variables are restored."""
        signature = self.meta.signature_def.get("__saved_model_init_op")
        names = [info.name for info in signature.outputs.values()] if signature else []
        for key in ("saved_model_main_op", "legacy_init_op", TABLE_INITIALIZERS):
            names = names or [name for name in self.collection(key) if isinstance(name, str)]
        nodes = nodes_by_name(self.graph_def)
        if not names and INITIALIZER in nodes:
            return [INITIALIZER]
        loose = [name for name, node in nodes.items() if _fills_table(nodes, node)]
        return [name for name in map(producer, names) if name in nodes] or loose


def _fills_table(nodes: dict[str, Any], node: Any) -> bool:
    """An import into a mutable table is its saver's."""
    if not node.op.startswith(("InitializeTable", "LookupTableImport")) or not node.input:
        return False
    return producer(node.input[0]) in nodes and nodes[producer(node.input[0])].op.startswith("HashTable")


def open_document(
    source: Source, checkpoint: StrPath | None = None, signature: str | None = None, shapes: InputShapes | None = None
) -> Document:
    """`shapes` are for a Keras model, which is traced."""
    if source.format is KERAS:
        return _from_keras(source, shapes or {})
    if source.format is not TENSORFLOW:
        fix = "Give a GraphDef, a MetaGraph, a SavedModel or a Keras model"
        raise EdgemeterError(source.name, f"this is {source.format.title}, not TensorFlow", fix)
    parsed = _parsed(source)
    document = Document(source, parsed.kind, parsed.meta, parsed.gradients, parsed.items)
    if chosen := choose_signature(source.name, parsed.meta, signature, source.notes):
        document.stated, document.signature = signature_ends(parsed.meta.signature_def[chosen]), chosen
    if checkpoint is not None:
        document.checkpoint = _checkpoint_at(os.fspath(checkpoint))
    elif parsed.kind in ("SavedModel", "MetaGraph") and source.path:
        beside = os.path.join(os.path.dirname(source.path), "variables", "variables")
        prefix = beside if parsed.kind == "SavedModel" else checkpoint_prefix(source.path)
        whole = os.path.isfile(f"{prefix}.index") or (prefix != source.path and os.path.isfile(prefix))
        document.checkpoint = prefix if whole else None
    if document.checkpoint and (checkpoint is not None or source.path in source.files):
        source.files += checkpoint_files(document.checkpoint)
    return document


def _parsed(source: Source) -> Parsed:
    if source.held is not None:
        meta = new_meta(source.name)
        bare = type(source.held).__name__ == "GraphDef"
        (meta.graph_def if bare else meta).CopyFrom(source.held)
        return Parsed("GraphDef" if bare else "MetaGraph", meta)
    with open_input(source.path) as file, reading(source.name, TENSORFLOW):
        return parse(source.name, file.read(), may_be_empty=True)


def _checkpoint_at(path: str) -> str:
    folder = (
        path
        if os.path.isdir(path)
        else ((os.path.dirname(path) or ".") if os.path.basename(path) == "checkpoint" else "")
    )
    prefix = latest_checkpoint(folder) if os.path.isdir(folder) else checkpoint_prefix(path)
    if prefix is None or not (os.path.isfile(f"{prefix}.index") or os.path.isfile(prefix)):
        raise EdgemeterError(path, "no one checkpoint is here", "Give its prefix, such as train/model.ckpt-1000")
    return os.path.abspath(prefix)


def _from_keras(source: Source, shapes: InputShapes) -> Document:
    """By way of a SavedModel of one call, so that all that follows has one road."""
    from edgemeter.formats.tensorflow.keras_reader import layers_of, load_keras, trace

    tf = need("tensorflow", source.name)
    model = load_keras(source.path) if source.held is None else source.held
    if stateful := [layer.name for layer in layers_of(model) if getattr(layer, "stateful", False)]:
        cause = f"the layer {some(stateful, 3)} is stateful, and a converted or frozen model would not keep its state"
        raise EdgemeterError(source.name, cause, "Rebuild it with `initial_state` as an input, and `return_state=True`")
    traced, ends = trace(source.name, model, shapes, source.notes)
    with quietly():
        module = tf.Module()
        module.held = list(traced.variables)

        def call(*inputs: Any) -> dict[str, Any]:
            return dict(zip(ends.outputs, tf.nest.flatten(traced(*inputs)), strict=True))

        serving = tf.function(call, input_signature=traced.structured_input_signature[0], autograph=False)
        tf.saved_model.save(module, source.scratch("keras"), signatures=serving)
    saved = Source(source.name, TENSORFLOW, source.scratch("keras/saved_model.pb"))
    document = open_document(saved)
    assert document.stated
    inputs, outputs = document.stated  # a signature has no order, so the model's is put back
    by_name = {re.sub(r"\W", "_", key).lower(): edge for key, edge in inputs.items()}
    named = {key: inputs.get(key) or by_name[re.sub(r"\W", "_", key).lower()] for key in ends.inputs}
    return replace(document, source=source, stated=Ends(named, {key: outputs[key] for key in ends.outputs}))


def check_structure(document: Document) -> None:
    """Names are unique, and every edge comes from somewhere."""
    counts = Counter(node.name for node in document.graph_def.node)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise EdgemeterError(document.name, f"several nodes are called {some(twice)}", "Give each node its own name")
    for node in document.graph_def.node:
        for edge in node.input:
            port = edge.partition(":")[2] or "0"
            if producer(edge) not in counts or not (port.isascii() and port.isdigit()):
                cause = f"{node.name} has the dangling input {edge!r}"
                raise EdgemeterError(document.name, cause, "Rewire that input, or remove the node too")


def kind_for(document: Document, path: StrPath) -> str:
    """A wrapper is kept, unless the name asks for a MetaGraph."""
    if ".meta" in os.path.basename(path).lower() and not document.items:
        return "MetaGraph"
    return document.kind if document.kind in ("GraphItem", "QuantizedGraph") else "GraphDef"


def as_message(document: Document, kind: str) -> Any:
    if kind == "GraphItem":
        return wrap_graph_item(document.meta, document.gradients)
    if kind == "QuantizedGraph":
        return message_type(kind)(graph=document.graph_def, items=document.items)
    return document.meta if kind == "MetaGraph" else document.graph_def


def encode(document: Document, kind: str, path: StrPath = "") -> bytes:
    """As text where the ending of `path` says so."""
    from google.protobuf import text_format
    from google.protobuf.message import EncodeError

    message = as_message(document, kind)
    try:
        data = bytes(message.SerializeToString(deterministic=True))
    except EncodeError:
        data = None
    if data is None or len(data) > MAX_PROTOBUF_BYTES:
        raise EdgemeterError(document.name, "the result is past protobuf's limit of 2 GB", "Keep it as a SavedModel")
    return str(text_format.MessageToString(message)).encode() if str(path).lower().endswith(_TEXT_ENDINGS) else data
