"""Predicting starts no process and needs few packages, and facts about a runtime or a format stay on its record."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PHONE, conv

import edgemeter
from edgemeter.formats.catalog import FORMATS
from edgemeter.runtimes.catalog import RUNTIMES

SOURCE = Path(edgemeter.__file__).parent
# Tables of facts that the core needs, the lists of records, and the code whose job is to tell formats apart.
MAY_NAME_ALL = (
    "records/runtimes.py",
    "lowering/dialects/",
    "runtimes/catalog.py",
    "formats/format.py",
    "formats/recognising.py",
)
# Besides its own folders: a converter knows its targets, and a runtime the formats that it reads.
MAY_NAME = {
    "tflite": ("prepare/tf/converting.py", "prepare/torch/converting.py", "runtimes/armnn/"),
    "onnx": ("runtimes/tvm/", "cli/nn_meter.py"),  # nn-Meter's flags are named for formats
    "ort": ("formats/onnx/", "runtimes/onnxruntime/"),
    "tensorflow": ("prepare/tf/", "cli/nn_meter.py"),
    "keras": ("formats/tensorflow/", "prepare/tf/"),
    "armnn": ("runtimes/benchmark_model/",),  # as its delegate
    "onnxruntime": ("formats/extras.py",),  # the package
    "executorch": ("formats/extras.py",),
}
# Each way to spell a format or a runtime: its name, its title, and the name of its record.
NAMES = {name: name for name in RUNTIMES.builtin} | {
    spelling: name for name, each in FORMATS.builtin.items() for spelling in (name, each.title, each.title.upper())
}
IN_A_BROWSER = """
import json, sys
def refuse(event, _):
    assert not event.startswith(("subprocess.", "os.fork", "os.exec", "os.posix_spawn", "socket.", "mmap.")), event
sys.addaudithook(refuse)
before = set(sys.modules)
import edgemeter
found = edgemeter.predict(sys.stdin.buffer.read(), sys.argv[1])
packages = {name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names
print(json.dumps([found.latency_ms, sorted(name for name in packages if name[0] != "_")]))
"""


@pytest.mark.parametrize("model_format", ["tflite", "onnx", "ncnn"])
def test_a_files_bytes_are_predicted_with_no_process_and_no_runtime(model_format):
    path = conv(model_format)
    command = [sys.executable, "-c", IN_A_BROWSER, PHONE]
    done = subprocess.run(command, input=Path(path).read_bytes(), stdout=subprocess.PIPE, check=True)
    latency_ms, packages = json.loads(done.stdout)
    assert latency_ms == edgemeter.predict(path, PHONE).latency_ms
    pure_python = {"edgemeter", "ftfy", "wcwidth", "platformdirs", "typing_extensions"}
    assert set(packages) <= {"numpy", "msgspec", "google"} | pure_python


def names_that_are_tested(code):
    """Those that it compares with, looks up or keys a table by."""
    for node in ast.walk(ast.parse(code)):
        tested = [node] if isinstance(node, ast.Compare | ast.MatchValue) else []
        tested += [node.slice] if isinstance(node, ast.Subscript) else []
        tested += filter(None, node.keys) if isinstance(node, ast.Dict) else []
        for part in (part for each in tested for part in ast.walk(each)):
            spelling = part.value if isinstance(part, ast.Constant) else getattr(part, "id", "")
            if spelling in NAMES and (isinstance(part, ast.Constant) or spelling.isupper()):
                yield NAMES[spelling]


def test_only_its_own_folders_test_the_name_of_a_runtime_or_a_format():
    code = "a == 'gguf' or b in ('x', 'tvm') or R['ncnn'] or c is ONNX or {'Keras': 1} or ncnn == 1"
    assert list(names_that_are_tested(code)) == ["gguf", "tvm", "ncnn", "onnx", "keras"]
    strays = []
    for path in SOURCE.rglob("*.py"):
        place = path.relative_to(SOURCE).as_posix()
        for name in names_that_are_tested(path.read_text()):
            if path.parent.name != name and not place.startswith(MAY_NAME_ALL + MAY_NAME.get(name, ())):
                strays.append((place, name))
    assert strays == []


def test_api_holds_only_the_public_functions_and_their_option_records():
    for path in (SOURCE / "api").glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                assert node.name in edgemeter.__all__ or node.name.endswith("_of"), node.name
                assert len(node.body) <= 10, node.name
            elif isinstance(node, ast.ClassDef):
                assert node.name.endswith("Arguments")


def test_no_folder_has_more_than_20_source_files():
    counts = {path.parent: len(list(path.parent.glob("*.py"))) for path in SOURCE.rglob("__init__.py")}
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}
