"""Reading language models: GGUF against the `gguf` package and llama.cpp's own tools, and configs."""

import csv
import json
import random
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import gguf
import pytest
from decoders import MAC, MIXTURE, SMALL, config, gguf_file, llama_tool
from helpers import SHARED, needs_shared

import edgemeter
from edgemeter.formats.language.forward import Batch, graph_of
from edgemeter.formats.language.header import TYPE_NUMBERS, stored_bytes
from edgemeter.formats.language.sizes import Sizes
from edgemeter.records.errors import InternalError

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


# The counts are those of the models that transformers 5.27 makes of these configs.
@pytest.mark.parametrize(
    ("model_type", "keys", "count"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 2_190_720),
        ("mistral", {}, 2_184_960),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, 5_726_976),
        ("qwen2", {"tie_word_embeddings": True}, 1_930_112),
        ("qwen3", {}, 3_660_288),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 384, "sliding_window": 0}, 3_666_048),
        ("qwen3_moe", EXPERTS, 2_779_584),
        ("phi", {}, 1_797_224),
        ("phi3", {}, 2_184_960),
        ("gemma", {}, 5_369_600),
        ("gemma2", {}, 5_371_136),
        ("gemma3_text", {}, 5_372_672),
    ],
)
def test_a_config_has_the_parameters_that_transformers_gives_it(model_type, keys, count):
    assert edgemeter.inspect(config(model_type=model_type, **keys)).parameters == count


@needs_shared
def test_published_models_have_their_published_parameters():
    keys = "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "experts", "active_experts"
    with open(SHARED.parent / "data/llm-edge/architectures.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["family"].startswith(("llama", "qwen", "gemma", "phi"))]
    assert len(rows) > 25
    for row in rows:
        graph = graph_of("model", Sizes(row["family"], *(int(row[key]) for key in keys)).decoder("Q4_K_M"), Batch(1))
        assert edgemeter.inspect(graph).parameters == int(row["parameters"]), row["arch"]


@pytest.mark.parametrize(("sizes", "recipe"), [(SMALL, "Q4_K_M"), (SMALL, "BF16"), (MIXTURE, "Q5_K_S")])
def test_tensors_are_those_that_the_gguf_package_reads(sizes, recipe):
    tensors = gguf.GGUFReader(path := gguf_file(sizes, recipe)).tensors
    ours = edgemeter.load(path).decoder.weights
    assert edgemeter.inspect(path).parameters == sum(each.n_elements for each in tensors)
    assert {name: (TYPE_NUMBERS[each.dtype], stored_bytes(each)) for name, each in ours.items()} == {
        each.name: (each.tensor_type, each.n_bytes) for each in tensors
    }


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q4_K_S", "Q5_K_M", "Q3_K_M", "Q2_K", "Q4_0", "Q8_0", "IQ4_XS"])
@pytest.mark.parametrize("sizes", [SMALL._replace(layers=8, ffn=256), SMALL._replace(hidden=96, ffn=256, tied=True)])
def test_weights_get_the_types_that_llama_quantize_gives(sizes, recipe):
    command = [llama_tool("llama-quantize"), gguf_file(sizes, "F16"), "made.gguf", recipe, "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert edgemeter.load("made.gguf").decoder.weights == sizes.decoder(recipe).weights


def test_a_config_predicts_as_its_file_does():
    ours, theirs = edgemeter.predict(config(), MAC, weights="q4_k_m"), edgemeter.predict(gguf_file(), MAC)
    assert (ours.latency_ms, ours.memory_mb) == pytest.approx((theirs.latency_ms, theirs.memory_mb))


def test_a_split_file(cli):
    command = [llama_tool("llama-gguf-split"), "--split-max-tensors", "12", whole := gguf_file(), "part"]
    subprocess.run(command, check=True, capture_output=True)
    first, second, last = sorted(Path().glob("part-*"))
    assert edgemeter.load(first).decoder == edgemeter.load(whole).decoder
    assert f"Name {first}" in cli("inspect", second).error
    last.unlink()
    assert last.name in cli("inspect", first).error
    last.touch()
    assert last.name in cli("inspect", first).error


def test_unknown_architectures_are_refused_by_name(cli):
    assert (
        "the architecture mamba" in cli("inspect", config(model_type="mamba", architectures=["MambaForCausalLM"])).error
    )
    Path("rwkv.gguf").write_bytes(Path(gguf_file()).read_bytes().replace(b"llama", b"rwkv7"))
    assert "the architecture rwkv7" in cli("inspect", "rwkv.gguf").error


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:100], "its header runs past the end"),
        (lambda data: data[:-100], "bytes that it states"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "tensors"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
    ],
)
def test_damage_is_named(cli, change, cause):
    Path("bad.gguf").write_bytes(change(Path(gguf_file()).read_bytes()))
    assert cause in cli("inspect", "bad.gguf").error


@pytest.mark.parametrize("keys", [{"hidden_size": -1}, {"num_hidden_layers": 10**9}, {"num_key_value_heads": 3}])
def test_an_absurd_config_is_refused(cli, keys):
    assert "hf" in cli("inspect", config(**keys)).error


def test_a_config_that_was_saved_on_windows():
    clean, path = edgemeter.inspect(config()).parameters, Path("hf/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert edgemeter.inspect("hf:hf").parameters == clean


def test_a_mutated_header_gives_a_result_or_an_error():
    data = Path(gguf_file(Sizes("qwen3moe", 1, 32, 32, 2, 1, 16, 8, False, 2, 1), "Q8_0")).read_bytes()
    predictor, refused = edgemeter.Predictor.load(MAC), 0
    for seed in range(300):
        draw, mutant = random.Random(seed), bytearray(data)
        mutant[draw.randrange(4, data.index(b"ffn_gate_inp") + 60)] = draw.choice((0, 1, 9, 127, 255))
        Path("mutant.gguf").write_bytes(mutant)
        with suppress(edgemeter.EdgemeterError):
            try:
                assert predictor.predict("mutant.gguf", prompt_tokens=4, new_tokens=2).latency_ms > 0
            except InternalError as error:
                pytest.fail(f"{seed}: {error}")
            continue
        refused += 1
    assert 100 < refused < 300
