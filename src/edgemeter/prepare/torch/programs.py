"""A .pt2 file as a program that can be run.

`torch.export.load` unpickles, and evaluates text from the file. Here only the JSON graph and the raw weights are read,
and every string in that graph is checked or dropped before PyTorch sees it.
"""

import ast
import json
import re
from pathlib import PurePosixPath
from typing import Any

from edgemeter.formats import archives
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.reading import reading
from edgemeter.formats.torch import PYTORCH
from edgemeter.formats.torch.reader import choose_program
from edgemeter.graph.model import reading_op
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import MAX_TEXT_BYTES

_TARGET = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision)\.(?!\w*(file|save|print))\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_set_grad_enabled|wrap_with_autocast)|torch\.sym_\w+"
    r"|_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|neg|pow|eq|ne|lt|le|gt|ge|and_|or_)|math\.(trunc|floor|ceil)"
)
_SIZE_FUNCTIONS = (
    "Symbol Integer Float Rational Add Mul Pow Max Min Mod PythonMod FloorDiv CleanDiv CeilDiv floor ceiling "
    "FloorToInt CeilToInt TruncToInt ToFloat IntTrueDiv FloatTrueDiv PowByNatural Equality Unequality "
    "LessThan GreaterThan StrictLessThan StrictGreaterThan And Or Not"
)
_WORD = re.compile(r"[\w.+\-]*", re.ASCII)
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
_FIX = "Pass the model to edgemeter in Python"


def load_program(path: str, signature: str | None) -> Any:
    names = archives.zip_names(path)
    member = choose_program(path, names, signature)
    with reading(path, PYTORCH):
        with reading_op("program", member):
            document = _cleaned(path, "", json.loads(archives.zip_member(path, member, MAX_TEXT_BYTES)))
            _flatten_calls(document["graph_module"])
            weights, constants = (_tensors(path, member, kind, names) for kind in ("weights", "constants"))
        serde = need("torch._export.serde.serialize", path)
        with quietly():
            try:
                program = serde._bytes_to_dataclass(serde.ExportedProgram, json.dumps(document).encode())
                return serde.ExportedProgramDeserializer().deserialize(program, weights, constants, b"")
            except Exception as error:
                raise EdgemeterError(path, f"this PyTorch cannot read it ({brief(error, 160)})", _FIX) from error


def _cleaned(path: str, key: str, value: Any) -> Any:
    if key == "metadata" and isinstance(value, dict) and "nn_module_stack" in value:
        return _module_stack(str(value["nn_module_stack"]))
    if key in ("metadata", "guards_code", "module_call_graph", "treespec_namedtuple_fields"):
        return type(value)()
    if isinstance(value, dict):
        return {_cleaned(path, "", inner): _cleaned(path, inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(path, key, item) for item in value]
    if isinstance(value, str) and not _is_harmless(key, value):
        raise EdgemeterError(path, f"it holds {brief(value, 60)!r}, which could run code", _FIX)
    return value


def _module_stack(listed: str) -> dict[str, str]:
    """Of an op's metadata only this is kept, with every character that could mean something taken out."""
    entries = ([re.sub(r"[^\w.]", "_", part, flags=re.ASCII) for part in each.split(",")] for each in listed.split(";"))
    kept = ";".join(",".join(entry) for entry in entries if len(entry) == 3)
    return {"nn_module_stack": kept} if kept else {}


def _is_harmless(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_TARGET.fullmatch(text))
    if key in ("as_string", "as_strings"):  # an op's argument, such as an einsum's equation or an assertion's message
        return not re.search(r"[\"\\\n\r{}]", text)
    if key != "expr_str":
        return bool(_WORD.fullmatch(text)) or bool(re.fullmatch(r"[su]\d+|[\d su*+\-]+", text))
    try:
        parts = list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, MemoryError):
        return False
    plain = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub)
    return all(
        isinstance(part, plain)
        or (isinstance(part, ast.Name) and part.id in _SIZE_FUNCTIONS.split())
        or (isinstance(part, ast.Constant) and re.fullmatch(r"[a-z]{1,2}\d+|[\d.e+\-]+|True|False", str(part.value)))
        for part in parts
    )


def _flatten_calls(module: dict[str, Any]) -> None:
    """The stored structures can name modules to import, so the program takes and gives flat tuples instead."""

    def group(children: list[Any], kind: str = "tuple") -> dict[str, Any]:
        return {"type": f"builtins.{kind}", "context": "null" if kind == "tuple" else "[]", "children_spec": children}

    specs = module["signature"]["input_specs"]
    given = [
        spec.get("user_input") or spec["constant_input"]
        for spec in specs
        if {"user_input", "constant_input"} & set(spec)
    ]
    names = [
        each.get("name") or each["arg"].get("as_tensor", {}).get("name", f"arg_{i}") for i, each in enumerate(given)
    ]
    outputs = sum("user_output" in spec for spec in module["signature"]["output_specs"])
    signature = {
        "inputs": [],
        "outputs": [],
        "forward_arg_names": names,
        "in_spec": json.dumps([1, group([group([_LEAF] * len(names)), group([], "dict")])]),
        "out_spec": json.dumps([1, group([_LEAF] * outputs)]),
    }
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]


def _tensors(path: str, program: str, kind: str, names: list[str]) -> dict[str, Any]:
    torch, serde = need("torch", path), need("torch._export.serde.serialize", path)
    folder = PurePosixPath(program).parents[1] / "data" / kind
    listing = str(folder / f"{PurePosixPath(program).stem}_{kind}_config.json")
    entries = json.loads(archives.zip_member(path, listing, MAX_TEXT_BYTES))["config"] if listing in names else None
    if entries is None or any(entry["use_pickle"] for entry in entries.values()):
        raise EdgemeterError(path, f"its {kind} are pickled, and a pickle is never loaded", _FIX)
    found = {}
    for name, entry in entries.items():
        meta = entry["tensor_meta"]
        data = bytearray(archives.zip_member(path, str(folder / entry["path_name"])))
        dtype = serde.deserialize_scalar_type(meta["dtype"])
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.zeros(0, dtype=dtype)
        tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        found[_cleaned(path, "", name)] = torch.nn.Parameter(tensor, False) if entry["is_param"] else tensor
    return found
