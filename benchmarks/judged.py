"""The real models that predictors are judged on. Nothing in the package knows of them.

`tuning.tsv` adds architectures to the zoo's tuning set. The `shared` set is `../shared/models`, MiniLM in float and
quantized, and the `light` models of the `onnx` package.
"""

import csv
import lzma
import shutil
import subprocess
import sys
from pathlib import Path

import onnx

import edgemeter

SHARED = Path(__file__).resolve().parents[2] / "shared" / "models"
ZOO = SHARED.with_name("zoo")
SETS = ("shared", "tuning", "report")
FORMATS = {"litert": "tflite", "onnxruntime": "onnx"}
OTHER_FORMATS = {"openvino": "onnx", "ncnn": "ncnn", "executorch": "pte"}
_AS_PTE = {"int8.tflite": "int8.pte", "qdq.onnx": "int8.pte", "dynamic.onnx": "dynamic.pte"}
DOWNLOADS = {
    "minilm.onnx": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized.onnx": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
}
INPUT_SHAPES = {
    "minilm.onnx": {"input_ids": (1, 128)},
    "minilm_quantized.onnx": {"input_ids": (1, 128)},
    "ppocr_v3_det.onnx": {"x": (1, 3, 320, 320)},
    "silero_vad.onnx": {"input": (1, 576), "state": (2, 1, 128)},
    "tiny_gpt2_past.onnx": {"input_ids": (1, 8), "attention_mask": (1, 12), "past_0": (2, 1, 4, 4, 8)},
}


def model_paths(runtime, scratch):
    """Every model for `runtime`. Those that need unpacking or downloading go to `scratch`."""
    if not SHARED.is_dir():
        sys.exit(f"The real models are not at {SHARED}.")
    scratch.mkdir(parents=True, exist_ok=True)
    suffix = (FORMATS | OTHER_FORMATS)[runtime]
    if suffix == "ncnn":
        return ncnn_paths(scratch / "ncnn")
    paths = {path.name: path for path in (SHARED / suffix).glob(f"*.{suffix}")}
    if suffix == "tflite":
        for packed in (SHARED / "keras").glob("*.xz"):
            paths[packed.stem] = scratch / packed.stem
            if not paths[packed.stem].exists():
                paths[packed.stem].write_bytes(lzma.decompress(packed.read_bytes()))
    else:
        light = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
        paths = {path.name: path for path in light.glob("*.onnx")} | paths
        for name, source in DOWNLOADS.items():
            paths[name] = scratch / name
            if not paths[name].exists():
                from huggingface_hub import hf_hub_download

                shutil.copy(hf_hub_download(*source), paths[name])
    return [paths[name] for name in sorted(paths)]


def ncnn_paths(folder):
    """The networks of ncnn's own benchmark. It runs them with no weights."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts" / "catalogue"))
    import networks

    folder.mkdir(exist_ok=True)
    paths = []
    for name in networks.ncnn_graphs():
        text, shape = networks.ncnn_param(name)
        paths.append(path := folder / f"{name}.param")
        path.write_text(text)
        INPUT_SHAPES[path.name] = {"": shape}
    return paths


def load(path):
    return edgemeter.load(path, input_shapes=INPUT_SHAPES.get(path.name))


def zoo_rows(name):
    """The zoo's, and then any of our own."""
    tables = filter(Path.exists, (folder / f"{name}.tsv" for folder in (ZOO, Path(__file__).parent)))
    readers = (csv.DictReader(x.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE) for x in tables)
    return [row for reader in readers for row in reader]


def forms_of(row, suffix):
    """The tables list no `.pte` files, so those take the quantizations of the other formats."""
    listed = row["forms"].split()
    if suffix == ".pte":
        return ["float.pte", *sorted({_AS_PTE[form] for form in listed if form in _AS_PTE})]
    return [form for form in listed if form.endswith(suffix)]


def zoo_paths(name, runtime, scratch, only=None):
    """Architectures from timm and transformers, which the zoo's script exports once. It names those that fail.

    `only` names a few, which are wanted in float.
    """
    folder, suffix = scratch / "zoo" / name, f".{(FORMATS | OTHER_FORMATS)[runtime]}"
    rows = [row | {"forms": " ".join(forms_of(row, suffix))} for row in zoo_rows(name)]
    rows = [row | {"forms": f"float{suffix}"} for row in rows if row["name"] in only] if only else rows
    paths = [folder / f"{row['name']}.{form}" for row in rows for form in row["forms"].split()]
    if not all(path.exists() for path in paths):
        folder.mkdir(parents=True, exist_ok=True)
        table = folder / f"wanted{suffix}.tsv"
        table.write_text("".join("\t".join(cells) + "\n" for cells in (rows[0], *(row.values() for row in rows))))
        script = Path(__file__).with_name("export_pte.py") if suffix == ".pte" else ZOO / "export.py"
        subprocess.run([sys.executable, script, table, folder], check=False)
    return [path for path in paths if path.exists()]


def paths_in(name, runtime, scratch):
    if name == "shared":
        return [] if runtime == "executorch" else model_paths(runtime, scratch)
    return [] if runtime == "ncnn" else zoo_paths(name, runtime, scratch)


def group_of(name, path):
    """Of a file of the zoo. Quantized files are a group of their own."""
    model, form, _ = Path(path).name.rsplit(".", 2)
    if form not in ("float", "legacy"):
        return "quantized"
    return next(row["group"] for row in zoo_rows(name) if row["name"] == model)
