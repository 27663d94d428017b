"""Starting `llama-bench`. It times a prompt and new tokens as tests apart, and says nothing of its memory."""

import math
import re
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.logs import llama_bench
from edgemeter.runtimes.tools.program import Call, Program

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
            raise EdgemeterError(call.subject, "llama-bench takes a comma in a path for a list", "Rename it")
        prompts, new, cached = call.tests
        words = ["-m", call.path, "-t", str(self.target.threads), "-r", str(call.runs), "-o", "jsonl"]
        words += ["-p", ",".join(map(str, prompts)) or "0", "-n", str(new)]
        words += ["-fa", "0"]  # its default differs from build to build
        if cached:
            words += ["-d", str(cached)]
        if call.embeds:
            words += ["-embd", "1"]
        if self.target.delegate == "none":
            words += self._cpu_only
        elif self.target.delegate == "gpu":
            words += ["-ngl", "999"]
        return words

    def tests(self, call: Call) -> list[Measurement]:
        """Each with the peak memory of the process that ran them all."""
        limit_s = math.ceil(self.target.timeout_s * call.runs)
        ((status, output),) = self.execute([self.arguments(call)], [limit_s])
        text, peak_kb = _PEAK.sub("", output), max(map(int, _PEAK.findall(output)), default=0)
        results = llama_bench.read(call.subject, text)
        tests = [each for each in results if isinstance(each, Measurement)]
        if status or len(tests) < len(results):
            failed = self.result(call, limit_s, status, text)
            raise next(each for each in (failed, *results) if isinstance(each, EdgemeterError))
        if self.target.delegate == "gpu" and tests[0].setup.delegate != "gpu":
            raise RunError(
                call.subject, "this llama-bench has no GPU backend, or finds no GPU", "Name another with --binary"
            )
        own: dict[str, Any] = {
            "model": call.subject,
            "setup": self.setup(tests[0].setup),
            "peak_memory_mb": peak_kb / 1024 or None,
        }
        own |= {"warnings": ()} if call.embeds else {}  # which a prediction of this model assumes too
        return [replace(test, samples_ms=test.samples_ms or (test.latency_ms,), **own) for test in tests]
