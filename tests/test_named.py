"""Models by name, modules with example inputs, and PyTorch to TFLite."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ONNXRUNTIME_2, PHONE
from torch import nn

import edgemeter
from edgemeter.formats.extras import need

BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
TINY = "timm:test_resnet"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Nothing here may fetch a file."""

    def refuse(*_, **__):
        raise OSError("the network is down")

    monkeypatch.setattr(need("huggingface_hub", "a test"), "hf_hub_download", refuse)


def bert_folder(**more):
    library = need("transformers", "a test")
    model = library.BertForSequenceClassification(library.BertConfig(**BERT)).eval()
    model.save_pretrained("bert")
    Path("bert/config.json").write_text(json.dumps(json.loads(Path("bert/config.json").read_text()) | more))
    return model


def test_picking_a_backbone_for_two_devices_takes_one_command(cli):
    names, devices = ("timm:mobileone_s0", "torchvision:resnet18"), ("pi5-ncnn-4threads", "pixel4-tflite-1large")
    options = [word for each in devices for word in ("--predictor", each)]
    result = cli("predict", *names, *options, "--dim", "side=160,224", "--max-ms", "30", "--json")
    found = {(each["model"], each["dims"]["side"], each["predictor"]): each for each in result.records}
    assert len(found) == 8 and {"fits", "over"} <= {each["verdict"] for each in found.values()}
    assert found[names[1], 160, devices[1]]["latency_ms"] < found[names[1], 224, devices[1]]["latency_ms"]
    assert "training branches were merged" in found[names[0], 224, devices[0]]["warnings"][0]


def test_a_name_counts_as_its_library_does():
    found, module = (
        edgemeter.inspect("torchvision:squeezenet1_1", dims={"batch": 2, "side": 64}),
        need("torchvision.models", "").squeezenet1_1(),
    )
    assert (found.model, found.inputs[0].shape) == ("torchvision:squeezenet1_1", (2, 3, 64, 64))
    assert found.parameters == sum(each.numel() for each in module.parameters())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("inspect timm:resnet81", "Use one such as resnet18"),
        ("inspect torchvision:nothing", "no model of this name"),
        ("inspect hf:no/such", "could not be downloaded"),
        ("inspect timm:hf-hub:a/b", "no model of this name"),
        ("convert timm:resnet18 -o m.onnx", "--random-weights"),
        ("convert torchvision:resnet18 -o m.onnx", "pickles"),
    ],
)
def test_a_missing_name_or_network_is_one_line(cli, arguments, words):
    assert words in cli(*arguments.split()).error


def test_a_missing_extra_is_one_line_and_the_base_imports_no_pytorch(examples):
    script = "import sys; sys.modules.update(dict.fromkeys(('torch', 'torchvision', 'timm')))\n"
    script += "from edgemeter.cli import main; main()"

    def run(model):
        command = [sys.executable, "-c", script, "predict", model, "--predictor", "pixel4-tflite-1large"]
        return subprocess.run(command, capture_output=True, text=True)

    assert run(examples["onnx"]).returncode == 0
    (line,) = run(TINY).stderr.splitlines()
    assert "pip install" in line


def test_a_folder_is_converted_with_its_own_weights_and_none_of_its_code_runs(cli):
    import onnxruntime

    model = bert_folder(auto_map={"AutoModel": "evil.Model", "AutoConfig": "evil.Config"})
    Path("bert/evil.py").write_text("open('ran', 'w')")
    edgemeter.convert("hf:bert", "bert.onnx", dims={"sequence": 8})
    feeds = {"input_ids": np.arange(8)[None], "attention_mask": np.ones((1, 8), np.int64)}
    (ours,) = onnxruntime.InferenceSession("bert.onnx").run(None, feeds)
    assert ours == pytest.approx(model(torch.arange(8)[None]).logits.detach().numpy(), abs=1e-5)
    by_name, by_file = edgemeter.predict("hf:bert", ONNXRUNTIME_2, dims={"sequence": 8}), edgemeter.inspect("bert.onnx")
    assert not by_name.unsupported and sum(each.macs or 0 for each in by_name.kernels) == by_file.macs
    Path("bert/model.safetensors").unlink()
    torch.save(model.state_dict(), "bert/pytorch_model.bin")
    assert "no safetensors" in cli("convert", "hf:bert", "-o", "b.onnx").error
    bert_folder(model_type="evil", auto_map={"AutoConfig": "evil.Config"})
    assert "own code is never run" in cli("inspect", "hf:bert").error and not Path("ran").exists()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop, self.head = nn.Embedding(20, 16), nn.Dropout(), nn.Linear(16, 3)

    def forward(self, words, keep, scale=1.0):
        return {"tags": self.head(self.drop(self.table(words))) * keep[..., None] * scale}


def test_a_module_takes_examples_of_any_type_and_is_left_as_it_was():
    module, examples = (
        Tagger().train(),
        {"words": np.arange(6)[None], "keep": torch.ones(1, 6, dtype=torch.bool), "scale": 2.0},
    )
    module.head.eval()
    before = {name: each.clone() for name, each in module.state_dict().items()}
    model = edgemeter.TorchModel(module, examples, "tagger")
    assert edgemeter.predict(model, PHONE).model == "tagger"
    for ending in ("onnx", "tflite"):
        found = edgemeter.convert(model, f"tagger.{ending}")
        assert [each.name for each in found.inputs] == ["words", "keep"] and found.check.samples > 0
    assert "head" in [each.module for each in edgemeter.predict("tagger.tflite", PHONE).kernels]
    assert (module.training, module.drop.training, module.head.training) == (True, True, False)
    assert all(torch.equal(each, before[name]) for name, each in module.state_dict().items())


def test_a_module_keeps_its_name_and_its_training_branches():
    module = need("timm", "a test").create_model("repvgg_a0")
    count, found = len(list(module.modules())), edgemeter.inspect(module, input_shapes=(1, 3, 32, 32))
    assert (found.model, found.op_types.get("add"), len(list(module.modules()))) == ("repvgg_a0", None, count)


def test_training_branches_that_cannot_be_merged_draw_a_warning():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

        def forward(self, x):
            return torch.relu(self.wide(x) + self.narrow(x))

    assert "training form" in edgemeter.inspect(Branches(), input_shapes=(1, 4, 8, 8)).warnings[0]


@pytest.mark.parametrize("ending", ["onnx", "tflite"])
def test_from_a_name_to_a_checked_int8_file_and_its_memory(cli, ending):
    np.save("samples.npy", np.random.default_rng(0).normal(size=(16, 3, 32, 32)).astype(np.float32))
    options = "--random-weights --dim side=32 --to int8 --data samples.npy --min-agreement 0.5 --duration 0.02 --json"
    (found,) = cli("quantize", TINY, *options.split(), "-o", f"int8.{ending}").records
    assert found["check"]["agreement"] >= 0.5 and (found["check"]["held_out"], found["check"]["samples"]) == (True, 8)
    assert found["bytes_after"] < 0.6 * found["bytes_before"]
    assert cli("predict", f"int8.{ending}", "--predictor", ONNXRUNTIME_2, "--json").records[0]["memory_mb"] > 0
