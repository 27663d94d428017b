"""A Document in a TensorFlow session, with its variables restored and its tables filled."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from edgemeter.formats.extras import quietly
from edgemeter.formats.reading import reading
from edgemeter.formats.tensorflow import TENSORFLOW
from edgemeter.formats.tensorflow.checkpoints import checkpoint_files
from edgemeter.formats.tensorflow.ends import VARIABLES, Ends, data_inputs, producer
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.tf.codebooks import with_constants
from edgemeter.prepare.tf.document import Document
from edgemeter.prepare.tf.edges import (
    all_nodes,
    copied,
    nodes_by_name,
    op_def,
    origin,
    pruned,
    tensor_name,
    tensorflow,
    upstream,
)
from edgemeter.records.errors import EdgemeterError, RunError, brief, some
from edgemeter.records.files import open_input, refuse_stand_in

TIMEOUT_S = 120

# A graph is a program. These ops reach files, the network or the process, and are never run.
_FORBIDDEN = re.compile(
    r"(Write|Read)File|Save\w*|MergeV2Checkpoints|\w*PyFunc\w*|\w*Rpc\w*|Debug(?!Gradient)\w+|Abort|\w*Summary\w*Writer"
    r"|\w*Dataset\w*|\w*Reader\w*|MatchingFiles|ImmutableConst|GenerateVocabRemapping|LoadAndRemapMatrix|Collective\w+"
)


@contextmanager
def running(subject: str) -> Iterator[None]:
    """TensorFlow is kept quiet, and its failures become RunErrors."""
    tf = tensorflow()
    try:
        with quietly():
            yield
    except (tf.errors.OpError, ValueError, TypeError, LookupError, RuntimeError, MemoryError) as error:
        text = re.sub(
            r"(?s)Detected at node.*?\nNode: |Graph execution error:|Original stack trace.*", "", _text(error)
        )
        text = re.sub(r" in binary running on .*|\[\[.*", "", brief(text, 2000))
        raise RunError(subject, f"TensorFlow: {brief(text, 240)}", "Check the inputs and their shapes") from error


def _text(error: Exception) -> str:
    return str(getattr(error, "message", None) or error)


def start_session(subject: str, graph_def: Any, cpus: int = 0) -> Any:
    """With `cpus`, nodes stay on their devices and the graph is run as it stands. It may alter `graph_def`."""
    tf, functions = tensorflow(), {function.signature.name for function in graph_def.library.function}
    ops = dict.fromkeys(node.op for node in all_nodes(graph_def) if node.op not in functions)
    if unknown := [op for op in ops if op_def(op) is None]:
        raise RunError(subject, f"TensorFlow {tf.__version__} has no op {some(unknown)}", "Use a runtime that has it")
    for node in all_nodes(graph_def):
        prints = node.op == "PrintV2" and "output_stream" in node.attr and b"://" in node.attr["output_stream"].s
        if prints or (_FORBIDDEN.fullmatch(node.op) and node.op not in functions):
            cause = f"{node.name} is a {node.op}, which reaches outside the graph and is never run"
            raise RunError(
                subject, cause, "Cut it off with `edgemeter graph rewrite MODEL --replace NODE=Placeholder -o FILE`"
            )
        node.device = node.device if cpus else ""
    settings = tf.compat.v1.ConfigProto(device_count={"GPU": 0, "CPU": cpus or 1}, allow_soft_placement=not cpus)
    settings.operation_timeout_in_ms = TIMEOUT_S * 1000
    if cpus:
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with running(subject), tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
        session = tf.compat.v1.Session(graph=graph, config=settings)
        session.run(tf.no_op())  # nodes are given their kernels at the first run
        return session


class Loaded:
    """Call it with a value for each input. If only its state could be loaded, `obstacle` says why."""

    def __init__(
        self, document: Document, ends: Ends, values: Mapping[str, Array] | None = None, *, initialize: bool = True
    ) -> None:
        """`values` are those of variables, by name, and take the place of the checkpoint."""
        self.document, self.ends, self.name = document, ends, document.name
        self.obstacle: RunError | None = None
        self.fixed: dict[str, Any] = {}  # fed at every call
        with reading(self.name, TENSORFLOW):
            graph_def = _cut(with_constants(document.graph_def, document.items), ends.inputs.values())
        self.nodes = nodes = nodes_by_name(graph_def)
        self.needed = upstream(nodes, ends.outputs.values(), {producer(edge) for edge in ends.inputs.values()})
        self.variables = [name for name in nodes if name in self.needed and nodes[name].op in VARIABLES]
        tables = [name for name in self.needed if "HashTable" in nodes[name].op]
        self._restorer = _restorer(document, nodes)
        unset = (
            []
            if document.checkpoint and values is None
            else [name for name in self.variables if name not in (values or ())]
        )
        first = [f"{name}/Assign" for name in unset if f"{name}/Assign" in nodes]
        initializers = document.initializers() if initialize else []
        state = [*self.variables, *tables, *(self._restorer or ()), *first, *initializers]
        try:
            self.session = start_session(
                self.name, pruned(graph_def, [*state, *ends.outputs.values(), *ends.inputs.values()])
            )
        except RunError as error:
            self.session, self.obstacle = start_session(self.name, pruned(graph_def, state)), error
        if values is None or tables:
            self._restore(tables)
        with running(self.name):
            for name in first:
                self.session.run(name)
            self.assign(values or {})
            self.session.run(
                initializers, self._vocabularies(pruned(graph_def, [*initializers, *ends.outputs.values()]))
            )
        if first:
            document.source.warnings.append("there is no checkpoint, so variables took their initial values")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.session.close()

    def __call__(self, sample: Sequence[Array | None]) -> Sample:
        if self.obstacle:
            raise self.obstacle
        pairs = zip(self.ends.inputs.values(), sample, strict=True)
        feeds = {tensor_name(edge): value for edge, value in pairs if value is not None} | self.fixed
        with running(self.name):
            return as_arrays(self.session.run(list(map(tensor_name, self.ends.outputs.values())), feeds))

    def tensor(self, edge: str) -> Any:
        return self.session.graph.get_tensor_by_name(tensor_name(edge))

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        """The values of variables."""
        raw = tensorflow().raw_ops
        with running(self.name), self.session.graph.as_default():
            reads = {
                name: raw.ReadVariableOp(resource=self.tensor(name), dtype=self.nodes[name].attr["dtype"].type)
                if self.nodes[name].op == "VarHandleOp"
                else self.tensor(name)
                for name in names
            }
            return dict(zip(reads, as_arrays(self.session.run(list(reads.values()))), strict=True))

    def assign(self, values: Mapping[str, Any]) -> None:
        tf, steps, feeds = tensorflow(), [], {}
        with running(self.name), self.session.graph.as_default():
            for name in filter(values.__contains__, self.variables):
                value = tf.compat.v1.placeholder(self.nodes[name].attr["dtype"].type)
                feeds[value] = values[name]
                if self.nodes[name].op == "VarHandleOp":
                    steps.append(tf.raw_ops.AssignVariableOp(resource=self.tensor(name), value=value))
                else:
                    steps.append(tf.raw_ops.Assign(ref=self.tensor(name), value=value, validate_shape=False).op)
            self.session.run(steps, feeds)

    def table(self, name: str) -> tuple[Array, Array]:
        """Its keys and values."""
        raw, attr, handle = tensorflow().raw_ops, self.nodes[name].attr, self.tensor(name)
        export = raw.LookupTableExportV2 if handle.dtype.name == "resource" else raw.LookupTableExport
        with running(self.name), self.session.graph.as_default():
            both = export(table_handle=handle, Tkeys=attr["key_dtype"].type, Tvalues=attr["value_dtype"].type)
            marks = [self.tensor(edge) for edge in data_inputs(self.nodes[name])]
            keys, values, *free = as_arrays(self.session.run([*both, *marks]))
        if not free:
            return keys, values
        # A dense table gives all its buckets, flattened. Its inputs are the keys that mark the free ones.
        used = np.all([(keys != mark.ravel()).any(1) for mark in free], 0)
        value_shape = [dim.size for dim in attr["value_shape"].shape.dim] if "value_shape" in attr else []
        return keys[used].reshape(-1, *free[0].shape), values[used].reshape(-1, *value_shape)

    def _restore(self, tables: list[str]) -> None:
        """With the graph's own saver, or else each variable by its name."""
        checkpoint = self.document.checkpoint
        if checkpoint is None:
            return
        try:
            try:
                if self._restorer:
                    with running(self.name):
                        self.session.run(self._restorer[0], {tensor_name(self._restorer[1]): checkpoint})
                    return
            except RunError:
                if self.document.kind == "SavedModel":
                    raise
            with running(self.name):
                self._restore_by_name(tensorflow().train.load_checkpoint(checkpoint), tables)
        except RunError as error:
            for path in filter(os.path.getsize, checkpoint_files(checkpoint)):
                with open_input(path) as file:
                    refuse_stand_in(path, file.read(512))
            cause = f"the checkpoint cannot be restored ({error.cause})"
            raise EdgemeterError(checkpoint, cause, "Copy all of its files again, or name the right one") from error

    def _restore_by_name(self, reader: Any, tables: list[str]) -> None:
        mutable = [name for name in tables if self.nodes[name].op.startswith("Mutable")]
        wanted = [*self.variables, *(f"{name}-keys" for name in mutable)]
        if absent := [name for name in wanted if not reader.has_tensor(name)]:
            raise ValueError(f"it lacks {some(absent)}")
        self.assign({name: reader.get_tensor(name) for name in self.variables})
        with self.session.graph.as_default():
            for name in mutable:
                keys, values = (reader.get_tensor(f"{name}-{part}") for part in ("keys", "values"))
                fill = tensorflow().raw_ops.LookupTableImportV2(
                    table_handle=self.tensor(name), keys=keys, values=values
                )
                self.session.run(fill)

    def _vocabularies(self, graph_def: Any) -> dict[str, str]:
        """The file to feed for each asset, and for each path from training."""
        meta, nodes, tf = self.document.meta, nodes_by_name(graph_def), tensorflow()
        assets = list(meta.asset_file_def)
        for packed in self.document.collection("saved_model_assets"):
            assets.append(type(meta)().asset_file_def.add().FromString(packed.value))
        paths = {producer(each.tensor_info.name): os.path.basename(each.filename) for each in assets}
        readers = [node for node in all_nodes(graph_def) if node.op.startswith("InitializeTableFromTextFile")]
        for node in graph_def.node:
            if (
                node.op.startswith("InitializeTableFromTextFile")
                and (held := origin(nodes, node.input[1])).op == "Const"
            ):
                paths.setdefault(held.name, os.fsdecode(tf.make_ndarray(held.attr["value"].tensor).item()))
        for node in all_nodes(graph_def) if readers else ():
            texts = node.attr["value"].tensor.string_val if node.op == "Const" and node.name not in paths else []
            if len(texts) == 1 and re.match(rb"\w+://", texts[0]):
                raise EdgemeterError(self.name, f"{node.name} names a remote file", "Export it with a local vocabulary")
        found = {f"{name}:0": self._vocabulary(path, bool(readers)) for name, path in paths.items() if name in nodes}
        self.fixed |= {name: path for name, path in found.items() if producer(name) in self.needed}
        return found

    def _vocabulary(self, path: str, required: bool) -> str:
        source, last = self.document.source, re.split(r"[\\/]", path)[-1]
        homes = [os.path.dirname(each) for each in (source.path, self.document.checkpoint or "") if each]
        places = [os.path.join(home, *folder, last) for home in homes for folder in (["assets"], [])]
        found = next(filter(os.path.isfile, places if self.document.kind == "SavedModel" else [*places, path]), None)
        if found is None and required:
            raise EdgemeterError(self.name, f"its vocabulary file {path} is missing", "Put it beside the model")
        if found and required and found not in source.files:
            source.files += [found] if source.path in source.files else []
            source.notes.append(f"the vocabulary {last if found in places else found} was read")
        return os.path.abspath(found) if found else last


