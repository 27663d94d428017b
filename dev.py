"""Set up `.venv` with edgemeter in it, then run a job there: `demo`, `web`, `test` or `lint`."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# What each job installs, in turn, and its commands.
# litert-torch declares an older typing-extensions than TVM needs, and works with the later one.
JOBS = {
    "demo": (
        ["--editable ."],
        [
            "edgemeter example example.tflite",
            "edgemeter predict example.tflite",
            "edgemeter evaluate --predictor local-litert example.tflite",
        ],
    ),
    "web": (["--editable ."], ["python web/build.py"]),
    "test": (
        [
            "--editable .[test] --editable plugins/simulator",
            "--editable .[torch-tflite]",
            "--upgrade typing-extensions",
        ],
        ["pytest --numprocesses 2 --dist loadfile"],
    ),
    "lint": (["--editable .[lint]"], ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
}


def run(program, *arguments):
    print("$", program, *arguments, flush=True)
    if status := subprocess.call([str(PROGRAMS / program), *arguments], cwd=ROOT):
        sys.exit(status)


def install(job, steps):
    stamp = ENVIRONMENT / f"installed-{job}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    for each in steps:
        run("python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--no-compile", *each.split())
    stamp.write_text(wanted)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("edgemeter needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(f"Usage: python3 dev.py {'|'.join(JOBS)}")
    # Modules are compiled when they are first imported, and only once: the tests start hundreds of processes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    steps, commands = JOBS[sys.argv[1]]
    install(sys.argv[1], steps)
    for command in commands:
        run(*command.split(), *(sys.argv[2:] if sys.argv[1] in ("test", "web") else ()))


if __name__ == "__main__":
    main()
