"""A model, in a file or in memory, to a Graph, through the reader for its format."""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.format import HEAD_BYTES, Format, ReadOptions
from edgemeter.formats.hub import config_of, is_named
from edgemeter.formats.input_shapes import TOKENS, InputShapes, Known, dims_of
from edgemeter.formats.language import GGUF
from edgemeter.formats.nn_meter import IR
from edgemeter.formats.recognising import check_size, recognise, recognise_file, recognise_object
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import DamagedModel, Graph, PastLimit
from edgemeter.graph.verify import verify
from edgemeter.records.errors import EdgemeterError, InternalError, brief
from edgemeter.records.files import StrPath, open_input


def model_file(path: str) -> str:
    """The path itself, or a folder's model. Of several checkpoints, that is the latest."""
    if not os.path.isdir(path):
        return path
    from edgemeter.formats.archives import model_among
    from edgemeter.formats.tensorflow.checkpoints import latest_checkpoint

    latest = os.path.basename(latest_checkpoint(path) or "")
    names = [name for name in os.listdir(path) if not (latest and name.endswith(".meta")) or name == f"{latest}.meta"]
    return os.path.join(path, model_among(path, names))


def read_model(
    path: StrPath,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    known: Known | None = None,
) -> Graph:
    if is_named(path):
        return _read_named(str(path), ReadOptions(input_shapes or {}, signature))
    source = model_file(name := os.fspath(path))
    found = recognise_file(source)
    if not found.read:
        return _read_container(source, found, ReadOptions(input_shapes or {}, signature))
    with open_input(source) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if hasattr(mmap, "MADV_RANDOM"):
            data.madvise(mmap.MADV_RANDOM)  # read-ahead would pull in the weights
        graph = read_bytes(name, data, input_shapes, signature, known)
    graph.name, graph.path = name, source
    return graph


def _read_named(name: str, options: ReadOptions) -> Graph:
    """A known language model needs only its config, unless `sequence` asks for one pass as an exporter would see it."""
    shapes = options.input_shapes
    if name.startswith("hf:"):
        from edgemeter.formats.language.config import is_language_model
        from edgemeter.formats.language.reader import read_decoder

        config = config_of(name)
        if TOKENS in dims_of(shapes) or (is_language_model(config) and not shapes):
            with reading(name, GGUF, options.signature, is_whole=True):
                return read_decoder(name, config, shapes)
    from edgemeter.formats.torch.named import build

    graph = read_object(build(name, shapes, "none"), {}, options.signature)
    graph.bind = partial(_read_named, name)
    return graph


def read_bytes(
    name: str,
    data: Bytes,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    known: Known | None = None,
) -> Graph:
    found = recognise(name, data[:HEAD_BYTES])
    check_size(name, found, len(data))
    if not found.read:
        raise EdgemeterError(name, "it is an archive, which is read only from a file of its own", "Unpack it first")
    read = resolve_name(found.read)
    with reading(name, found, signature):
        try:
            graph: Graph = read(name, data, ReadOptions(input_shapes or {}, signature, known))
        except DamagedModel as error:
            if input_shapes and _is_sound(partial(read, name, data, ReadOptions({}, signature))):
                cause = f"it does not take inputs of these sizes: {brief(error, 120)}"
                raise EdgemeterError(name, cause, "Check --input-shape, and the order of its axes") from error
            raise
        if found.name not in FORMATS.builtin:
            verify(graph)
    return graph


def _is_sound(read_unsized: Callable[[], Graph]) -> bool:
    """Whether the file shows no damage when it is given no sizes. It may well ask for them."""
    try:
        with suppress(EdgemeterError):
            read_unsized()
    except DamagedModel:
        return False
    return True


def rebind(graph: Graph, input_shapes: InputShapes | None, known: Known | None = None) -> Graph:
    """The same model at other input shapes. Its file is read again only if its reader left no `bind`."""
    if graph.origin or not (graph.bind or graph.path):
        raise EdgemeterError(graph.name, "this Graph has no file to take other sizes from", "Pass the model itself")
    if graph.bind:
        with reading(graph.name, FORMATS[graph.format]):
            found = graph.bind(ReadOptions(input_shapes or {}, None, known))
    else:
        found = read_model(graph.path or "", input_shapes, graph.signature, known)
    found.name, found.path, found.external_files = graph.name, graph.path, graph.external_files
    return found if graph.path else _without_file(found)


