"""Writing a rewritten model, never over its inputs, and saying what was done."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from edgemeter.prepare.samples import Feeding
from edgemeter.prepare.sources import Source, open_source
from edgemeter.records.errors import UsageError
from edgemeter.records.files import StrPath, check_output, write_atomic
from edgemeter.records.results.inspection import Port
from edgemeter.records.results.preparation import Check, Preparation
from edgemeter.runtimes.loading import Model


def open_for(model: Model, feeding: Feeding, *outputs: StrPath | None) -> Source:
    """Refuses an output that can't be written before any long work starts."""
    source = open_source(model)
    named = [os.path.abspath(path) for path in outputs if path is not None]
    source.guarded += feeding.files()
    for path in filter(None, outputs):
        check_output(path, [*source.files, *source.guarded])
        if named.count(os.path.abspath(path)) > 1:
            raise UsageError(path, "two outputs have this name", "Give each its own")
    return source


def write_result(
    source: Source,
    files: Mapping[StrPath, bytes],
    kind: str,
    check: Check,
    inputs: Iterable[Port] = (),
    outputs: Iterable[Port] = (),
    **more: Any,
) -> Preparation:
    """Writes `files`, of which the first is the result."""
    for path in files:
        check_output(path, [*source.files, *source.guarded])  # by now with the checkpoint and the vocabularies
    for path, data in reversed(list(files.items())):
        write_atomic(path, data)
    output = next(iter(files))
    return preparation_of(
        source,
        output,
        kind,
        check,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        bytes_after=len(files[output]),
        **more,
    )


def preparation_of(source: Source, output: StrPath, kind: str, check: Check, **more: Any) -> Preparation:
    more.setdefault("bytes_before", source.size())
    notes, warnings = (tuple(dict.fromkeys(each)) for each in (source.notes, source.warnings))
    return Preparation(
        model=source.name,
        output=os.fspath(output),
        format=kind,
        check=check,
        notes=notes,
        warnings=warnings,
        **more,
    )
