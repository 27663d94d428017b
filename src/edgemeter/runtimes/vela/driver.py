"""Compiling a model with Vela, and reading what it reports. No NPU is needed."""

import csv
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from edgemeter.formats.extras import need
from edgemeter.formats.reading import read_model
from edgemeter.graph.model import Graph
from edgemeter.records.doubts import Doubt
from edgemeter.records.errors import RunError, UsageError, brief, some
from edgemeter.records.quantities import MB
from edgemeter.records.results.measurement import Delegation, Layer, Measurement
from edgemeter.records.scratch import ScratchFolder
from edgemeter.records.setup import Setup
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.runtimes.session import check_files
from edgemeter.runtimes.target import Target

_ON_THE_NPU = "ethos-u"  # the op that stands for a compiled part of the model
# Our counters, and the summary's columns in KB that add up to each.
_MEMORIES = {
    "sram_bytes": ("sram_memory_used",),
    "dram_bytes": ("dram_memory_used",),
    "flash_bytes": ("on_chip_flash_memory_used", "off_chip_flash_memory_used"),
}

Row = dict[str, str]


class Vela(Driver[Measurement]):
    """Loading a model compiles it, which gives all of its figures."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not target.device.is_local or isinstance(target.frequency, str):
            fix = "Leave out --device, and give any --frequency as a clock, such as 400MHz"
            raise UsageError("--runtime", "Vela only compiles the model, on this machine", fix)
        need("ethosu", "--runtime vela")

    def load(self, model: ModelFile) -> Measurement:
        graph = model.graph
        check_files(graph)
        stored = read_model(graph.files()[0])
        if [tensor.shape for tensor in stored.inputs] != [tensor.shape for tensor in graph.inputs]:
            cause = "Vela compiles a file's first signature, at its stored shapes"
            raise RunError(graph.name, cause, "Export it as it is to run")
        if any(node.source_op == _ON_THE_NPU for node in stored.nodes):
            raise RunError(graph.name, "Vela has compiled it already", "Give the file that it was compiled from")
        with ScratchFolder() as name:
            folder = Path(name)
            self._compile(graph, folder)
            (summary,) = _rows(next(folder.glob("model_summary_*.csv")))
            delegation = _delegation(graph, read_model(folder / "model_vela.tflite"))
            if not delegation.partitions:
                fix = "It takes only integers: run `edgemeter quantize MODEL --to int8 -o FILE`"
                raise RunError(graph.name, "Vela put none of its ops on the NPU", fix)
            return self._measurement(graph, summary, _rows(folder / "model_per-layer.csv"), delegation)

    def time(self, model: Measurement, runs: Runs) -> Measurement:
        return replace(model, layers=())

    def profile(self, model: Measurement, runs: Runs) -> Measurement:
        return model

    def _compile(self, graph: Graph, folder: Path) -> None:
        shutil.copyfile(graph.files()[0], folder / "model.tflite")
        options = "--accelerator-config", str(self.target.delegate), "--output-dir", ".", "--verbose-performance"
        command = sys.executable, "-m", "ethosu.vela", "model.tflite", *options
        timeout_s = self.target.timeout_s
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=timeout_s)
        except subprocess.TimeoutExpired as error:
            raise RunError(graph.name, f"Vela did not finish within {timeout_s:g} s", "Raise --timeout") from error
        if done.returncode:
            said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2] or f"status {done.returncode}"
            raise RunError(
                graph.name, f"Vela cannot compile it ({brief(said)})", "Export it with fixed shapes, in int8"
            )

    def _measurement(self, graph: Graph, summary: Row, layers: list[Row], delegation: Delegation) -> Measurement:
        khz = int(self.target.frequency or float(summary["core_clock"]) / 1000)
        counters = {"cycles": int(summary["cycles_total"])}
        sizes = {name: round(1024 * sum(float(summary[each]) for each in own)) for name, own in _MEMORIES.items()}
        counters |= {name: size for name, size in sizes.items() if size}
        doubts: tuple[Doubt, ...] = ()
        if delegation.fallback:
            message = f"Vela counts no time for {some(list(delegation.fallback))}, which the CPU runs"
            doubts = (Doubt("unsupported_op", f"{message}, so the total is a lower bound", "unbounded"),)
        return Measurement(
            model=graph.name,
            setup=Setup(
                cpu=summary["accelerator_configuration"].replace("_", "-"),
                runtime=self.target.runtime.name,
                runtime_version=version("ethos-u-vela"),
                delegate="npu",
                frequency_khz=khz,
                options=f"system={summary['system_config']} memory={summary['memory_mode']}",
                simulator="Vela's model of its cycles",
            ),
            latency_ms=counters["cycles"] / khz,
            statistic="Vela's estimate",
            counters=counters,
            peak_memory_mb=(sizes["sram_bytes"] + sizes["dram_bytes"]) / MB,
            delegation=delegation,
            layers=tuple(
                Layer(row["Name"], row["Original Operator"], cycles / khz)
                for row in layers
                if (cycles := float(row["Op Cycles"]))
            ),
            doubts=doubts,
            warnings=tuple(doubt.message for doubt in doubts),
        )


def _rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return list(csv.DictReader(file, restval="0"))


def _delegation(original: Graph, compiled: Graph) -> Delegation:
    left = Counter(node.source_op for node in compiled.walk())
    partitions = left.pop(_ON_THE_NPU, 0)
    taken = Counter(node.source_op for node in original.walk()) - left
    return Delegation(partitions, dict(taken), dict(left), taken.total(), left.total())
