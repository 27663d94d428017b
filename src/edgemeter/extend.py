"""What a plug-in imports to add a format, a runtime or a transport."""

from edgemeter.devices.schemes import Scheme
from edgemeter.devices.transport import Transport
from edgemeter.formats.catalog import Format, ReadOptions
from edgemeter.formats.input_shapes import resolve_inputs
from edgemeter.graph import attrs
from edgemeter.graph.model import DamagedModel, Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.runtimes.catalog import Runtime

__all__ = [
    "DamagedModel",
    "Format",
    "Graph",
    "Node",
    "Op",
    "ReadOptions",
    "Runtime",
    "Scheme",
    "Tensor",
    "Transport",
    "attrs",
    "resolve_inputs",
]
