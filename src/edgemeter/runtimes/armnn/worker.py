"""Arm NN, through PyArmNN. The delegate is its backends, in the order of fallback."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from typing import Any

import pyarmnn

_RUNTIME = pyarmnn.IRuntime(pyarmnn.CreationOptions())


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.options = options
        self.parser = pyarmnn.ITfLiteParser()
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as folder:
            if isinstance(source, bytes):
                with open(os.path.join(folder, "model.tflite"), "wb") as file:
                    file.write(source)
                source = file.name
            network = self.parser.CreateNetworkFromBinaryFile(source)
        wanted = options["delegate"].split(",")
        built = str(_RUNTIME.GetDeviceSpec())
        present = [name for name in wanted if name in built]  # Arm NN would pass over the others without a word
        if not present or ("GpuAcc" in wanted and "GpuAcc" not in present):
            raise ValueError(f"it has no {next(name for name in wanted if name not in present)} backend")
        backends = [pyarmnn.BackendId(name) for name in present]
        self.delegate_in_use = ",".join(present)
        optimized, _ = pyarmnn.Optimize(network, backends, _RUNTIME.GetDeviceSpec(), pyarmnn.OptimizerOptions())
        self.network, _ = _RUNTIME.LoadNetwork(optimized)

    def feed(self) -> None:
        parser = self.parser
        sources = [parser.GetNetworkInputBindingInfo(0, name) for name in parser.GetSubgraphInputTensorNames(0)]
        results = [parser.GetNetworkOutputBindingInfo(0, name) for name in parser.GetSubgraphOutputTensorNames(0)]
        self.arrays = [self.options["make_input"](spec) for spec in self.options["inputs"]]
        if [source[1].GetNumElements() for source in sources] != [array.size for array in self.arrays]:
            raise ValueError("PyArmNN runs a model only at its stored input shapes")
        tensors = pyarmnn.make_input_tensors(sources, self.arrays), pyarmnn.make_output_tensors(results)
        self.run = partial(_RUNTIME.EnqueueWorkload, self.network, *tensors)

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> str:
        """Arm NN's own JSON, as ExecuteNetwork prints it."""
        profiler = _RUNTIME.GetProfiler(self.network)
        profiler.EnableProfiling(True)
        for _ in range(runs):
            self.run()
        text = str(profiler.as_json())
        profiler.EnableProfiling(False)
        return text
