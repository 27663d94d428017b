"""The transport: this machine, at a lower priority."""

from collections.abc import Mapping
from pathlib import Path

from edgemeter.extend import Transport


class Nice(Transport):
    def command(self, script: str) -> list[str]:
        """The local command that runs a shell script on the device."""
        return ["nice", "-n", str(self.spec.parts["level"]), "sh", "-c", script]

    def push(self, files: Mapping[str, bytes | Path], folder: str) -> None:
        """Copy files into a folder on the device. Their names may have folders of their own."""
        for name, source in files.items():
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source if isinstance(source, bytes) else source.read_bytes())
