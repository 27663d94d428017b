"""Exports a table of the zoo to `.pte` files, as ExecuTorch's manual does: export_pte.py TABLE FOLDER.

The forms are `float`, and XNNPACK's `int8` and `dynamic`. A float one's source is kept beside it, as a `.pt2` file.
"""

import csv
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "shared" / "zoo"))

import export as zoo
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantized(program, x, is_dynamic):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    observed = prepare_pt2e(program.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    observed(x)
    return torch.export.export(convert_pt2e(observed), (x,))


def export(row, form, path):
    model, x = zoo.construct(row)
    program = torch.export.export(model, (x,))
    if form == "float":
        torch.export.save(program, path.with_suffix(".pt2"))
    else:
        program = quantized(program, x, form == "dynamic")
    path.write_bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def main(table, folder):
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    for row in rows:
        for name in row["forms"].split():
            path = Path(folder, f"{row['name']}.{name}")
            refusal = path.with_suffix(".refused")
            if path.exists() or refusal.exists():
                continue
            try:
                export(row, name.removesuffix(".pte"), path)
            except Exception as error:  # the exporter has many types of its own
                refusal.write_text(repr(error)[:300])
                print("FAILED", path.name, refusal.read_text(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
