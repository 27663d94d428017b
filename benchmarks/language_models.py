"""A llama.cpp predictor against llama-bench, on files of noise with the sizes of real models.

Each step keeps its result in --folder, and a later run uses what is there. Delete a file to redo its step.

Each file has a prompt of 16 and of 256 tokens, and 8 new tokens. `--set recent` has one file for each of 11 newer
architectures. `--set caches` reads 768 tokens on one narrow model, whose errors were watched while the terms were
chosen.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import judged
import numpy as np

import edgemeter
from edgemeter.formats.language.config_keys import text_config
from edgemeter.formats.language.config_sizes import sizes_of
from edgemeter.formats.language.defaults import MODEL_TYPES
from edgemeter.formats.language.header import stored_bytes
from edgemeter.formats.language.sizes import Sizes
from edgemeter.formats.language.writer import write_gguf

# No probe has these sizes: its widths are drawn, and it has only a few of a real model's layers.
MODELS = {
    "SmolLM2-135M": (Sizes("llama", 30, 576, 1536, 9, 3, 64, 49152, True), ("Q4_K_M", "F16")),
    "Gemma-3-270M": (Sizes("gemma3", 18, 640, 2048, 4, 1, 256, 262144, True, window=512), ("Q8_0", "Q4_0")),
    "Qwen2.5-0.5B": (Sizes("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True), ("Q5_K_M", "Q8_0")),
    "Qwen3-0.6B": (Sizes("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True), ("Q4_0", "Q4_K_M")),
    "TinyLlama-1.1B": (Sizes("llama", 22, 2048, 5632, 32, 4, 64, 32000), ("Q8_0",)),
    "Qwen2.5-1.5B": (Sizes("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True), ("Q4_K_M",)),
}
TUNING = {
    "tuning-a": (Sizes("llama", 16, 960, 2560, 15, 5, 64, 32000, True), ("Q8_0",)),
    "tuning-b": (Sizes("qwen3", 8, 1280, 4096, 16, 4, 128, 64000, True), ("Q4_K_M", "Q4_0")),
    "tuning-c": (Sizes("gemma3", 12, 768, 3072, 4, 2, 256, 128000, True, window=512), ("Q5_K_M", "F16")),
    "tuning-d": (Sizes("qwen2", 4, 2304, 7168, 18, 2, 128, 48000), ("Q4_K_M",)),
}


def recent(model_type, recipe="Q4_K_M", **keys):
    architecture, defaults = MODEL_TYPES[model_type]
    usual = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 65536}
    sizes = sizes_of(model_type, architecture, text_config(usual | keys, defaults), tied=model_type != "gpt_oss")
    return sizes, (recipe,)


# With the proportions of small models of each architecture, cut to a few hundred million weights.
_MAMBA = {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128}
RECENT = {
    "qwen35": recent("qwen3_5_text", num_hidden_layers=12, intermediate_size=3584, linear_num_value_heads=16),
    "lfm2": recent("lfm2", "Q8_0", num_hidden_layers=16, intermediate_size=6656, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "smollm3": recent("smollm3", num_hidden_layers=4, hidden_size=2048, num_attention_heads=16),
    "granite": recent("granite", "Q4_0", num_hidden_layers=14, intermediate_size=2048),
    "granitehybrid": recent(
        "granitemoehybrid",
        num_hidden_layers=12,
        full_attn_idxs=[5, 10],
        num_local_experts=0,
        shared_intermediate_size=2048,
        **_MAMBA,
    ),
    "gpt-oss": recent("gpt_oss", "MXFP4", num_hidden_layers=6, intermediate_size=1024, num_local_experts=16),
    "falcon-h1": recent("falcon_h1", "Q8_0", num_hidden_layers=12, intermediate_size=2048, mamba_d_ssm=2048, **_MAMBA),
    "nemotron_h": recent(
        "nemotron_h", hybrid_override_pattern="M-M-M*-M-M-M*-", intermediate_size=4096, mamba_num_heads=32
    ),
    "mamba2": recent("mamba2", "Q8_0", num_hidden_layers=24, num_heads=32, n_groups=1),
    "gemma3n": recent(
        "gemma3n_text",
        num_hidden_layers=25,
        num_kv_shared_layers=0,
        intermediate_size=2048,
        num_attention_heads=4,
        vocab_size=16384,
        vocab_size_per_layer_input=16384,
    ),
    "gemma4": recent(
        "gemma4_text",
        num_hidden_layers=12,
        num_kv_shared_layers=6,
        intermediate_size=3072,
        num_key_value_heads=1,
        vocab_size=32768,
        vocab_size_per_layer_input=32768,
    ),
}
# The arguments of each reply that is measured.
REPLIES = [{"prompt_tokens": 16}, {"prompt_tokens": 256}]
RECENT_REPLIES = [{"prompt_tokens": 64}]
CACHED_REPLIES = [{"prompt_tokens": 768, "flash_attention": True}, {"prompt_tokens": 768, "cache_type": "q8_0"}]
CACHED = {"narrow": (Sizes("llama", 8, 576, 1536, 9, 3, 64, 16384, True), ("Q8_0",))}
SETS = {
    "report": (MODELS, REPLIES),
    "tuning": (TUNING, REPLIES),
    "recent": (RECENT, RECENT_REPLIES),
    "caches": (CACHED, CACHED_REPLIES),
}
NEW = 8
WITHIN_10, MEDIAN_ERROR, MEMORY = 0.85, 0.05, 0.9
MAX_TIME_RATIO, MAX_MB = 2, 150
missed = []


def measured(folder, name, sizes, recipe, replies):
    """For each reply. Only the results are kept."""
    saved, model = folder / f"{name}-{recipe}.json", folder / f"{name}-{recipe}.gguf"
    if not saved.exists():
        with open(model, "wb") as file:
            file.writelines(write_gguf(sizes, sizes.decoder(recipe)))
        found = [edgemeter.measure(model, new_tokens=NEW, **reply) for reply in replies]
        saved.write_text("".join(json.dumps(each.to_dict()) + "\n" for each in found))
    without_data(model, sizes, recipe)
    return model, edgemeter.Measurement.load(saved)


def without_data(path, sizes, recipe):
    """A sparse file of the right length."""
    decoder = sizes.decoder(recipe)
    header = next(write_gguf(sizes, decoder))
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(stored_bytes(each) + 32 for each in decoder.weights.values()) + 4096)


def with_vocabulary(path):
    import gguf

    sizes = Sizes("llama", 32, 4096, 14336, 32, 8, 128, 128256)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sizes.layers)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_token_list([f"t{index}" for index in range(sizes.vocabulary)])
    writer.add_token_merges([f"a {index}" for index in range(280_000)])
    for name, each in (weights := sizes.decoder("Q4_K_M").weights).items():
        kind = gguf.GGMLQuantizationType["F32" if each.dtype == "float32" else each.dtype.upper()]
        writer.add_tensor_info(name, each.shape, np.dtype("f4"), stored_bytes(each), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(path.stat().st_size + sum(stored_bytes(each) + 32 for each in weights.values()))


def cost(folder, predictor):
    """Of the command on a file of 5 GB, beside a MobileNet."""
    with_vocabulary(large := folder / "large.gguf")
    small = judged.SHARED / "tflite" / "mobilenet_v2_224_uint8.tflite"
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); print(resource.getrusage(-1).ru_maxrss)"  # noqa: E501
    runs = {large: [], small: []}
    for model, name in ((large, predictor), (small, "pi5-ncnn-4threads")) * 5:
        start, command = time.perf_counter(), [sys.executable, "-m", "edgemeter", "predict", model, "--predictor", name]
        peak_kb = int(subprocess.check_output([sys.executable, "-S", "-c", script, *command]))
        runs[model].append((time.perf_counter() - start, peak_kb / 1024))
    (seconds, mb), (usual, _) = (np.median(each, axis=0) for each in runs.values())
    size_gb = large.stat().st_size / 2**30
    print(f"a GGUF of {size_gb:.1f} GB takes {seconds / usual:.2f} times a MobileNet, and {mb:.0f} MB")
    missed.extend(["the command's cost"] * bool(seconds > MAX_TIME_RATIO * usual or mb > MAX_MB))
    large.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/language"))
    parser.add_argument("--set", choices=SETS, default="report", help="all others print each model's errors")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (path := options.folder / f"{options.budget}.predictor").exists():
        edgemeter.build(path, runtime="llama.cpp", budget=options.budget, keep_journal=True)
    predictor = edgemeter.Predictor.load(path)
    errors = {key: [] for key in ("prefill", "decode", "memory", "raw prefill", "raw decode")}
    inside = []
    models, replies = SETS[options.set]
    for name, (sizes, recipes) in models.items():
        for recipe in recipes:
            model, results = measured(options.folder, name, sizes, recipe, replies)
            for known, reply in zip(results, replies, strict=True):
                found = predictor.predict(model, new_tokens=NEW, **reply)
                drift = known.yardstick_ms / predictor.yardstick_ms
                for phase in ("prefill", "decode"):
                    ours, real = (getattr(each, f"{phase}_tokens_per_s") for each in (found, known))
                    low, high = (getattr(found, f"{phase}_tokens_per_s_{end}") for end in ("low", "high"))
                    errors[phase].append(ours / (real * drift) - 1)
                    errors[f"raw {phase}"].append(ours / real - 1)
                    inside.append(low <= real * drift <= high)
                errors["memory"].append(found.memory_mb / known.peak_memory_mb - 1)
                latest = ", ".join(f"{key} {each[-1]:+.1%}" for key, each in errors.items())
                if options.set != "report":
                    print(f"  {model.stem}, {known.prompt_tokens} tokens: {latest}", flush=True)
    for key, each in errors.items():
        within, median = np.mean(np.abs(each) <= 0.1), np.median(np.abs(each))
        print(f"{key} ({len(each)}): {within:.0%} within 10%, median error {median:.1%}")
        is_missed = within < MEMORY if key == "memory" else within < WITHIN_10 or median > MEDIAN_ERROR
        missed.extend([key] * bool(is_missed and not key.startswith("raw")))
    print(f"{np.mean(inside):.0%} of the speeds are inside their interval")
    if options.set == "report":
        cost(options.folder, path)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