def read_ir_named(name: str, ir: Mapping[str, Any], shapes: InputShapes, signature: str | None = None) -> Graph:
    from edgemeter.formats.nn_meter.reader import is_ir, read_ir

    if not is_ir(ir):
        raise EdgemeterError(name, "this is not nn-Meter's IR", "Give an object of nodes, each with its `attr`")
    with reading(name, IR, signature):
        return read_ir(name, ir, shapes)


def named_ir(model: Any) -> tuple[str, Mapping[str, Any]] | None:
    """The name and the IR of a dict, or of a line of JSON Lines as a dict."""
    if not isinstance(model, Mapping):
        return None
    if isinstance(inner := model.get("graph"), Mapping) and "inbounds" not in inner:
        return str(model.get("id", "(IR)")), inner
    return "(IR)", model


def read_object(model: Any, input_shapes: InputShapes, signature: str | None) -> Graph:
    """A Network, a file's bytes, an IR dict, or a framework's own object."""
    if isinstance(model, bytes):
        return _without_file(read_bytes("(bytes)", model, input_shapes, signature))
    if named := named_ir(model):
        return read_ir_named(*named, input_shapes, signature)
    name, found = recognise_object(model)
    if not found.read_object:
        return _without_file(read_bytes(name, model.SerializeToString(), input_shapes, signature))
    with reading(name, found, signature, is_whole=True):
        graph: Graph = resolve_name(found.read_object)(name, model, input_shapes)
    return graph


def _read_container(path: str, found: Format, options: ReadOptions) -> Graph:
    if found.read_path:
        with reading(path, found, options.signature, is_whole=found.needs_framework):
            graph: Graph = resolve_name(found.read_path)(path, options)
        graph.path = path
        return graph
    from edgemeter.formats.archives import read_member

    member, data = read_member(path)
    graph = _without_file(read_bytes(path, data, options.input_shapes, options.signature))
    graph.archive = path
    graph.notes.append(f"its member {member} was read")
    return graph


def _without_file(graph: Graph) -> Graph:
    """No runtime can be handed such a model, so its shapes stay as inference left them."""
    if not graph.settled:
        leave_unsettled(graph, "the model has no file of its own to run")
    graph.path, graph.settled = None, True
    return graph


def leave_unsettled(graph: Graph, obstacle: str) -> None:
    """For a model whose runtime can't be asked for its shapes. A conflict between them then stands."""
    if graph.conflict:
        raise graph.conflict
    graph.notes.append(f"some shapes could not be checked, because {obstacle}")
    graph.has_stale_shapes = all(tensor.shape is not None for node in graph.nodes for tensor in node.outputs)


@contextmanager
def reading(name: str, found: Format, signature: str | None = None, *, is_whole: bool = False) -> Iterator[None]:
    """Turns a reader's failure into our error. `is_whole` says that the model's own framework has accepted it."""
    if signature is not None and (is_whole or not found.has_signatures):
        raise EdgemeterError(name, f"{found.title} models have no signatures", "Leave out --signature")
    try:
        yield
    except PastLimit as error:
        raise EdgemeterError(name, f"{error}, which is the limit", "Split the model, or use smaller inputs") from error
    except DamagedModel as error:
        if is_whole:
            cause = f"edgemeter cannot follow this {found.title} model ({brief(error, 120)})"
            raise EdgemeterError(name, cause, "Export it to ONNX or TFLite, and give that file") from error
        cause = f"the {found.title} model is cut short or damaged ({brief(error, 120)})"
        raise EdgemeterError(name, cause, "Download or export it again") from error
    except (EdgemeterError, MemoryError, OSError):
        raise
    except RecursionError as error:
        raise EdgemeterError(name, "it is nested too deeply", "Export it with simpler control flow") from error
    except Exception as error:
        raise InternalError.of(name, error) from error
