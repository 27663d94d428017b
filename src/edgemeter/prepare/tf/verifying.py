"""Running a rewritten graph beside what its original gave."""

from collections.abc import Mapping
from typing import NamedTuple

from edgemeter.formats.tensorflow.ends import Ends
from edgemeter.formats.tensorflow.files import parse
from edgemeter.prepare.checking import Array, Reference, broken, compare, unchecked, unloadable
from edgemeter.prepare.outputs import write_result
from edgemeter.prepare.samples import Feeding
from edgemeter.prepare.tf.document import Document, check_structure, encode
from edgemeter.prepare.tf.feeds import describe_ends, reference_of
from edgemeter.prepare.tf.freezing import freeze
from edgemeter.prepare.tf.session import Loaded
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Check, Preparation


class Subject(NamedTuple):
    """A graph that is about to be rewritten."""

    document: Document
    ends: Ends
    reference: Reference
    variables: Mapping[str, Array]


def take_subject(document: Document, feeding: Feeding, *, keep_variables: bool = False) -> Subject:
    """A model with a checkpoint is frozen first, since one graph file can't hold that."""
    if document.kind == "SavedModel" or (document.checkpoint and not keep_variables):
        document.source.notes.append("it was frozen first")
        frozen, reference = freeze(document, feeding)
        return Subject(frozen, frozen.ends(), reference, {})
    check_structure(document)
    try:
        ends = document.ends()
    except EdgemeterError as error:
        return Subject(document, Ends({}, {}), Reference(document.name, [], obstacle=error.cause, loads=False), {})
    try:
        with Loaded(document, ends) as loaded:
            variables = loaded.read(loaded.variables)
            return Subject(document, ends, reference_of(loaded, feeding), variables)
    except RunError as error:
        return Subject(document, ends, unloadable(document.name, list(ends.outputs), error), {})


def check_graph(
    reference: Reference,
    result: Document,
    kind: str,
    ends: Ends,
    tolerance: float,
    variables: Mapping[str, Array] | None = None,
    *,
    initialize: bool = True,
) -> Check:
    """What is run is `result` as it reads back from a file of that kind. `ends` are in the reference's order."""
    warnings = result.source.warnings
    if not reference.loads:
        return unchecked(reference.obstacle or "", tolerance, warnings)
    parsed = parse(result.name, encode(result, kind))
    written = Document(result.source, parsed.kind, parsed.meta, parsed.gradients, parsed.items, result.checkpoint)
    try:
        with Loaded(written, ends, variables, initialize=initialize) as loaded:
            if loaded.obstacle:
                raise loaded.obstacle
            return compare(reference, loaded, "tensorflow", tolerance, warnings)
    except RunError as error:
        raise broken(reference, error) from error


def write_graph(
    result: Document,
    ends: Ends,
    kind: str,
    output: StrPath,
    check: Check,
    more: Mapping[StrPath, bytes] | None = None,
) -> Preparation:
    files, initializer = {output: encode(result, kind, output), **(more or {})}, next(iter(result.initializers()), None)
    return write_result(result.source, files, kind, check, *describe_ends(result, ends), initializer=initializer)
