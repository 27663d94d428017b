"""The names, layouts and types that Arm Compute Library's graph examples load."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from edgemeter.prepare.weights.layers import Layer, as_batch_norm
from edgemeter.prepare.weights.stored import Weight

HEADER = "quantization.h"

_HEAD = "Logits_Conv2d_1c_1x1"
_BATCH_NORM = {"mean": "moving_mean", "variance": "moving_variance", "gamma": "gamma", "beta": "beta"}


class Example(NamedTuple):
    source: str
    folders: tuple[str, str]  # for float, and for QASYMM8
    stems: list[str]
    widths: tuple[int, int]  # of the first layer, and of the classes


_BLOCKS = [f"expanded_conv_{n}_{part}" for n in range(1, 17) for part in ("expand", "depthwise", "project")]
_EXAMPLES = (
    Example(
        "graph_mobilenet_v2.cpp",
        ("cnn_data/mobilenet_v2_1.0_224_model", "cnn_data/mobilenet_v2_1.0_224_quantized_model"),
        ["Conv", "expanded_conv_depthwise", "expanded_conv_project", *_BLOCKS, "Conv_1", _HEAD],
        (32, 1001),
    ),
    Example(
        "graph_mobilenet.cpp",
        ("cnn_data/mobilenet_v1_1_224_model", "cnn_data/mobilenet_qasymm8_model"),
        ["Conv2d_0", *(f"Conv2d_{n}_{part}" for n in range(1, 14) for part in ("depthwise", "pointwise")), _HEAD],
        (32, 1001),
    ),
)


def example_for(layers: Sequence[Layer]) -> Example | None:
    """By the order of its convolutions, whatever they are called. The classifier may be left off."""
    depthwise = [layer.op == "depthwise_conv" for layer in layers if layer.arrays]
    for example in _EXAMPLES:
        wanted = [stem.endswith("depthwise") for stem in example.stems]
        if depthwise in (wanted, wanted[:-1]):
            return example
    return None


def named(layers: Sequence[Layer], example: Example | None, *, quantized: bool) -> list[Layer]:
    """Each layer with its stem as its name, and its arrays in the form and the type that are loaded."""
    found, taken = list[Layer](), set[str]()
    stems = iter(example.stems if example else ())
    for index, layer in enumerate(layers):
        if not layer.arrays:
            after = found[max(layer.inputs)].name.removesuffix("_project") if layer.op == "add" else ""
            found.append(replace(layer, name=_unique(f"{after}_{layer.op}".lstrip("_"), taken)))
            continue
        stem = next(stems, "") or re.sub(r"(?i)_?(weights?|kernel)$", "", file_stem(layer.name)) or f"layer_{index}"
        arrays = dict(layer.arrays)
        if not quantized and example and stem != _HEAD and "bias" in arrays:  # the example has a batch norm here
            arrays = {"weights": arrays["weights"], **as_batch_norm(*layer.affine())}
        elif not quantized and stem == _HEAD:
            arrays = dict(zip(("weights", "bias"), layer.folded(), strict=True))
        if layer.dense and not example:
            arrays["weights"] = arrays["weights"].reshape(len(arrays["weights"]), -1)
        arrays = {key: array if quantized else array.astype("<f4") for key, array in arrays.items()}
        found.append(replace(layer, name=_unique(stem, taken), arrays=arrays))
    return found


def _unique(stem: str, taken: set[str]) -> str:
    name = next(each for n in range(len(taken) + 1) if (each := f"{stem}_{n}" if n else stem).lower() not in taken)
    taken.add(name.lower())
    return name


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-120:]


def file_name(layer: Layer, part: str, example: Example | None, *, quantized: bool) -> str:
    if part in _BATCH_NORM:
        return f"{layer.name}_BatchNorm_{_BATCH_NORM[part]}.npy"
    short = quantized and example is _EXAMPLES[1]
    stem = layer.name + ("_depthwise" if example and layer.op == "depthwise_conv" and not short else "")
    return f"{stem}_{part if part == 'weights' or short or (quantized and stem == 'Conv') else 'biases'}.npy"


def permuted(weight: Weight) -> Weight:
    """For a network that is not read as layers: the tensor alone, in the library's layout."""
    array, layout = weight.real(), weight.layout or ""
    wanted = {"HWIM": "MIHW", "1HWO": "1OHW", "IO": "OI"}.get(
        layout, "OIHW" if sorted(layout) == sorted("OIHW") else layout
    )
    array = array.transpose([layout.index(axis) for axis in wanted]) if layout else array
    return Weight(
        weight.name, array.astype("<f4") if array.dtype.kind == "f" else array, None, wanted or None, weight.used_by
    )


def header(layers: Sequence[Layer]) -> str:
    lines = [
        "// Scales and offsets of the exported files: real = scale * (stored - offset).",
        "// A bias has the scale of its layer's input times that of its weights, and no offset.",
        "// Pass a pair as QuantizationInfo(pair.scale, pair.offset).",
        "#pragma once",
        "",
        "namespace edgemeter_weights {",
        "",
        "struct Quantization { float scale; int offset; };",
        "",
    ]
    for layer in layers:
        for part, (scale, offset) in sorted(layer.scales.items(), reverse=True):
            name = "input" if layer.op == "input" else f"{'_' if layer.name[0].isdigit() else ''}{layer.name}_{part}"
            lines.append(f"constexpr Quantization {name}{{{scale:.9e}f, {offset}}};")
    return "\n".join([*lines, "", "}  // namespace edgemeter_weights", ""])


def edits(layers: Sequence[Layer], example: Example | None, size: Sequence[int], *, quantized: bool) -> list[str]:
    """What the user must change in the example's source."""
    if example is None:
        own = "no example has this network, so write a graph that loads the files in the manifest"
        return [own, *([f"take its QuantizationInfo values from {HEADER}"] if quantized else [])]
    convolutions = [layer for layer in layers if layer.arrays]
    first, last, found = convolutions[0], convolutions[-1], []
    if tuple(size) != (224, 224):
        found.append(f"set the input to {size[1]} by {size[0]}, from 224")
    if len(first.arrays["weights"]) != example.widths[0] or len(convolutions[2].arrays["weights"]) not in (16, 64):
        found.append("set each layer's channels to the shapes in the manifest")
    if last.name != _HEAD:
        found.append(f"remove the layer {_HEAD} and all after it")
    elif (classes := len(last.arrays["weights"])) != example.widths[1]:
        found.append(f"set the classes to {classes}, from {example.widths[1]}")
    if any(layer.strides[0] > 1 and layer.pads != (0, 0, 1, 1) for layer in convolutions):
        found.append("set the padding of the layers with stride 2 to that in the manifest")
    if any(layer.bounds[1] > 6.01 for layer in convolutions if not layer.name.endswith(("project", _HEAD))):
        found.append("replace BOUNDED_RELU with RELU")
    if quantized:
        found.append(
            f"replace every QuantizationInfo with the pair in {HEADER}, and give each layer its output's pair too"
        )
    if quantized and example is _EXAMPLES[0]:
        found.append("load expand_weights.npy and expand_biases.npy in each block's first layer, which reads project's")
    return [f"in {example.source}, {edit}" for edit in found] or [f"{example.source} needs no edit"]
