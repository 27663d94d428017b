"""What `llama-bench` was set to for one test, as a Setup and warnings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from edgemeter.devices.cpus import parse_cpus
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import as_options

_GPUS = frozenset(
    ("CUDA", "ROCM", "HIP", "MUSA", "METAL", "MTL", "VULKAN", "OPENCL", "SYCL", "KOMPUTE", "WEBGPU", "GPU")
)
_NPUS = frozenset(("CANN", "HTP", "HEXAGON"))
_CPUS = frozenset(("CPU", "BLAS", "RPC", "ZENDNN", "AMX"))
_ALL_LAYERS = 99

# By the names in its JSON.
_DEFAULTS = {
    "n_batch": "2048",
    "n_ubatch": "512",
    "embeddings": "0",
    "no_kv_offload": "0",
    "n_cpu_moe": "0",
    "no_op_offload": "0",
    "no_host": "0",
    "split_mode": "layer",
    "main_gpu": "0",
    "tensor_split": "0",
    "tensor_buft_overrides": "none",
    "cpu_strict": "0",
    "poll": "50",
    "use_mmap": "1",
    "use_direct_io": "0",
}
# A prediction takes these to be at their defaults.
_NOT_PRICED = (
    "n_batch",
    "n_ubatch",
    "embeddings",
    "no_kv_offload",
    "n_cpu_moe",
    "tensor_buft_overrides",
    "n_gpu_layers",
)


def _plain(value: object) -> str:
    """In one spelling, however a spreadsheet or a release wrote it."""
    text = normalize("NFKC", str(value)).strip().lower()
    with suppress(ValueError):
        return f"{float(text.replace(',', '.')):.12g}"
    return {"true": "1", "on": "1", "false": "0", "off": "0"}.get(text, text)


def conditions(row: Mapping[str, Any]) -> tuple[Setup, list[str]]:
    """A setting that `row` lacks is at its default, since Markdown shows only those that are not."""
    stated = {name: _plain(value) for name, value in row.items() if isinstance(value, str | int | float)}
    accelerator = _accelerator(stated)
    layers = int(float(stated.get("n_gpu_layers", _ALL_LAYERS)))
    options = {name: stated[name] for name, usual in _DEFAULTS.items() if stated.get(name, usual) != usual}
    if accelerator in ("gpu", "npu") and 0 < layers < _ALL_LAYERS:
        options["n_gpu_layers"] = str(layers)
    if stated.get("devices", "auto") not in ("auto", "none"):
        options["devices"] = stated["devices"]
    mask = str(row.get("cpu_mask") or "").strip().lower()
    setup = Setup(
        delegate=accelerator if layers else "none",
        cpus=(parse_cpus(f"0x{mask.removeprefix('0x')}") or None) if mask else None,
        cache_type="/".join(dict.fromkeys(stated.get(name, "f16") for name in ("type_k", "type_v"))),
        flash_attention={"1": True, "0": False}.get(stated.get("flash_attn", "")),
        options=as_options(options),
    )
    warnings = []
    if accelerator in ("gpu", "npu") and not layers:
        warnings.append(f"with -ngl 0 the {accelerator.upper()} may still do part of the work; add `--device none`")
    if unpriced := [f"{name} {options[name]}" for name in _NOT_PRICED if name in options]:
        warnings.append(f"it ran with {', '.join(unpriced)}, which a prediction does not price")
    return setup, warnings


def _accelerator(stated: Mapping[str, str]) -> str | None:
    """The backends are those of the build, whether or not a device was found for them. None is unknown."""
    backends = set(re.findall(r"\w+", stated.get("backends", "").upper()))
    if stated.get("devices") == "none" or (backends and backends <= _CPUS):
        return "none"
    if backends & _NPUS:
        return "npu"
    if stated.get("gpu_info") == "":
        return "none"
    return "gpu" if backends & _GPUS or stated.get("gpu_info") else None
