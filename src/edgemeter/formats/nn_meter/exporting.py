"""Writing a model as nn-Meter's IR."""

import json
from typing import Any

from edgemeter.formats.nn_meter.writer import write_ir
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath, check_output, write_atomic


def to_ir(graph: Graph) -> tuple[dict[str, Any], list[str]]:
    """The IR, and warnings about what it could not hold."""
    try:
        return write_ir(graph)
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        cause = "its ops and shapes cannot be put in nn-Meter's IR"
        raise EdgemeterError(graph.name, cause, "Predict from the model itself") from error


def save_ir(graph: Graph, output: StrPath) -> list[str]:
    """Returns the warnings."""
    check_output(output, [graph.name, *graph.files()])
    ir, warnings = to_ir(graph)
    write_atomic(output, json.dumps(ir, indent=4, sort_keys=True).encode() + b"\n")
    return warnings
