"""The true class of each sample, and how often a model finds it."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.samples import MAX_SAMPLES, Data, sample_files
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import StrPath, plain_lines, read_text, without_comments
from edgemeter.runtimes.inputs import as_array, read_array

Labels = StrPath | Sequence[int] | Array

_NUMBER = re.compile(r"[0-9]{1,9}([.,][0-9]*)?(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_LONGEST = 4096  # characters of a line that are read
_FORM = "Give a class number on each line, in the samples' order or after each file's name"


def labels_for(given: Labels, data: Data, count: int, graph: Graph) -> list[int]:
    """One for each of the `count` samples that were taken from `data`."""
    is_path = isinstance(given, str | os.PathLike)
    subject = os.fspath(given) if isinstance(given, str | os.PathLike) else "labels"
    if is_path and not subject.lower().endswith(".npy"):
        found = _listed(subject, data)
    else:
        array = read_array(subject) if is_path else as_array(subject, given)
        if array.dtype.kind not in "iu" or array.size != len(np.atleast_1d(array)):
            raise EdgemeterError(subject, "it is not one whole number for each sample", "Give the classes' numbers")
        found = array.ravel().tolist()
    if len(found) != count and not len(found) > count == MAX_SAMPLES:
        raise EdgemeterError(subject, f"it has {len(found):,} labels for {count:,} samples", _FORM)
    shape = graph.outputs[0].shape or ()
    if sum(size > 1 for size in shape) != 1:
        cause = f"its first output, of shape {list(shape)}, is not one score for each class"
        raise EdgemeterError(graph.name, cause, "Leave out --labels")
    for label in (each for each in found if not 0 <= each < max(shape)):
        raise EdgemeterError(subject, f"the model has no class {label}", f"Number them from 0 to {max(shape) - 1}")
    return found[:count]


def _row(line: str) -> tuple[str | None, int] | None:
    """A line's first text, which is a file's name, and its one whole number. A name may be a number too."""
    if delimiter := next((each for each in "\t;," if each in line), None):
        cells = [each.strip() for each in next(csv.reader([line], delimiter=delimiter)) if each.strip()]
    else:
        cells = [each.strip('"') for each in line.rsplit(None, 1)]
    numbers = [each for each in cells if _NUMBER.fullmatch(each)]
    if len(numbers) == len(cells) == 2:
        del numbers[0]
    if len(numbers) != 1 or not (label := float(numbers[0].replace(",", "."))).is_integer():
        return None
    cells.remove(numbers[0])
    return next(iter(cells), None), int(label)


def _listed(path: str, data: Data) -> list[int]:
    lines = enumerate(map(str.strip, without_comments(plain_lines(read_text(path))).split("\n")), 1)
    parsed = [(number, line, _row(line[:_LONGEST])) for number, line in lines if line.strip(",;")]
    last = next((found for _, _, found in parsed[::-1] if found), None)
    if last is None:
        raise EdgemeterError(path, "it has no class numbers", _FORM)
    has_names = last[0] is not None
    rows: list[tuple[str | None, int]] = []
    for number, line, found in parsed:
        if found and (found[0] is not None) == has_names:
            rows.append(found)
        elif len(rows) > has_names:  # above the labels stand titles, of which one may end in a number
            raise EdgemeterError(path, f"line {number}, {brief(line, 60)!r}, is not like the others", _FORM)
    if not has_names:
        return [label for _, label in rows]
    if not isinstance(data, str | os.PathLike):
        raise EdgemeterError(path, "it names files, and the samples are arrays", _FORM)
    return _by_file(path, rows, Path(data))


def _by_file(path: str, rows: Sequence[tuple[str | None, int]], folder: Path) -> list[int]:
    """A name is any end of a sample's path, and may lack its ending."""
    named: dict[tuple[str, ...], set[int]] = {}
    for name, label in rows:
        parts = PurePosixPath((name or "").replace("\\", "/")).parts
        for start in range(len(parts)):
            named.setdefault(parts[start:], set()).add(label)
    found: list[int] = []
    for file in sample_files(folder)[:MAX_SAMPLES]:
        ends = (each.parts[start:] for start in range(len(file.parts)) for each in (file, file.with_suffix("")))
        labels = next(filter(None, map(named.get, ends)), set())
        if len(labels) != 1:
            cause = f"it has {'different labels' if labels else 'no label'} for {file.name}"
            raise EdgemeterError(path, cause, "Give one for each file, with its folder where names repeat")
        found += labels
    return found


def accuracies(labelled: Sequence[tuple[int, Sample]]) -> Array:
    return np.array([float(outputs[0].argmax() == label) for label, outputs in labelled])
