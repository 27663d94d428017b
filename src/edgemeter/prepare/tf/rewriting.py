"""`graph rewrite`: its steps, the user's preprocessor, and the check of an edit that may move the graph's ends."""

import json
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from edgemeter.formats.extras import quietly
from edgemeter.formats.tensorflow.ends import Ends, producer
from edgemeter.formats.tensorflow.messages import SAVERS, VARIABLES
from edgemeter.prepare.checking import EXACT, Reference, unchecked
from edgemeter.prepare.samples import Feeding
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.document import Document, check_structure
from edgemeter.prepare.tf.editing import Editor
from edgemeter.prepare.tf.feeds import reference_of
from edgemeter.prepare.tf.plugins import is_plugin
from edgemeter.prepare.tf.session import Loaded
from edgemeter.prepare.tf.verifying import check_graph, take_subject
from edgemeter.records.errors import EdgemeterError, RunError, UsageError, brief, some
from edgemeter.records.files import StrPath, open_input, write_error
from edgemeter.records.results.preparation import Check

Edit = Callable[[Editor], object]

_FORMS = {
    "replace": "NODE=OP[,KEY=VALUE...]",
    "collapse": "SCOPE=OP[,name=NAME][,KEY=VALUE...]",
    "rewire": "OLD=NEW",
    "bypass": "NODE",
    "remove": "NAME",
}


def plan(steps: Sequence[tuple[str, str]], preprocess: Edit | StrPath | None) -> Edit:
    """Checks the steps' spelling, and loads the preprocessor."""
    edits = [_step(kind, text) for kind, text in steps]
    if preprocess is not None:
        edits.append(preprocess if callable(preprocess) else _from_file(os.fspath(preprocess)))
    return lambda graph: [edit(graph) for edit in edits]


def _step(kind: str, text: str) -> Edit:
    name, _, rest = text.partition("=")
    op, *pairs = re.split(r",(?=\w+=)", rest)
    if kind not in _FORMS or not name or bool(rest) != ("=" in _FORMS[kind]) or (pairs and kind == "rewire"):
        raise UsageError(
            f"--{kind}", f"{text!r} is not {_FORMS.get(kind, 'a step')}", "See `edgemeter graph rewrite --help`"
        )
    attrs = {key: _literal(value) for key, _, value in (pair.partition("=") for pair in pairs)}
    if kind == "collapse":
        new_name = attrs.pop("name", None)
        return lambda graph: graph.collapse(name, op, new_name and str(new_name), **attrs)
    return lambda graph: getattr(graph, kind)(name, *([op] if op else []), **attrs)


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _from_file(path: str) -> Edit:
    """The one place where edgemeter runs a user's code, and only because the user named it."""

    def guarded(work: Callable[[], Any]) -> Any:
        sys.path.insert(0, folder := os.path.dirname(os.path.abspath(path)))
        try:
            with redirect_stdout(sys.stderr):  # standard output is kept for results
                return work()
        except EdgemeterError:
            raise
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            cause = f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {brief(error, 160)}"
            ported = getattr(error, "name", None) in ("graphsurgeon", "uff")
            raise EdgemeterError(
                path, cause, "Port it as docs/graphs.md shows" if ported else "Mend that line"
            ) from error
        finally:
            sys.path.remove(folder)

    open_input(path).close()
    function = guarded(lambda: runpy.run_path(path)).get("preprocess")
    if not callable(function):
        raise EdgemeterError(path, "it defines no function `preprocess`", "Add `def preprocess(graph):`")
    return lambda graph: guarded(lambda: function(graph))


def editable(document: Document, feeding: Feeding, outputs: Sequence[str], *, keep_variables: bool) -> Document:
    """Frozen first, and checked, if its variables can't stay."""
    if document.kind != "SavedModel" and (keep_variables or not document.checkpoint):
        return document
    known = edges.nodes_by_name(document.graph_def)
    document.choose_outputs(outputs if all(producer(name) in known for name in outputs) else ())
    frozen, ends, reference, _ = take_subject(document, feeding)
    check_graph(reference, frozen, "GraphDef", ends, EXACT)
    return frozen


