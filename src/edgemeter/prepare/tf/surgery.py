"""Surgery on TensorFlow graphs. Each result is run beside its original before it is written."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.reading import reading
from edgemeter.formats.tensorflow import TENSORFLOW
from edgemeter.prepare import checking
from edgemeter.prepare.checking import tolerance_or
from edgemeter.prepare.outputs import open_for
from edgemeter.prepare.samples import Data, Feeding
from edgemeter.prepare.skipping import matcher
from edgemeter.prepare.tf import codebooks, merging, obfuscating, rewriting
from edgemeter.prepare.tf.document import encode, kind_for, open_document
from edgemeter.prepare.tf.editing import Editor
from edgemeter.prepare.tf.verifying import Subject, check_graph, take_subject, write_graph
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Preparation
from edgemeter.runtimes.loading import Model


class CheckArguments(TypedDict, total=False):
    """What a result is checked on, and how closely. Each is None by default."""

    input_shapes: InputShapes | None
    inputs: Mapping[str, Any] | None
    data: Data | None
    pixels: str | None
    tolerance: float | None


def _checking(given: CheckArguments, usual_tolerance: float = checking.EXACT) -> tuple[float, Feeding]:
    feeding = Feeding(
        given.get("data"), given.get("inputs") or {}, given.get("input_shapes") or {}, given.get("pixels")
    )
    return tolerance_or(given.get("tolerance"), usual_tolerance), feeding


def _subject(
    model: Model,
    feeding: Feeding,
    paths: Sequence[StrPath | None],
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    outputs: Sequence[str] = (),
) -> Subject:
    document = open_document(open_for(model, feeding, *paths), checkpoint, signature, feeding.shapes)
    document.choose_outputs(outputs)
    return take_subject(document, feeding, keep_variables=kind_for(document, paths[0] or "") == "MetaGraph")


@collector_paused()
def merge(
    parts: Sequence[Model],
    output: StrPath,
    *,
    keep_devices: bool = False,
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """Join a graph's partitions over their sends and receives."""
    allowed, feeding = _checking(arguments)
    if not parts or isinstance(parts, str | os.PathLike):
        raise UsageError("merge", "no partitions are given", "Give a list of them")
    documents = [open_document(open_for(part, feeding, output)) for part in parts]
    documents[0].source.files += [path for document in documents[1:] for path in document.source.files]
    with reading(documents[0].name, TENSORFLOW):
        merged = merging.merge(documents, keep_devices=keep_devices)
    _, ends, reference, _ = take_subject(merged, feeding)
    if not reference.obstacle:  # so far the merged graph has only shown which inputs it takes
        reference = merging.reference_from_parts(documents, ends, reference.samples)
    kind = kind_for(merged, output)
    return write_graph(merged, ends, kind, output, check_graph(reference, merged, kind, ends, allowed))


