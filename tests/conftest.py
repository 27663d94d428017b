import json
import os
import signal
import subprocess
from typing import NamedTuple

import pytest
from helpers import FIXTURES, need_part
from hypothesis import settings
from servers import SSHD, Sshd

import edgemeter
from edgemeter.cli import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # as edgemeter sets it, but tests import TensorFlow first
# A background job inherits an ignored Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEMETER_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    paths = {suffix: folder / f"example.{suffix}" for suffix in ("tflite", "onnx")}
    for path in paths.values():
        edgemeter.example(path)
    return paths


@pytest.fixture(scope="session")
def predictors():
    """Stored predictors from real builds, by the format that they run."""
    names = {"tflite": "litert_v1.predictor", "onnx": "onnxruntime_v1.predictor"}
    return {suffix: edgemeter.Predictor.load(FIXTURES / name) for suffix, name in names.items()}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The one line that a failed command wrote, besides progress."""
        (line,) = [line for line in self.err.splitlines() if "% " not in line[:5]]
        assert self.status != 0
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(capsys):
    def run(*arguments, is_our_fault=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(stop.value.code, *capsys.readouterr())
        assert ("internal error" in result.err) == is_our_fault, result.err
        return result

    return run


@pytest.fixture
def start_sshd(tmp_path_factory, monkeypatch):
    need_part(None if SSHD else "sshd is missing")
    servers = []

    def start(**options):
        if options.get("disk") and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("no mount namespace can be made here")
        servers.append(Sshd(tmp_path_factory.mktemp("sshd"), **options))
        monkeypatch.setenv("PATH", servers[-1].path)
        return servers[-1]

    yield start
    for server in servers:
        if server.process.poll() is None:
            server.kill()


@pytest.fixture
def sshd(start_sshd):
    return start_sshd()
