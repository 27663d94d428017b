"""`.pte` files from the real exporter."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from helpers import LITERT
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import edgemeter
from edgemeter.graph.verify import verify
from edgemeter.records.errors import InternalError

IMAGE, TOKENS = (torch.ones(1, 3, 32, 24),), (torch.ones(1, 12, 32),)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, (3, 5), (2, 1), (1, 2)), nn.BatchNorm2d(16), nn.ReLU6())
        self.mixer = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 2, 2, 16), nn.ReLU(), nn.Conv2d(16, 16, 1, groups=2))
        self.up = nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(32, 8, 2, 2), nn.Hardswish())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10), nn.Softmax(-1))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.up(torch.cat([x, x + self.mixer(x)], 1)))


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)


def lowered(programs, path, *, is_delegated=True):
    edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()] * is_delegated)
    Path(path).write_bytes(edge.to_executorch().buffer)
    return str(path)


def quantized(module, example, **options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, **options)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.export(module.eval(), example).module(), quantizer)
    observed(*example)
    return torch.export.export(convert_pt2e(observed), example)


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return lowered(torch.export.export(Cnn().eval(), IMAGE), tmp_path_factory.mktemp("pte") / "cnn.pte")


@pytest.mark.parametrize("is_delegated", [True, False])
@pytest.mark.parametrize(("make", "example"), [(Cnn, IMAGE), (encoder, TOKENS)])
def test_it_holds_the_work_of_its_source(make, example, is_delegated):
    program = torch.export.export(make().eval(), example)
    path = lowered(program, "net.pte", is_delegated=is_delegated)
    found, source = edgemeter.inspect(path), edgemeter.inspect(program)
    verify(edgemeter.load(path))
    assert found.macs == source.macs
    assert found.parameters == pytest.approx(source.parameters, 0.08)
    assert [port.shape for port in found.inputs + found.outputs] == [x.shape for x in source.inputs + source.outputs]
    assert any(name.startswith("XNN") for name in found.op_types) == is_delegated
    assert edgemeter.predict(path, LITERT).unsupported == ()


def test_windows_and_fused_clamps(cnn):
    stem, depthwise, grouped, _ = (node for node in edgemeter.load(cnn).nodes if node.op.family == "conv")
    assert (stem.attrs.kernel, stem.attrs.strides, stem.attrs.pads) == ((3, 5), (2, 1), (1, 2, 1, 2))
    assert (depthwise.op, depthwise.attrs.dilations, depthwise.activation) == ("depthwise_conv", (2, 2), "relu")
    assert (grouped.attrs.groups, grouped.activation) == (2, None)


@pytest.mark.parametrize(("options", "kind"), [({}, "dense/int8/"), ({"is_dynamic": True}, "dense/dynamic/")])
def test_a_quantized_program_is_priced_in_its_own_types(options, kind):
    path = lowered(quantized(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), TOKENS, **options), "q.pte")
    assert [each.kind for each in edgemeter.predict(path, LITERT).kernels if "dense" in each.kind] == [kind] * 2
    assert edgemeter.inspect(path).macs == 12 * (32 * 64 + 64 * 8)


def test_ops_that_fell_back_are_named_and_methods_are_signatures():
    delegated, partly = (nn.Sequential(nn.Linear(32, 32), last) for last in (nn.Sigmoid(), nn.LayerNorm(32)))
    methods = {"forward": partly, "gate": delegated}
    path = lowered({name: torch.export.export(each, TOKENS) for name, each in methods.items()}, "two.pte")
    assert any("no delegate took 1 native_layer_norm" in each for each in edgemeter.inspect(path).warnings)
    gate = edgemeter.inspect(path, signature="gate")
    assert (gate.signatures, gate.warnings) == (("forward", "gate"), ())
    with pytest.raises(edgemeter.EdgemeterError, match="forward, gate"):
        edgemeter.inspect(path, signature="other")


def test_another_backend_is_named_and_has_no_bound():
    path = lowered(torch.export.export(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)), TOKENS), "net.pte")
    Path("other.pte").write_bytes(Path(path).read_bytes().replace(b"XnnpackBackend", b"UnheardBackend"))
    graph, found = edgemeter.load("other.pte"), edgemeter.predict("other.pte", LITERT, max_ms=1e6)
    assert all(node.inputs and node.outputs for node in graph.nodes)
    assert (found.unsupported, found.verdict) == (("UnheardBackend",), "unproven")


def test_no_other_runtime_vouches_for_it(cnn):
    found = edgemeter.predict(cnn, LITERT, max_ms=1e6)
    assert found.verdict == "unproven"
    assert "wrong_format" in [doubt.code for doubt in found.doubts]


def test_reading_needs_no_pytorch(cnn):
    script = f"import edgemeter, sys; edgemeter.inspect({cnn!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_damage_is_an_error_about_the_file(cnn):
    whole, draw, refused = Path(cnn).read_bytes(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(whole[: draw.choice((len(whole), len(whole), draw.randrange(8, len(whole))))])
        for _ in range(6):
            data[draw.randrange(8, len(data)) if len(data) > 8 else 0] = draw.choice((0, 1, 255, draw.randrange(256)))
        Path("damaged.pte").write_bytes(data)
        try:
            edgemeter.inspect("damaged.pte")
            edgemeter.predict("damaged.pte", LITERT)
        except edgemeter.EdgemeterError as error:
            assert not isinstance(error, InternalError), error
            refused += 1
    assert 200 < refused < 600
