"""ExecuTorch's runtime. The file decides which delegates run its ops."""

from __future__ import annotations

import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

try:  # the public module also imports the exporter, which takes four times as long
    from executorch.extension.pybindings import _C as portable_lib
except ImportError:
    from executorch.extension.pybindings import portable_lib

_MOST_PROFILES = 10  # reading them back is slow


class Model:
    has_pool = False  # there is one for the process, and the delegates that are loaded point to it

    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.source = source
        self.options = options
        if not Model.has_pool:
            portable_lib._unsafe_reset_threadpool(options["threads"])
            Model.has_pool = True
        self.threads_in_use = portable_lib._threadpool_get_thread_count()
        self.program, self.method = self._loaded()

    def _loaded(self, **settings: Any) -> tuple[Any, Any]:
        load = portable_lib._load_program if isinstance(self.source, str) else portable_lib._load_program_from_buffer
        program = load(self.source, **settings)
        return program, program.load_method(self.options["signature"])

    def feed(self) -> None:
        """A run may overwrite its inputs, so each run starts by copying them in. A probe's stay as they are."""
        self.inputs = [torch.from_numpy(self.options["make_input"](spec)) for spec in self.options["inputs"]]
        self.method.set_inputs(self.inputs)
        self.run = self.method.execute if self.options.get("is_probe") else partial(self._run, self.method)

    def _run(self, method: Any) -> None:
        method.set_inputs(self.inputs)
        method.execute()

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

        program, method = self._loaded(enable_etdump=True)
        for _ in range(min(runs, _MOST_PROFILES) + 1):
            self._run(method)
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as folder:
            program.write_etdump_result_to_file(path := os.path.join(folder, "etdump"))
            dump = deserialize_from_etdump_flatcc(Path(path).read_bytes())
        return [_kernels(run.events) for run in dump.run_data if run.name == "Execute"][1:]

    def compute(self, arrays: list[Any]) -> list[Any]:
        results = self.method([torch.from_numpy(array) for array in arrays])
        return [each.numpy() for each in results if isinstance(each, torch.Tensor)]


def _kernels(events: list[Any]) -> list[tuple[str, str, float]]:
    """A delegate's own call spans its kernels, and stands for them where it lists none."""
    timed = [each.profile_event for each in events if each.profile_event]
    detailed = {each.instruction_id for each in timed if each.delegate_debug_id_str}
    kernels = []
    for event in timed:
        name = event.delegate_debug_id_str or event.name or ""
        is_whole_delegate = name == "DELEGATE_CALL" and event.instruction_id not in detailed
        if event.delegate_debug_id_str or is_whole_delegate or name.startswith("native_call_"):
            op = re.sub(r"^native_call_| #[0-9]+$", "", name)
            kernels.append((f"{event.instruction_id}: {name}", op, (event.end_time - event.start_time) / 1e6))
    return kernels
