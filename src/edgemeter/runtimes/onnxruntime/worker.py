"""ONNX Runtime's CPU provider."""

from __future__ import annotations

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.source = source
        self.options = options
        self.session = self._session(source, self._settings())
        self.threads_in_use = self.session.get_session_options().intra_op_num_threads

    def _settings(self) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.options["threads"]
        settings.inter_op_num_threads = 1
        settings.log_severity_level = 4  # errors arrive as exceptions
        if self.options["format"] == "ort":  # which it would tell only by the file's name
            settings.add_session_config_entry("session.load_model_format", "ORT")
        if spin_ms := self.options.get("spin_ms"):
            settings.add_session_config_entry("session.intra_op.spin_duration_us", str(1000 * spin_ms))
        return settings

    @staticmethod
    def _session(source: str | bytes, settings: Any) -> Any:
        return onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"], enable_fallback=0)

    def feed(self) -> None:
        self.feeds = {spec["name"]: self.options["make_input"](spec) for spec in self.options["inputs"]}
        self.run = partial(self.session.run, [output.name for output in self.session.get_outputs()], self.feeds)

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as folder:
            settings = self._settings()
            settings.enable_profiling = True
            settings.profile_file_prefix = os.path.join(folder, "profile")
            session = self._session(self.source, settings)
            for _ in range(runs + 1):
                session.run(None, self.feeds)
            events = json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False)
        results: list[list[tuple[str, str, float]]] = [[]]
        for event in events:  # written as they end, so a run's own event follows its kernels'
            if event["name"] == "model_run":
                results.append([])
            elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                op = event["args"]["op_name"]
                if op not in ("If", "Loop", "Scan"):  # these span the kernels inside them
                    results[-1].append((event["name"][: -len("_kernel_time")], op, event["dur"] / 1000))
        return results[1:-1]

    def shapes(self, names: list[str]) -> dict[str, tuple[list[int], str]]:
        data = self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()
        present = {output.name for output in self.session.get_outputs()}
        # Protobuf merges concatenated messages: this appends graph outputs.
        outputs = b"".join(_field(12, _field(1, name.encode())) for name in names if name not in present)
        settings = self._settings()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if isinstance(self.source, str):
            folder = os.path.dirname(self.source)
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        values = self._session(data + _field(7, outputs), settings).run(names, self.feeds)
        return {
            name: (list(value.shape), "string" if value.dtype.kind == "O" else str(value.dtype))
            for name, value in zip(names, values)
            if hasattr(value, "shape")
        }

    def compute(self, arrays: list[Any]) -> list[Any]:
        texts = [
            np.char.decode(each.astype(bytes), errors="replace") if each.dtype.kind == "O" else each for each in arrays
        ]
        return list(self.session.run(None, dict(zip(self.feeds, texts))))


def _field(number: int, payload: bytes) -> bytes:
    """One length-delimited protobuf field, whose number is under 16."""
    size = len(payload)
    head = [number << 3 | 2]
    while size > 127:
        size, head = size >> 7, [*head, size & 127 | 128]
    return bytes([*head, size]) + payload
