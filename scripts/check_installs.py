"""Installs edgemeter outside the checkout, in each way, and uses it there with the network off. Needs root, or a
system that lets users make network namespaces.

    python scripts/check_installs.py python3.11 python3.13
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEAVY = ("tensorflow", "torch", "ray", "tvm", "openvino")

_GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "Relu" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""
_PARAM = "7767517\n2 2\nInput x 0 1 x 0=8 1=8 2=4\nReLU y 1 1 x y\n"
_MODULE = "import edgemeter, torch; edgemeter.convert(torch.nn.Linear(4, 4), 'linear.onnx', input_shapes={'': (1, 4)})"
_ON_VELA = """import edgemeter
from edgemeter.formats.writing import new_builder, write_model
net = new_builder("tflite", "int8")
net.conv(net.input(net.image(8, (8, 8))), 8)
open("int8.tflite", "wb").write(write_model(net))
edgemeter.measure("int8.tflite", runtime="vela")
"""
# What shows that an extra works.
USES = {
    "": ["edgemeter", "measure", "m.tflite", "--duration", "0.05"],
    "tensorflow": ["edgemeter", "convert", "graph.pbtxt", "-o", "graph.onnx"],
    "torch": ["python", "-c", _MODULE],
    "models": ["edgemeter", "inspect", "timm:resnet18"],
    "torch-tflite": ["python", "-c", _MODULE.replace(".onnx", ".tflite")],
    "quantize": ["edgemeter", "quantize", "m.tflite", "--to", "int8", "-o", "q.tflite", "--duration", "0.05"],
    "ncnn": ["edgemeter", "measure", "m.param", "--duration", "0.05"],
    "openvino": ["edgemeter", "measure", "m.tflite", "--runtime", "openvino", "--duration", "0.05"],
    "tvm": ["edgemeter", "measure", "m.tflite", "--runtime", "tvm", "--duration", "0.05"],
    "executorch": ["python", "-c", _MODULE.replace(".onnx", ".pte")],
    "vela": ["python", "-c", _ON_VELA],
    "ray": ["python", "-c", "import ray.data, edgemeter.farms.clusters"],
}


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command[-6:]))}: {done.stderr.strip()[-400:]}")
    return done.stdout


def check(python, source, extra, installer):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "env", "bin")
        settings = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"EDGEMETER_HOME": folder}

        def offline(program, *arguments, **more):
            return run(
                "unshare", "--net", "--map-root-user", programs / program, *arguments, cwd=folder, env=settings | more
            )

        run(python, "-m", "venv", *["--without-pip"] * (installer == "uv"), programs.parent)
        wanted = f"edgemeter{f'[{extra}]' if extra else ''} @ {source}"
        install = (
            ["uv", "pip", "install", "--python", programs / "python"]
            if installer == "uv"
            else [programs / "pip", "install"]
        )
        run(*install, wanted, cwd=folder, env=settings)
        Path(folder, "graph.pbtxt").write_text(_GRAPH)
        Path(folder, "m.param").write_text(_PARAM)
        offline("edgemeter", "example", "m.tflite")
        found = json.loads(
            offline("edgemeter", "predict", "m.tflite", "--predictor", "cortexA76cpu_tflite21_arm64", "--json")
        )
        assert "edgemeter" in offline("edgemeter", "--version")
        assert "complete" in offline("edgemeter", _EDGEMETER_COMPLETE="bash_source")
        present = offline(
            "python", "-c", f"import importlib.util as u; print(*filter(u.find_spec, {list(HEAVY)}))"
        ).split()
        needed = "torch" if extra in ("models", "torch-tflite", "executorch") else extra
        assert present == [needed] * (needed in HEAVY), f"it also installed {present}"
        offline(*USES[extra])
        return found["latency_ms"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--extras", nargs="*", default=list(USES))
    parser.add_argument("--installer", choices=("pip", "uv"), default="pip")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        sources = {
            "wheel": next(Path(folder).glob("*.whl")).as_uri(),
            "git": "git+" + ROOT.as_uri().replace("://", "://localhost"),
        }
        for python, extra, source in ((p, e, s) for p in options.pythons for e in options.extras for s in sources):
            try:
                outcome = f"predicts {check(python, sources[source], extra, options.installer):.3f} ms"
            except (RuntimeError, AssertionError) as error:
                outcome, failed = f"FAILED: {error}", True
            print(f"{run(python, '--version').strip()}, {source}, [{extra}]: {outcome}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
