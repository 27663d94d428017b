"""Starting `llama-bench`. It times a prompt and new tokens as tests apart, and says nothing of its memory."""

import dataclasses
import math
import os
import re
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.driver import ModelFile, Runs
from edgemeter.runtimes.llama_cpp import log as llama_bench
from edgemeter.runtimes.program import Call, Program
from edgemeter.runtimes.session import check_files

_PEAK = re.compile(r"edgemeter-peak ([0-9]+)\n")


class LlamaBench(Program):
    parser = llama_bench.PARSER
    # The program takes the shell's place, and a child reports each rise of its peak memory.
    wrapper = (
        '{ m=0; while v=0; while read k n _; do [ "$k" = VmHWM: ] && v=$n; done < /proc/$$/status; [ $v -gt 0 ]; do '
        '[ $v -gt $m ] && m=$v && echo edgemeter-peak $m; sleep 0.04 || break; done; } 2>/dev/null & exec "$@"'
    )

    @cached_property
    def _cpu_only(self) -> list[str]:
        """With no layers on a GPU, llama.cpp still gives it large products, unless it is told to use no device."""
        ((_, usage),) = self.execute([["--help"]], [math.ceil(self.target.timeout_s)])
        return ["-ngl", "0", *["-dev", "none"] * ("--device" in usage)]

    def arguments(self, call: Call) -> list[str]:
        if "," in call.path:
            raise EdgemeterError(call.graph.name, "llama-bench takes a comma in a path for a list", "Rename it")
        runs = call.runs
        words = ["-m", call.path, "-t", str(self.target.threads), "-r", str(runs.count), "-o", "jsonl"]
        words += ["-p", ",".join(map(str, runs.prompts)) or "0", "-n", str(runs.new_tokens)]
        words += runs.cache.arguments()
        if runs.cached:
            words += ["-d", str(runs.cached)]
        if call.graph.decoder.embeds:
            words += ["-embd", "1"]
        if self.target.delegate == "none":
            words += self._cpu_only
        elif self.target.delegate == "gpu":
            words += ["-ngl", "999"]
        return words

    def load(self, model: ModelFile) -> Call:
        """A file on this machine is too large to copy. The parts of a split file find each other by their names."""
        graph = model.graph
        check_files(graph)
        path = os.path.abspath(graph.files()[0])
        if self.device.is_local and "," not in path:
            return Call(graph, path)
        name = os.path.basename(path) if graph.external_files else "model.gguf"
        return Call(graph, self.device.put_file(path, name, graph.external_files))

    def unload(self, model: Call) -> None:
        self.device.discard_files([os.path.abspath(model.graph.files()[0])])

    def time_tokens(self, model: Call, runs: Runs) -> list[Measurement]:
        """Each with the peak memory of the process that ran them all."""
        call = dataclasses.replace(model, runs=runs)
        limit_s = math.ceil(self.target.timeout_s * call.runs.count)
        ((status, output),) = self.execute([self.arguments(call)], [limit_s])
        text = _PEAK.sub("", output)
        peak_kb = max(map(int, _PEAK.findall(output)), default=0)
        results = llama_bench.read(call.graph.name, text)
        tests = [result for result in results if isinstance(result, Measurement)]
        if status or len(tests) < len(results):
            failed = self.result(call, limit_s, status, text)
            raise next(each for each in (failed, *results) if isinstance(each, EdgemeterError))
        if self.target.delegate == "gpu" and tests[0].setup.delegate != "gpu":
            raise RunError(
                call.graph.name, "this llama-bench has no GPU backend, or finds no GPU", "Name another with --binary"
            )
        own: dict[str, Any] = {
            "model": call.graph.name,
            "setup": self.setup(tests[0].setup),
            "peak_memory_mb": peak_kb / 1024 or None,
        }
        own |= {"warnings": ()} if call.graph.decoder.embeds else {}  # which a prediction of this model assumes too
        return [replace(test, samples_ms=test.samples_ms or (test.latency_ms,), **own) for test in tests]