@collector_paused()
def obfuscate(
    model: Model,
    output: StrPath,
    mapping: StrPath,
    *,
    keep: Sequence[str] | Mapping[str, str] = (),
    outputs: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """Rename all but the inputs, the outputs and the initializer. Each of `keep` is NAME or OLD:NEW."""
    allowed, feeding = _checking(arguments)
    document, ends, reference, variables = _subject(model, feeding, (output, mapping), checkpoint, signature, outputs)
    source = document.source
    kind = kind_for(document, output)
    with reading(source.name, TENSORFLOW):
        names = obfuscating.Renamer(document, obfuscating.interface(document, ends) | obfuscating.parse_keeps(keep))
        result = obfuscating.obfuscate(document, ends, names)
    if not ends.outputs:
        source.warnings.append("no inputs or outputs were found, so all was renamed; name them with --keep")
    if left := obfuscating.leaks(result, names):
        source.warnings.append(f"{some(left)} remains as text that the graph computes with")
    if variables:
        source.warnings.append(
            "its variables were renamed, so older checkpoints need their keys renamed by the mapping"
        )
    assert result.stated
    check = check_graph(
        reference, result, kind, result.stated, allowed, {names.node(k): v for k, v in variables.items()}
    )
    lines = "".join(f"{old}:{new}\n" for old, new in names.mapping().items())
    return write_graph(result, result.stated, kind, output, check, {mapping: lines.encode()})


def rewrite(
    model: Model,
    output: StrPath,
    preprocess: Callable[[Editor], object] | StrPath | None = None,
    *,
    steps: Sequence[tuple[str, str]] = (),
    outputs: Sequence[str] = (),
    text: StrPath | None = None,
    tensorboard: StrPath | None = None,
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """Edit a graph: by `steps` such as ("remove", "NAME"), then by `preprocess`, and then prune it to `outputs`.

    `preprocess` is a function of an Editor, or a Python file that defines one under that name, and is run.
    """
    allowed, feeding = _checking(arguments)
    source = open_for(model, feeding, output, text)
    if isinstance(preprocess, str | os.PathLike):
        source.guarded.append(preprocess)
    edit = rewriting.plan(steps, preprocess)
    original = open_document(source, checkpoint, signature, feeding.shapes)
    original = rewriting.editable(original, feeding, outputs, keep_variables=kind_for(original, output) == "MetaGraph")
    result = original.copy()
    kind = kind_for(original, output)
    edit(Editor(result))
    if outputs:
        Editor(result).prune(*outputs)
    rewriting.tidy(result)
    ends, check = rewriting.check_edit(original, result, kind, feeding, allowed)
    more = {} if text is None else {text: encode(result, kind, ".pbtxt")}
    if tensorboard is not None:
        more |= rewriting.event_file(result, tensorboard)
    return write_graph(result, ends, kind, output, check, more)


def quantize(
    model: Model,
    output: StrPath,
    *,
    skip: Sequence[str] = (),
    outputs: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """Write a QuantizedGraph, pruned to `outputs` if they are given. Each of `skip` is a name, a scope or a glob."""
    allowed, feeding = _checking(arguments, checking.EIGHT_BITS)
    document, ends, reference, variables = _subject(model, feeding, [output], checkpoint, signature, outputs)
    if document.items:
        raise EdgemeterError(
            document.name, "it is quantized already", "Run `edgemeter graph dequantize MODEL -o FILE` first"
        )
    result = document.copy()
    skip = [skip] if isinstance(skip, str) else skip
    meets = matcher(skip)
    if unmet := sorted(set(skip).difference(*(meets(node.name) for node in result.graph_def.node))):
        raise result.no_such_node(unmet[0])
    if outputs:
        Editor(result).prune()
    with reading(document.name, TENSORFLOW):
        result.items = codebooks.take_items(result.graph_def, lambda name: bool(meets(name)))
    document.source.notes.append(codebooks.summary(result.items))
    check = check_graph(reference, result, "QuantizedGraph", ends, allowed, variables)
    return write_graph(result, ends, "QuantizedGraph", output, check)


def dequantize(
    model: Model,
    output: StrPath,
    *,
    outputs: Sequence[str] = (),
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """Write a QuantizedGraph as a GraphDef, with its items as constants."""
    allowed, feeding = _checking(arguments)
    document, ends, reference, variables = _subject(model, feeding, [output], outputs=outputs)
    result = replace(document.copy(), kind="GraphDef", items=[])
    if not document.items:
        document.source.notes.append("it holds no quantized items")
    else:
        result.graph_def.CopyFrom(codebooks.with_constants(document.graph_def, document.items))
    if outputs:
        Editor(result).prune()
    kind = kind_for(result, output)
    return write_graph(result, ends, kind, output, check_graph(reference, result, kind, ends, allowed, variables))


def fake_quantize(
    model: Model,
    output: StrPath,
    *,
    bits: int = 8,
    outputs: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    **arguments: Unpack[CheckArguments],
) -> Preparation:
    """TensorFlow's quantize-training rewrite, which rounds the inputs of each Conv2D and MatMul to `bits`."""
    from edgemeter.prepare.tf.fake_quantizing import fake_quantized

    if not 2 <= bits <= 16:
        raise UsageError("--bits", f"{bits} is out of range", "Use 2 to 16")
    allowed, feeding = _checking(arguments, checking.EIGHT_BITS)
    document, ends, reference, variables = _subject(model, feeding, [output], checkpoint, signature, outputs)
    result = fake_quantized(document, bits)
    kind = kind_for(result, output)
    return write_graph(result, ends, kind, output, check_graph(reference, result, kind, ends, allowed, variables))
