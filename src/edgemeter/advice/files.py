"""An option of the advice as a file that runs."""

import math
import os
import re
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from pkgutil import resolve_name

from edgemeter.advice.search import Trial
from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import Graph
from edgemeter.prepare.converting import read_result
from edgemeter.prepare.onnx.files import load_onnx, serialized
from edgemeter.prepare.quantization import quantizing
from edgemeter.prepare.quantization.quantizer import quantizer_of
from edgemeter.prepare.running import reference_of, slots_of
from edgemeter.prepare.samples import Feeding, gather
from edgemeter.prepare.sources import Source
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import write_atomic, write_error

_NAME_LENGTH = 48  # characters, of the model's name and of the change


def check_writable(graph: Graph) -> None:
    if not FORMATS[graph.format].write_edited or not graph.path:
        cause = f"changed {graph.format} models can be predicted, but not written or measured"
        raise EdgemeterError(graph.name, cause, "Leave out -o and --verify, or give a TFLite or ONNX file")


def written(source: Source, original: Graph, trial: Trial) -> Graph:
    """In the source's scratch folder. It has been run once."""
    if trial.plan.edit is not None:
        data = resolve_name(FORMATS[original.format].write_edited or "")(original, trial.graph)
    elif original.external_files:
        data = serialized(original.name, load_onnx(original.name, original.files()[0]))
    else:
        data = Path(original.files()[0]).read_bytes()
    shapes = {tensor.name: tensor.dims for tensor in trial.graph.inputs}
    graph = read_result(source, original.format, data, shapes, original.signature)
    if trial.plan.precision:
        in_float = quantizer_of(graph).slow_when_dynamic if trial.plan.precision == "dynamic" else ()  # as predicted
        skip = list({node.source_op for node in graph.walk() if node.op.family in in_float})
        options = quantizing.QuantizeOptions(trial.plan.precision, math.inf, skip)
        graph = quantizing.quantize(source, graph, Feeding(), options).points[0].graph
    elif obstacle := reference_of(graph, gather(graph.name, slots_of(graph), Feeding(), [], 1)).obstacle:
        raise EdgemeterError(
            graph.name, obstacle.replace("the original", "it"), "Make this change in the model's source"
        )
    return replace(graph, name=" and ".join(trial.plan.words))


def save(graph: Graph, folder: Path, original: Graph) -> str:
    """Under the model's name and the change. Another file of that name stays, and this one gets a number."""
    stem = "-".join(re.findall(r"\w+(?:\.[0-9]+)?", Path(original.name).stem))[:_NAME_LENGTH]
    words = "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", graph.name.lower()))[:_NAME_LENGTH].rstrip("-.")
    data = Path(graph.files()[0]).read_bytes()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in chain([""], (f".{number}" for number in count(2))):
            path = folder / f"{stem or 'model'}-{words}{suffix}.{graph.format}"
            if not os.path.lexists(path):
                write_atomic(path, data)
                break
            if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
                break
    except OSError as error:
        raise write_error(folder, error) from error
    return str(path)
