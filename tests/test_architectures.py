"""Each architecture of language model, against transformers, gguf and llama.cpp."""

import json
import re
import subprocess
from itertools import takewhile
from pathlib import Path

import gguf
import pytest
from decoders import MAC, llama_tool

import edgemeter
from edgemeter.formats.extras import need
from edgemeter.formats.language.config_keys import text_config
from edgemeter.formats.language.config_sizes import sizes_of
from edgemeter.formats.language.defaults import MODEL_TYPES
from edgemeter.formats.language.forward import Batch, graph_of
from edgemeter.formats.language.header import TYPE_NUMBERS
from edgemeter.formats.language.writer import write_gguf
from edgemeter.records.tokens import Cache

SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 512, "vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 128}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128}
GEMMA = {"vocab_size_per_layer_input": 1024, "num_hidden_layers": 12, "num_kv_shared_layers": 6}
CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
CASES = {
    "smollm3": {},
    "ernie4_5": {},
    "ministral3": {},
    "granite": {},
    "granitemoe": {},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "granitemoehybrid dense": MAMBA
    | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0},
    "qwen2_vl_text": {},
    "qwen3_vl_text": {},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | MIXTURE,
    "qwen3_next": DELTA | MIXTURE,
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS | MIXTURE,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 512, "mamba_rms_norm": True},
    "nemotron_h": {"hybrid_override_pattern": "M-*-", "mamba_num_heads": 8, "n_groups": 2},
    "gemma3n_text": GEMMA | {"num_hidden_layers": 30, "num_kv_shared_layers": 10},
    "gemma4_text": GEMMA | {"use_double_wide_mlp": True},
    "gemma4_text mixture": {
        "num_hidden_layers": 6,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 256,
    },
}


def keys_of(case):
    return SMALL | CASES[case] | {"model_type": case.split()[0]}


def folder_of(keys):
    Path("hf").mkdir(exist_ok=True)
    Path("hf/config.json").write_text(json.dumps(keys))
    return "hf:hf"


def file_of(case, recipe="Q4_K_M", path="model.gguf"):
    architecture, defaults = MODEL_TYPES[case.split()[0]]
    config = text_config(keys_of(case), defaults)
    sizes = sizes_of(case, architecture, config, tied=config.tie_word_embeddings)
    # llama.cpp wants Gemma 3n's unused key and value matrices too.
    stored = sizes._replace(shared_caches=0) if architecture == "gemma3n" else sizes
    Path(path).write_bytes(b"".join(write_gguf(sizes, stored.decoder(recipe))))
    return path


@pytest.mark.parametrize("case", CASES)
def test_parameters_are_those_of_transformers(case):
    library, torch = need("transformers", case), need("torch", case)
    config = library.AutoConfig.for_model(**keys_of(case))
    has_head = "_vl_" not in case
    with torch.device("meta"):
        model = (library.AutoModelForCausalLM if has_head else library.AutoModel).from_config(config)
    expected = sum(each.numel() for each in model.parameters()) + (0 if has_head else 256 * 1024)
    expected += sum(each.numel() for name, each in model.named_buffers() if name.endswith("expert_bias"))
    saved = json.loads(config.to_json_string(use_diff=False))
    assert [edgemeter.inspect(folder_of(keys)).parameters for keys in (keys_of(case), saved)] == [expected] * 2


def allotted_mib(path, *options):
    """For 1,508 tokens. It is stopped before it runs any."""
    command = [llama_tool("llama-bench"), "-m", path, "-p", "8", "-n", "0", "-d", "1500", "-t", "1", "-v", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        log = "".join(takewhile(lambda line: "compute buffer size" not in line, process.stderr))
        process.kill()
    assert "error" not in log, re.findall("error.*", log)
    return sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([0-9.]+) MiB", log)))


def cache_mib(path, tokens, cache):
    graph = graph_of("model", edgemeter.load(path).decoder, Batch(1, 0, tokens, cache=cache))
    return sum(each.nbytes for each in {x for node in graph.nodes for x in node.inputs if x.variable}) / 2**20


@pytest.mark.parametrize("case", CASES)
def test_a_file_has_ggufs_parameters_and_llama_cpps_cache(case):
    path = file_of(case)
    assert edgemeter.inspect(path).parameters == sum(each.n_elements for each in gguf.GGUFReader(path).tensors)
    assert cache_mib(path, 1508, Cache()) == pytest.approx(allotted_mib(path), rel=0.05)
    assert not edgemeter.predict(path, MAC).unsupported


def test_a_quantized_cache_is_as_large_as_llama_cpps():
    path, cache = file_of("gemma4_text"), Cache("q8_0/q4_0")
    assert cache_mib(path, 1508, cache) == pytest.approx(allotted_mib(path, *cache.arguments()), rel=0.05)


@pytest.mark.parametrize("case", ["qwen3_5_text", "lfm2", "granitemoehybrid dense", "gemma3n_text", "gemma4_text"])
def test_each_tensor_has_the_type_that_llama_quantize_gives(case):
    command = [llama_tool("llama-quantize"), file_of(case, "F16"), "theirs.gguf", "Q4_K_M", "1"]
    subprocess.run(command, capture_output=True, check=True)
    theirs = {each.name: int(each.tensor_type) for each in gguf.GGUFReader("theirs.gguf").tensors}
    ours = edgemeter.load(file_of(case, path="ours.gguf")).decoder.weights
    assert {name: TYPE_NUMBERS[each.dtype] for name, each in ours.items()} == theirs


def test_a_recurrence_costs_the_same_at_any_context():
    speeds = [speed for _, speed in edgemeter.predict(file_of("mamba2"), MAC).decode_by_context]
    hybrid = [speed for _, speed in edgemeter.predict(file_of("qwen3_5_text"), MAC).decode_by_context]
    assert len(set(speeds)) == 1 and hybrid[0] > hybrid[-1]


def test_a_layer_of_an_unknown_type_is_named():
    with pytest.raises(edgemeter.EdgemeterError, match="layers of the type E"):
        edgemeter.inspect(folder_of(keys_of("nemotron_h") | {"hybrid_override_pattern": "ME*-"}))