def _restorer(document: Document, nodes: Mapping[str, Any]) -> tuple[str, str] | None:
    """The node that restores a checkpoint, and the tensor that takes its prefix."""
    saver = document.meta.saver_def
    if document.checkpoint is None:
        return None
    if producer(saver.restore_op_name) in nodes and producer(saver.filename_tensor_name) in nodes:
        return producer(saver.restore_op_name), saver.filename_tensor_name
    for name in (name for name in nodes if name.endswith("/restore_all")):
        reads = [nodes[each] for each in upstream(nodes, [name]) if nodes[each].op.startswith("Restore")]
        if len({node.input[0] for node in reads}) == 1:
            return name, reads[0].input[0]
    return None


def _cut(graph_def: Any, inputs: Iterable[str]) -> Any:
    """A fed node that draws from an input pipeline gets a stand-in for it, since the pipeline is never run."""
    nodes = nodes_by_name(graph_def)
    piped = {name for name in map(producer, inputs) if nodes[name].op.startswith(("IteratorGetNext", "QueueDequeue"))}
    if not piped:
        return graph_def
    copy = copied(graph_def)
    for node in [node for node in copy.node if node.name in piped]:
        if op_def(node.op).input_arg[0].type == (resource := tensorflow().resource.as_datatype_enum):
            node.input[0] = copy.node.add(
                name=f"{node.name}/pipeline", op="Placeholder", attr={"dtype": {"type": resource}}
            ).name
    return copy


def as_arrays(values: Iterable[Any]) -> Sample:
    return [np.array(value, object) if isinstance(value, bytes) else np.asarray(value) for value in values]
