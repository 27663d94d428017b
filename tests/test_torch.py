import json
import random
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import PHONE, kernels_of, refusal_allowed
from torch import nn
from torch.nn import functional

import edgemeter
from edgemeter.formats.torch.reader import read_program
from edgemeter.formats.torch.sizes import size_of

IMAGE = (1, 3, 24, 24)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 5, padding="same", groups=8), nn.MaxPool2d(3, 1, 1), nn.Dropout())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))

    def forward(self, image, unused=None):
        x = self.stem(image)
        y = self.body(x)
        y = y * functional.relu6(y + 3) / 6
        return self.head(torch.cat([x + y, functional.interpolate(functional.avg_pool2d(y, 2), scale_factor=2)], 1))


def exported(module, *shapes, path="model.pt2", **options):
    torch.export.save(torch.export.export(module.eval(), tuple(map(torch.zeros, shapes)), **options), path)
    return path


def test_a_module_its_export_and_its_onnx_have_the_same_kernels():
    module = Small()
    expected = kernels_of(module, input_shapes={"image": IMAGE})
    assert module.training and module.stem[1].num_batches_tracked == 0
    assert sum(kind.startswith("hard_swish") for kind, *_ in expected) == 1
    program = torch.export.export(module.eval(), (torch.zeros(IMAGE),))
    torch.onnx.export(module, (torch.zeros(IMAGE),), "model.onnx", verbose=False)
    for form in (exported(module, IMAGE), program, program.run_decompositions(), "model.onnx"):
        assert kernels_of(form) == expected, form


def test_an_export_is_read_without_pytorch_or_its_pickles():
    with zipfile.ZipFile(exported(Small(), IMAGE)) as whole, zipfile.ZipFile("bare.pt2", "w") as bare:
        for name in whole.namelist():
            bare.writestr(name, whole.read(name) if name.endswith("model.json") else b"not a pickle")
    script = "import sys, edgemeter; print(edgemeter.inspect('bare.pt2').macs, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        str(144 * 8 * 52 + 64),
        "False",
    ]


def test_a_checkpoint_is_refused(cli):
    torch.save(Small().state_dict(), "weights.pt")
    assert "pickle, which is never loaded" in cli("inspect", "weights.pt").error


def test_dynamic_sizes(cli):
    half = torch.export.Dim("half", min=4, max=100)
    module = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1))
    path = exported(module, (2, 3, 24, 24), dynamic_shapes=({0: torch.export.Dim("batch"), 2: 2 * half},))
    assert "--input-shape input=1,3,N,24" in cli("inspect", path).error
    assert edgemeter.inspect(path, input_shapes={"": (1, 3, 40, 24)}).outputs[0].shape == (1, 8, 20, 12)
    assert "not exported to take" in cli("inspect", path, "--input-shape", "1,3,41,24").error


@pytest.mark.parametrize("text", ["__import__('os').getpid()", "Pow(Integer(9), Integer(8)).real", "Symbol('u0')"])
def test_a_size_is_never_run_as_code(text):
    assert size_of({"as_expr": {"expr_str": text}}, {}) is None


def test_transformers_and_recurrent_layers_are_priced():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    graph = edgemeter.load(layer, input_shapes={"src": (1, 10, 16)})
    assert edgemeter.inspect(graph).macs == 10 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 10 * 16)
    found = edgemeter.predict(graph, PHONE)
    assert not found.unsupported
    assert any("is no CNN" in warning for warning in found.warnings)
    lstm = nn.LSTM(4, 8, num_layers=2, batch_first=True)
    assert edgemeter.inspect(lstm, input_shapes={"": (1, 7, 4)}).macs == 7 * 32 * (12 + 16)


def test_branches_and_blocks_without_gradients():
    class Gated(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                x = x @ x
            return torch.cond(x.sum() > 0, lambda x: x @ x @ x, lambda x: x @ x, (x,))

    assert edgemeter.inspect(Gated(), input_shapes={"x": (4, 4)}).macs == 3 * 64


def test_errors_say_what_to_do():
    with pytest.raises(edgemeter.EdgemeterError, match=r"input_shapes=\{'image'"):
        edgemeter.load(Small())
    with pytest.raises(edgemeter.EdgemeterError, match=r"torch\.export failed"):
        edgemeter.load(Small(), input_shapes={"": (1, 5, 24, 24)})


def test_mutated_exports_give_a_result_or_an_error():
    with zipfile.ZipFile(exported(Small(), IMAGE)) as archive:
        text = archive.read(next(name for name in archive.namelist() if name.endswith("model.json")))
    assert read_program("whole", text, {}).nodes
    draw, answered, predictor = random.Random(0), 0, edgemeter.Predictor.load(PHONE)
    for _ in range(400):
        document = json.loads(text)
        holder = document["graph_module"]["graph"][draw.choice(("nodes", "tensor_values"))]
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key]) or draw.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = draw.choice((None, -1, 0, 2.5, 10**30, "x", [], {}))
        with zipfile.ZipFile("mutant.pt2", "w") as archive:
            archive.writestr("a/models/model.json", json.dumps(document))
        with refusal_allowed():
            assert 0 < predictor.predict("mutant.pt2").latency_ms < float("inf")
            answered += 1
    assert 0 < answered < 400


class Patches(nn.Module):
    def forward(self, image):
        rows, columns = torch.meshgrid(torch.arange(24.0), torch.linspace(0, 1, 24), indexing="ij")
        patches = functional.unfold(image + (rows + columns + torch.eye(24)), 2, stride=2)
        return functional.fold(patches.relu(), (24, 24), 2, stride=2)


def test_a_detectors_grid_is_a_constant_and_patches_are_copies():
    found = edgemeter.predict(Patches(), PHONE, input_shapes={"image": IMAGE})
    assert not found.unsupported and {"meshgrid", "eye", "linspace"} <= found.free.keys()
    assert {"im2col", "col2im"} <= {kernel.op for kernel in found.kernels}
