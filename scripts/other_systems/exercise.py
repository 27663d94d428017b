"""Runs edgemeter's main jobs in another system's Python, and compares its predictions with this one's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import edgemeter

ROOT = Path(__file__).resolve().parents[2]
MAX_GAP = 1e-6
PREDICTORS = [
    "pi5-*",
    "galaxy-s25-*",
    "pixel4-*",
    "cortexA76cpu_tflite21",
    *map(str, ROOT.glob("tests/fixtures/*.predictor")),
]
failed = []


def run(python, *arguments):
    """The command's JSON, or nothing if it failed."""
    command = [python, "-m", "edgemeter", *map(str, arguments), "--json"]
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT / "src")}
    )
    if done.returncode:
        failed.append(arguments[0])
        print(f"FAILED: {' '.join(command[3:6])}: {done.stderr.strip()[-600:]}", flush=True)
    return [] if done.returncode else list(map(json.loads, done.stdout.splitlines()))


def compare_predictions(python):
    real = sorted((ROOT.parent / "shared" / "models").glob("[ot][nf]*/mobilenet_v2*"))
    options = ["m.tflite", "m.onnx", *real, *(word for each in PREDICTORS for word in ("--predictor", each))]
    here, there = (run(each, "predict", *options, "--workers", 1) for each in (sys.executable, python))
    if here and there:
        pairs = list(zip(here, there, strict=True))
        gap = max(abs(b[key] / a[key] - 1) for a, b in pairs for key in ("latency_ms", "low_ms", "high_ms"))
        print(f"{len(pairs)} predictions differ by at most {gap:.1e}", flush=True)
        failed.extend(["equal predictions"] * (gap > MAX_GAP))


def measure_and_build(python, where, *options):
    for found in run(python, "measure", "m.tflite", "m.onnx", "--profile", "--duration", "0.2", *options):
        setup = found["setup"]
        print(
            f"{where}: {setup['runtime']} ran on {setup['system']}, {setup['abi']}, with {len(found['layers'])} layers"
        )
    for found in run(python, "build", "--budget", "10s", "-o", "p.predictor", *options):
        predicted = run(python, "predict", "m.tflite", "--predictor", "p.predictor")
        print(
            f"{where}: a build, {found['setup']['abi']}, took {found['seconds']:.0f} s; it predicts: {bool(predicted)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument(
        "--over-ssh", action="store_true", help="also use it as the worker, through an sshd on loopback"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["EDGEMETER_HOME"] = folder
        for name in ("m.tflite", "m.onnx"):
            edgemeter.example(name)
        compare_predictions(options.python)
        measure_and_build(options.python, "local")
        if options.over_ssh:
            sys.path.append(str(ROOT / "tests"))
            from servers import Sshd

            os.environ["PATH"] = (sshd := Sshd(Path(folder))).path
            try:
                measure_and_build(sys.executable, "ssh", "--device", f"{sshd.device}&python={options.python}")
            finally:
                sshd.kill()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
