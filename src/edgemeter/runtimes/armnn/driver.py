"""Starting Arm NN's `ExecuteNetwork`. It has no warm-up and no time limit, only a count of runs."""

import re

from msgspec.structs import replace as replaced

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.armnn import log as armnn
from edgemeter.runtimes.program import Call, CountedProgram

_BACKENDS = "CpuAcc,CpuRef"


class ExecuteNetwork(CountedProgram):
    parser = armnn.PARSER

    def arguments(self, call: Call) -> list[str]:
        if call.inputs or call.runs.pace_ms or call.signature:
            cause = "ExecuteNetwork is run only on zeros, at the stored shapes and back to back"
            raise EdgemeterError(call.graph.name, cause, "Leave out --input, --input-shape, --signature and --pace-ms")
        backends = _BACKENDS if call.runs.plain else self.target.delegate or _BACKENDS
        threads = (
            ["--number-of-threads", str(1 if call.runs.plain else self.target.threads)] if "CpuAcc" in backends else []
        )
        profile = ["-e"] if call.profile else []
        return ["-m", call.path, "-c", backends, "--iterations", str(call.runs.count + 1), "-N", *threads, *profile]

    def setup(self, told: Setup) -> Setup:
        """Only a profile shows the backends in use. Without one, they are those of the CPU that it was offered."""
        offered = (self.target.delegate or _BACKENDS).split(",")
        found = replaced(super().setup(told), delegate=told.delegate or ",".join(x for x in offered if x != "GpuAcc"))
        return found if "CpuAcc" in offered else replaced(found, threads=None)

    def result(self, call: Call, limit_s: int, status: int, text: str) -> Measurement | EdgemeterError:
        if status and re.search(r"Option \W*N\W* does not exist|model-format|input-name|output-name", text):
            cause = "its ExecuteNetwork is older than Arm NN 22.08, which is the oldest that edgemeter can start"
            return EdgemeterError(self.device.name, cause, "Name a later one with --binary, or `edgemeter import LOG`")
        return super().result(call, limit_s, status, text)
