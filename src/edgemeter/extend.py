"""What a plug-in imports to add a format, a runtime, a transport, a simulator or a log parser."""

from edgemeter.devices.schemes import Scheme
from edgemeter.devices.transport import Transport
from edgemeter.formats.format import Format, ReadOptions
from edgemeter.formats.input_shapes import resolve_inputs
from edgemeter.graph import attrs
from edgemeter.graph.model import DamagedModel, Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.records.errors import RunError
from edgemeter.records.results.measurement import Delegation, Layer
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.runtimes.launching import worker_zip
from edgemeter.runtimes.logs.text import LogParser
from edgemeter.runtimes.program import Call, Program
from edgemeter.runtimes.runtime import Runtime
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target
from edgemeter.timing.drivers import WorkerDriver

__all__ = [
    "Call",
    "DamagedModel",
    "Delegation",
    "Driver",
    "Format",
    "Graph",
    "Layer",
    "LogParser",
    "ModelFile",
    "Node",
    "Op",
    "Program",
    "ReadOptions",
    "RunError",
    "Runs",
    "Runtime",
    "Scheme",
    "Session",
    "Target",
    "Tensor",
    "Transport",
    "WorkerDriver",
    "attrs",
    "resolve_inputs",
    "worker_zip",
]
