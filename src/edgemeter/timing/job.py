"""One model to measure, and what a Measurement says about it whatever does the timing."""

import os
from dataclasses import dataclass, field
from typing import Any

from edgemeter.formats.input_shapes import dims_given
from edgemeter.graph.counts import multiply_adds, parameters
from edgemeter.graph.dependence import sizing_warning
from edgemeter.graph.model import Graph
from edgemeter.records.doubts import Doubt
from edgemeter.records.files import sha256
from edgemeter.records.results.measurement import now
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.driver import ModelFile
from edgemeter.runtimes.inputs import InputFiles
from edgemeter.runtimes.target import Target

DEFAULT_DURATION_S = 3.0


@dataclass(frozen=True, slots=True)
class Job:
    graph: Graph
    target: Target
    files: InputFiles = field(default_factory=dict)
    seed: int = 0
    pace_ms: float = 0.0
    profile: bool = False
    tokens: Tokens | None = None  # for a runtime that runs a language model's whole reply
    sustain_s: float = 0.0

    @property
    def model(self) -> ModelFile:
        return ModelFile(self.graph, inputs=self.files, seed=self.seed)

    def described(self) -> dict[str, Any]:
        """Fields of a Measurement."""
        graph = self.graph
        return {
            "model": graph.name,
            "sha256": sha256(graph.source_files()[0]),
            "model_bytes": sum(map(os.path.getsize, graph.files())),
            "macs": multiply_adds(graph),
            "parameters": parameters(graph),
            "signature": graph.signature,
            "input_shapes": {tensor.name: tensor.dims for tensor in graph.inputs},
            "dims": dims_given(graph.given),
            "pace_ms": self.pace_ms,
            "date": now(),
            "doubts": self.doubts(),
        }

    def doubts(self) -> tuple[Doubt, ...]:
        if generated := self.graph.sized_by:
            message = f"{sizing_warning(generated)}; give real ones with --input NAME=FILE.npy"
            return (Doubt("data_dependent_size", message, "unbounded"),)
        return ()

    def warnings(self) -> list[str]:
        target = self.target
        cores = len(target.cpus or target.device.facts.allowed_cpus)
        shared = f"{target.threads} threads share {cores} core{'s' if cores > 1 else ''}"
        device = target.device
        system = target.device.facts.system
        blind = f"on {system or 'this system'}, clocks, heat, memory and waits for a core are not read"
        is_empty = target.runtime.runs_on_zeros and not self.graph.external_files
        return [
            *self.graph.notes,
            *(doubt.message for doubt in self.doubts()),
            *(["no file of weights is beside it, so it ran on zeros"] if is_empty else []),
            *([shared] if target.threads > cores else []),
            *([blind] if system != "Linux" and not device.is_android else []),
        ]
