"""Starting `llama-bench`. It times a prompt and new tokens as tests apart, and says nothing of its memory."""

import math
import re
from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.measurement import Measurement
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

    def arguments(self, call: Call) -> list[str]:
        if "," in call.path:
            raise EdgemeterError(call.subject, "llama-bench takes a comma in a path for a list", "Rename it")
        prompts, new, cached = call.tests
        layers = {"none": ["-ngl", "0"], "gpu": ["-ngl", "999"]}.get(self.target.delegate or "", [])
        tests = ["-p", ",".join(map(str, prompts)) or "0", "-n", str(new), *(["-d", str(cached)] if cached else [])]
        return ["-m", call.path, *tests, "-t", str(self.target.threads), "-r", str(call.runs), *layers, "-o", "jsonl"]

    def tests(self, call: Call) -> Sequence[Measurement]:
        """Each at the median of its runs, and with the peak memory of the process that ran them all."""
        limit_s = math.ceil(self.target.timeout_s * call.runs)
        ((status, output),) = self.execute([self.arguments(call)], [limit_s])
        text, peak_kb = _PEAK.sub("", output), max(map(int, _PEAK.findall(output)), default=0)
        if isinstance(first := self.result(call, limit_s, status, text), EdgemeterError):
            raise first
        if self.target.delegate == "gpu" and first.setup.delegate != "gpu":
            raise RunError(call.subject, "this llama-bench has no GPU backend", "Name another with --binary")
        found = []
        for test in llama_bench.read(call.subject, text):
            if isinstance(test, EdgemeterError):
                raise test
            figures = {"latency_ms": median(test.samples_ms or [test.mean_ms or 0]), "statistic": "median"}
            found.append(replace(test, setup=first.setup, peak_memory_mb=peak_kb / 1024 or None, **figures))
        return found
