"""A phone, through the user's own adb."""

from pathlib import Path

from edgemeter.devices.spec import DeviceSpec
from edgemeter.devices.transport import SHORT_S, Files, Transport, failed, last_line, push_timeout_s, write_files
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.scratch import ScratchFolder


class Adb(Transport):
    def __init__(self, name: str, spec: DeviceSpec) -> None:
        super().__init__(name, spec)
        self._serial = spec.parts["host"] or ""
        self._adb = ["adb", "-s", self._serial] if self._serial else ["adb"]

    def command(self, script: str) -> list[str]:
        return [*self._adb, "shell", script]

    def open(self) -> None:
        state = self.call([*self._adb, "get-state"], SHORT_S)
        if state.status and ":" in self._serial and "unauthorized" not in state.output:
            self.call(["adb", "connect", self._serial], SHORT_S)  # its status is 0 even when it is refused
            state = self.call([*self._adb, "get-state"], SHORT_S)
        if "unauthorized" in state.output:
            raise EdgemeterError(self.name, "the phone has not authorized this computer", "Accept the prompt on it")
        if state.status or last_line(state.output) != "device":
            raise LinkError(self.name, f"adb cannot reach it ({last_line(state.output)})", "See `edgemeter devices`")

    def push(self, files: Files, folder: str) -> None:
        with ScratchFolder() as scratch:
            write_files(files, staging := Path(scratch, "files"))
            sources = sorted(map(str, staging.iterdir()))
            status, output = self.call([*self._adb, "push", *sources, folder], push_timeout_s(files))
        if status:
            self.run("true")  # raises if the link is the cause
            raise failed(self.name, "copy files", output)

    def attached(self) -> dict[str, str]:
        """The state of each device that adb knows, such as `device` or `unauthorized`, by its serial."""
        status, output = self.call(["adb", "devices"], SHORT_S)
        if status:
            raise EdgemeterError(
                "adb", f"it cannot list devices ({last_line(output)})", "Check that `adb devices` works"
            )
        return dict(line.split("\t", 1) for line in output.split("\n") if "\t" in line)
