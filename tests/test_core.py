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
NAMES = {*FORMATS.builtin, *(each.title for each in FORMATS.builtin.values()), *RUNTIMES.builtin}
# The records, and the code whose job is one format or one runtime, or telling them apart.
MAY_NAME = (
    "formats/",
    "runtimes/catalog.py",
    "runtimes/child/",
    "runtimes/logs/",
    "runtimes/tools/",
    "records/runtimes.py",
    "lowering/dialects/",
    "prepare/",
    "api/preparing.py",
    "advice/files.py",
)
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
    """Those that it compares with, or looks up."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare | ast.MatchValue) or (isinstance(node, ast.Subscript) and (node := node.slice)):
            yield from (x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and x.value in NAMES)


def test_no_other_code_tests_the_name_of_a_runtime_or_a_format():
    assert list(names_that_are_tested("a == 'gguf' or b in ('x', 'tvm') or R['ncnn']")) == ["gguf", "tvm", "ncnn"]
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    tested = {name: list(names_that_are_tested(path.read_text())) for name, path in files.items()}
    assert {name: own for name, own in tested.items() if own and not name.startswith(MAY_NAME)} == {}


def test_no_folder_has_more_than_20_source_files():
    counts = {path.parent: len(list(path.parent.glob("*.py"))) for path in SOURCE.rglob("__init__.py")}
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}
