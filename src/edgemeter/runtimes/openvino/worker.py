"""OpenVINO, with one request at a time. The delegate is its device: CPU, GPU or NPU."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from functools import lru_cache, partial
from typing import Any

# Importing OpenVINO's converter reports the import over the network, and the runtime works without it.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]

import openvino  # noqa: E402

_CORE = openvino.Core()


@lru_cache(1)
def _devices() -> list[str]:
    return [name.partition(".")[0] for name in _CORE.available_devices]


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.options = options
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as folder:
            if isinstance(source, bytes):
                with open(os.path.join(folder, f"model.{options['format']}"), "wb") as file:
                    file.write(source)
                source = file.name
            elif not source.endswith(options["format"]):  # OpenVINO goes by the name
                source = shutil.copyfile(source, os.path.join(folder, f"model.{options['format']}"))
            self.model = _CORE.read_model(source)
            self.specs = [self._spec(index, port) for index, port in enumerate(self.model.inputs)]
            self.model.reshape({index: spec["shape"] for index, spec in enumerate(self.specs)})
            self.request = self._request()
        self.run = partial(self.request.infer, share_outputs=True)

    def _spec(self, index: int, port: Any) -> Any:
        named = [spec for spec in self.options["inputs"] if spec["name"] in port.get_names()]
        return named[0] if named else self.options["inputs"][index]

    def _request(self, **more: Any) -> Any:
        device = self.options["delegate"].upper()
        if device not in _devices():
            raise ValueError(f"it finds no {device}, only {' and '.join(_devices())}")
        settings = {"PERFORMANCE_HINT": "LATENCY", **more}
        if device == "CPU":  # by default it pins its own threads, and computes in bfloat16 where it can
            settings.update(INFERENCE_NUM_THREADS=self.options["threads"], NUM_STREAMS=1, ENABLE_CPU_PINNING=False)
            settings.update(INFERENCE_PRECISION_HINT="f32")
        compiled = _CORE.compile_model(self.model, device, settings)
        self.threads_in_use = int(compiled.get_property("INFERENCE_NUM_THREADS")) if device == "CPU" else None
        return compiled.create_infer_request()

    def _feed(self, request: Any) -> None:
        for index, spec in enumerate(self.specs):
            request.get_input_tensor(index).data[...] = self.options["make_input"](spec)

    def feed(self) -> None:
        self._feed(self.request)

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        """Its counters are means over all the runs, so they come as one run."""
        request = self._request(PERF_COUNT=True)
        self._feed(request)
        for _ in range(runs):
            request.infer()
        executed = [each for each in request.profiling_info if each.status == each.Status.EXECUTED]
        return [[(each.node_name, each.node_type, each.real_time.total_seconds() * 1000) for each in executed]]
