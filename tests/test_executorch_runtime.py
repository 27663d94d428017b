"""Running ExecuTorch, writing its probes, converting to it, and predicting a module for it with no export."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import built, conv
from replays import executor_runner
from test_executorch import IMAGE, TOKENS, Cnn, encoder, lowered, quantized
from torch import nn

import edgemeter
from edgemeter.formats.executorch.exporting import as_exported
from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.verify import verify
from edgemeter.prepare.running import Runner
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target
from edgemeter.training.probes.specs import draw_net, runnable, specs_for

NOT_IN_THE_RUNTIME = ("lstm", "lrn", "l2_norm", "gather_nd")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).reshape(1, 12, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = nn.functional.scaled_dot_product_attention(*parts)
        return x + self.out(mixed.transpose(1, 2).reshape(x.shape))


def leaves_the_delegate():
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool2d(3, 1, 1), nn.BatchNorm2d(8)
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2), nn.Hardsigmoid())


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEMETER_HOME", str(folder))
        edgemeter.build(folder / "et.predictor", runtime="executorch", budget=10)
    return edgemeter.Predictor.load(folder / "et.predictor")


def test_every_probe_holds_its_work_and_runs():
    specs = [spec for spec in specs_for("pte") if not spec.generator.first]
    refused = []
    with Session(Target(RUNTIMES["executorch"], "xnnpack")) as session:
        for spec in specs:
            nets = [draw_net(spec, "pte", seed, 0.02) for seed in range(1 if spec.generator.whole else 3)]
            probes = [(key, *runnable(net, spec.name)) for key, net in enumerate(nets)]
            if not any(first_ms for first_ms, _ in session.try_out(probes)):
                refused.append(spec.generator.name)
                continue
            for net, (_, graph, _) in zip(nets, probes, strict=True):
                verify(graph)
                assert multiply_adds(graph) == multiply_adds(as_exported(net.graph())), spec.name
    assert set(refused) == set(NOT_IN_THE_RUNTIME)


def test_a_written_program_computes_what_its_ops_say():
    def build(net):
        x = net.pool(net.input((1, 2, 4, 6)), "max_pool", 2, 2)
        net.reduce(net.transpose(net.op("relu", [x]), (0, 3, 1, 2)), "sum", [1])

    path = built("pte", build)
    graph, x = edgemeter.load(path), np.random.default_rng(0).normal(size=(1, 2, 4, 6)).astype(np.float32)

    with Runner(graph) as run:
        (found,) = run([x])
    pooled = np.maximum(x.reshape(1, 2, 2, 2, 3, 2).max(axis=(3, 5)), 0)
    assert found == pytest.approx(pooled.transpose(0, 3, 1, 2).sum(axis=1, keepdims=True))


@pytest.mark.parametrize(("make", "example"), [(Cnn, IMAGE), (leaves_the_delegate, IMAGE), (Attention, TOKENS)])
def test_a_module_has_the_kernels_of_its_export(predictor, make, example):
    def heavy(found):
        return Counter(each.kind for each in found.kernels if not each.kind.startswith(("cast", "reshape/float32/")))

    program = torch.export.export(make().eval(), example)
    source, made = predictor.predict(program), predictor.predict(lowered(program, "net.pte"))
    assert heavy(source) == heavy(made)
    assert sum(each.macs for each in source.kernels) == sum(each.macs for each in made.kernels)
    assert any("portable kernels" in each for each in source.warnings) == (make is not Cnn)
    assert not (source.unsupported or (made.doubts and made.doubts[0].kind != "bounded"))


def test_a_quantized_module_is_priced_as_its_export_is(predictor):
    program = quantized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)), IMAGE)
    float_twin = torch.export.export(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)), IMAGE)
    results = predictor.predict(program), predictor.predict(float_twin, precision="int8")
    for found in (*results, predictor.predict(lowered(program, "q.pte"))):
        assert [each.kind for each in found.kernels if "conv" in each.kind] == [
            "conv/int8/narrow",
            "conv/int8/pointwise",
        ]


def test_a_file_with_no_delegate_is_priced_by_the_portable_kernels(predictor):
    program = torch.export.export(Cnn().eval(), IMAGE)
    slow, fast = (predictor.predict(lowered(program, "net.pte", is_delegated=each)) for each in (False, True))
    assert all("portable" in each.kind for each in slow.kernels[:-1])
    assert not any("portable" in each.kind for each in fast.kernels)


@pytest.mark.parametrize("model", ["tflite", "onnx", "network"])
def test_other_models_get_an_estimate(predictor, examples, model):
    net = edgemeter.Network()
    net.dense(net.global_pool(net.conv(net.input(32, 32), 16, 3, activation="relu")), 10)
    found = predictor.predict(examples.get(model, net), max_ms=1e6)
    assert found.verdict == ("unproven" if model == "tflite" else "fits")
    assert sum(each.macs for each in found.kernels) == edgemeter.inspect(examples.get(model, net)).macs


def test_a_module_is_converted_checked_and_measured_in_two_commands(cli):
    torch.export.save(torch.export.export(encoder().eval(), TOKENS), "model.pt2")
    (made,) = cli("convert", "model.pt2", "-o", "model.pte", "--json").records
    assert (made["format"], made["check"]["runtime"]) == ("pte", "executorch")
    assert made["check"]["samples"] > 0 and made["check"]["scaled_difference"] < 1e-3
    (found,) = cli("measure", "model.pte", "--profile", "--max-ms", "1000", "--duration", "0.05", "--json").records
    assert (found["setup"]["runtime"], found["setup"]["threads"], found["verdict"]) == ("executorch", 1, "fits")
    ops = [layer["op"] for layer in found["layers"]]
    assert ops.count("native_layer_norm.out") == 2 and any("Fully Connected" in op for op in ops)


def test_free_sizes_and_fixed_arguments_are_settled_before_the_export():
    class Scaled(nn.Module):
        def forward(self, x, times):
            return x.sin() * times

    sizes = ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Scaled(), (torch.ones(4, 8), 3), dynamic_shapes=sizes)
    done = edgemeter.convert(program, "fixed.pte", input_shapes={"x": (7, 8)})
    assert ([port.shape for port in done.inputs], done.check.obstacle) == ([(7, 8)], None)


def test_only_pytorch_converts_to_it(cli, examples):
    assert "only PyTorch models convert to .pte" in cli("convert", examples["onnx"], "-o", "model.pte").error
    assert not Path("model.pte").exists()


def test_it_is_evaluated_and_measured_over_ssh(predictor, sshd):
    path = conv("pte", size=(64, 64))
    found = edgemeter.measure(path, device=sshd.device, threads=2, duration=0.05)
    assert (found.setup.runtime, found.setup.threads, found.setup.runtime_version) == ("executorch", 2, "1.5.1")
    assert edgemeter.evaluate(predictor, [path], duration=0.05).count == 1


def test_executor_runner_gets_the_method_and_the_inputs():
    methods = {name: torch.export.export(nn.Linear(32, 32), TOKENS) for name in ("encode", "forward")}
    np.save("x.npy", np.ones((1, 12, 32), np.float32))
    asked = {"binary": executor_runner(), "threads": 2, "inputs": "x.npy", "duration": 0.1}
    found = edgemeter.measure(lowered(methods, "two.pte"), **asked)
    assert (found.latency_ms, found.setup.threads, found.setup.delegate, found.runs) == (5, 2, "xnnpack", 21)
    flags = dict(word.split("=") for word in Path("calls").read_text().splitlines()[-1].split())
    assert (flags["--method_name"], flags["--num_executions"]) == ("forward", "21")
    assert "--inputs" in flags


def test_a_runner_that_logs_nothing_is_named(cli):
    error = cli("measure", conv("pte"), "--binary", executor_runner(has_log=False)).error
    assert "EXECUTORCH_ENABLE_LOGGING" in error
