"""Quantizes and converts every model in a folder to every target, and counts what each result keeps.

    python benchmarks/rewrites.py ../shared/models

The results are read with the runtimes' own interfaces, not with edgemeter's readers.
"""

import argparse
import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

KINDS = ("int8", "dynamic", "fp16")
# Sizes for the dimensions that these files leave free.
SHAPES = {
    "ppocr_v3_det.onnx": ["x=1,3,96,128"],
    "silero_vad.onnx": ["input=1,576", "state=2,1,128"],
    "tiny_gpt2_past.onnx": ["input_ids=1,8", "attention_mask=1,12", "past_0=2,1,4,4,8"],
    "fsrcnn_x2.pb": ["1,32,32,1"],
    "mtcnn.pb": ["input=64,64,3"],
}


def tflite_facts(path):
    from ai_edge_litert import schema_py_generated as schema

    data = path.read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data, 0)

    def names(subgraph, slots):
        return [subgraph.tensors[slot].name for slot in (() if slots is None else slots)]

    def stored(index):
        buffer = model.buffers[index]
        return (
            data[buffer.offset :][: buffer.size]
            if buffer.offset
            else b""
            if buffer.data is None
            else bytes(buffer.data)
        )

    def entries(signature, side):
        return [
            (each.name, *names(model.subgraphs[signature.subgraphIndex], [each.tensorIndex])) for each in side or ()
        ]

    files = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
    return {
        "inputs and outputs": [(g.name, names(g, g.inputs), names(g, g.outputs)) for g in model.subgraphs],
        "signatures": [
            (s.signatureKey, entries(s, s.inputs), entries(s, s.outputs)) for s in model.signatureDefs or ()
        ],
        "metadata": [model.description, *((each.name, stored(each.buffer)) for each in model.metadata or ())],
        "appended files": files and {name: files.read(name) for name in files.namelist()},
        "state": sum(bool(tensor.isVariable) for subgraph in model.subgraphs for tensor in subgraph.tensors or ()),
    }


def onnx_facts(path):
    import onnx

    model = onnx.load(path)
    stored = {each.name for each in model.graph.initializer}
    return {
        "inputs and outputs": [each for each in (*model.graph.input, *model.graph.output) if each.name not in stored],
        "metadata": (list(model.metadata_props), model.doc_string, model.model_version, model.graph.name),
    }


def losses(source, result, record, described):
    """What the result lacks, unless the command named it."""
    said = " ".join(record["notes"] + record["warnings"])
    if source.suffix == result.suffix != ".json":
        facts = tflite_facts if source.suffix == ".tflite" else onnx_facts
        before, after = facts(source), facts(result)
        lost = [key for key in before if before[key] != after[key]]
        is_small = record["bytes_before"] < 100_000  # mostly structure, which QDQ pairs add to
        return lost + ["size"] * (
            record["bytes_after"] > 0.9 * record["bytes_before"]
            and not is_small
            and not re.search("float32|no smaller", said)
        )
    if result.suffix == ".json" or not described:
        return []
    lost = [
        name
        for name in described["signatures"]
        if name != described["signature"] and name not in said and "more left out" not in said
    ]
    for side in ("inputs", "outputs") if described["signature"] else ():
        wanted = [port["name"] for port in described[side] if f"input {port['name']}" not in said]
        lost += [side] * ([port["name"] for port in record[side]] != wanted)
    return lost


def edgemeter(*words):
    done = subprocess.run(
        [sys.executable, "-m", "edgemeter", *map(str, words), "--json"], capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    return json.loads(lines[0]) if lines and "Traceback" not in done.stderr else {"crash": done.stderr[-300:]}


def jobs(source):
    """Every target that the model's format has. The others are refused before any work, alike for every model."""
    own = source.suffix[1:]
    for ending in [own] if own in ("tflite", "onnx") else [] if own == "json" else ["tflite", "onnx"]:
        yield from ((ending, ["quantize", "--to", kind, "--duration", "10ms"]) for kind in KINDS)
    for ending in ["json"] if own in ("tflite", "onnx", "json") else ["json", "tflite", "onnx"]:
        yield ending, ["convert"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*/*", help="a glob inside the folder")
    options, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for source in sorted(options.folder.glob(options.only)):
            if source.suffix == ".xz":
                (unpacked := Path(scratch, source.stem)).write_bytes(lzma.decompress(source.read_bytes()))
                source = unpacked
            shapes = [f"--input-shape={each}" for each in SHAPES.get(source.name, ())]
            described = None if source.suffix in (".tflite", ".onnx") else edgemeter("inspect", source, *shapes)
            for ending, command in jobs(source):
                result, start = Path(scratch, f"result.{ending}"), time.monotonic()
                record = edgemeter(*command, source, *shapes, "-o", result)
                if "check" in record:
                    lost = losses(source, result, record, described if "signatures" in (described or ()) else None)
                    outcome = f"LOST {', '.join(lost)}" if lost else "kept"
                    sizes = f"{record['bytes_before']} -> {record['bytes_after']}"
                    more = [
                        sizes,
                        record["check"]["scaled_difference"],
                        record["check"]["same_top_class"],
                        record["warnings"],
                    ]
                else:
                    outcome, more = (
                        "refused" if "error" in record else "CRASHED",
                        [record.get("error") or record["crash"]],
                    )
                counts[command[0], outcome] += 1
                print(source.name, *command[:3], ending, f"{time.monotonic() - start:.0f}s", outcome, *more, flush=True)
    print(*(f"{command}: {count} {outcome}" for (command, outcome), count in sorted(counts.items())), sep="\n")
    sys.exit(any(outcome not in ("kept", "refused") for _, outcome in counts))


if __name__ == "__main__":
    main()
