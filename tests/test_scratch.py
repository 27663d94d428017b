"""Temporary folders outlive no process for long."""

import os
import subprocess
import sys
from pathlib import Path

HOLD = (
    "from edgemeter.records.scratch import ScratchFolder; held = ScratchFolder(); print(held.name, flush=True); input()"
)


def test_the_next_run_removes_only_what_a_killed_run_left(tmp_path):
    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-c", HOLD], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes)
        return process, Path(process.stdout.readline().strip())

    (users := tmp_path / "edgemeter-notes").mkdir()
    (killed, abandoned), (running, in_use) = start(), start()
    killed.kill()
    killed.communicate()
    assert abandoned.is_dir()
    start()[0].communicate("\n")
    assert set(tmp_path.glob("edgemeter-*")) == {users, in_use}
    running.communicate("\n")
    assert set(tmp_path.glob("edgemeter-*")) == {users}