def tidy(document: Document) -> None:
    """Refuses dangling inputs, and drops what the wrapper says of nodes that are gone."""
    check_structure(document)
    nodes, meta = edges.nodes_by_name(document.graph_def), document.meta
    for node in document.graph_def.node:
        for edge in (edge for edge in node.input if edge[0] != "^" and edges.port_of(edge)):
            document.check_edge(nodes, edge)
    document.items = [item for item in document.items if item.name in nodes and nodes[item.name].op == "Placeholder"]

    def present(tensors: str) -> bool:
        return all(producer(edge) in nodes for edge in tensors.split(";"))

    document.gradients = {key: value for key, value in document.gradients.items() if present(f"{key};{value}")}
    if document.stated and not all(map(present, document.stated.outputs.values())):
        document.stated = None
    elif document.stated:
        document.stated = Ends({k: e for k, e in document.stated.inputs.items() if present(e)}, document.stated.outputs)
    for key, signature in list(meta.signature_def.items()):
        if not all(present(info.name) for info in (*signature.inputs.values(), *signature.outputs.values())):
            del meta.signature_def[key]
    if not present(meta.saver_def.restore_op_name):
        meta.ClearField("saver_def")
    for key, held in meta.collection_def.items():
        if held.WhichOneof("kind") == "node_list":
            held.node_list.value[:] = list(filter(present, held.node_list.value))
        elif held.WhichOneof("kind") == "bytes_list" and (key.endswith(VARIABLES) or key == SAVERS):
            names = [saver.restore_op_name for saver in document.savers()] if key == SAVERS else document.variables(key)
            held.bytes_list.value[:] = [
                x for x, name in zip(held.bytes_list.value, names, strict=True) if present(name)
            ]


def check_edit(
    original: Document, result: Document, kind: str, feeding: Feeding, tolerance: float
) -> tuple[Ends, Check]:
    """Outputs are paired by name. A new input is fed what the original computes at that place."""
    warnings, nodes = original.source.warnings, edges.nodes_by_name(original.graph_def)
    try:
        ends, before = result.ends(), original.ends()
    except EdgemeterError as error:
        return Ends({}, {}), unchecked(error.cause, tolerance, warnings)
    if plugins := [node.op for node in result.graph_def.node if is_plugin(result.graph_def, node)]:
        return ends, unchecked(
            f"TensorFlow cannot run the plugin {some(list(dict.fromkeys(plugins)))}", tolerance, warnings
        )
    pairs = {key: before.outputs.get(key, edge) for key, edge in ends.outputs.items()}
    pairs = {key: edge for key, edge in pairs.items() if producer(edge) in nodes}
    if len(pairs) < len(ends.outputs) == len(before.outputs):
        pairs = dict(zip(ends.outputs, before.outputs.values(), strict=True))
    if not pairs or (strange := [edge for edge in ends.inputs.values() if producer(edge) not in nodes]):
        return ends, unchecked(
            f"the original has no {'input ' + strange[0] if pairs else 'output of that name'}", tolerance, warnings
        )
    wanted = pairs | {f"^{key}": edge for key, edge in ends.inputs.items()}
    try:
        with Loaded(original, original.ends_for(wanted, before.inputs)) as loaded:
            variables, ran = loaded.read(loaded.variables), reference_of(loaded, feeding)
    except RunError as error:
        return ends, unchecked(f"the original did not load ({error.cause})", tolerance, warnings)
    samples, results = ([each[part] for each in ran.results] for part in (slice(len(pairs), None), slice(len(pairs))))
    reference = Reference(original.name, list(pairs), samples, results, ran.obstacle, ran.loads)
    compared = Ends(ends.inputs, {key: ends.outputs[key] for key in pairs})
    return ends, check_graph(reference, result, kind, compared, tolerance, variables)


def event_file(document: Document, folder: StrPath) -> dict[StrPath, bytes]:
    """The graph as TensorBoard reads it."""
    tf, scratch = edges.tensorflow(), document.source.scratch("events")
    with quietly(), tf.io.TFRecordWriter(scratch) as writer:
        for fields in ({"file_version": "brain.Event:2"}, {"graph_def": document.graph_def.SerializeToString()}):
            writer.write(tf.compat.v1.Event(**fields).SerializeToString())
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    return {os.path.join(folder, "events.out.tfevents.0.edgemeter"): Path(scratch).read_bytes()}
