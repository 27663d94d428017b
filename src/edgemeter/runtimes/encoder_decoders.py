"""Finding an encoder-decoder: in a config, or among the ONNX files that Optimum writes for one."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np

from edgemeter.formats.hub import config_of, is_named
from edgemeter.formats.input_shapes import ENCODED, PAST, TOKENS, InputShapes, Shapes, with_dims
from edgemeter.graph.model import Graph
from edgemeter.graph.workload import FRAMES_PER_S, EncoderDecoder
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.runtimes.loading import Model, load_graph

# The ending tells a precision, as in `encoder_model_quantized.onnx`.
_FILE = re.compile(r"(?:encoder_model|decoder_model(_merged)?|decoder_with_past_model)(.*\.onnx)")


def load_encoder_decoder(model: Model, shapes: InputShapes | None, *, is_asked: bool) -> Graph | None:
    """Its encoder, which leads to the rest. One of its files stands for them all only if tokens are asked for."""
    if isinstance(model, Graph):
        return model if model.encoder_decoder else None
    if not isinstance(model, str | os.PathLike):
        return None
    name = os.fspath(model)
    if is_named(name):
        found = _of_config(name) if name.startswith("hf:") and not shapes else None
    elif is_asked or os.path.isdir(name):
        found = _of_files(name, shapes)
    else:
        return None
    if not found:
        return None
    graph = found.encoder(1)
    graph.name, graph.encoder_decoder = name, found
    return graph


def _of_config(name: str) -> EncoderDecoder | None:
    from edgemeter.formats.language.encoder_decoders import from_config

    return from_config(name, config_of(name))


def _of_files(name: str, shapes: InputShapes | None) -> EncoderDecoder | None:
    if not (encoder := _encoder_of(Path(name))):
        return None
    ending = encoder.name.removeprefix("encoder_model")
    first, later, merged = (
        encoder.with_name(f"decoder_{kind}{ending}") for kind in ("model", "with_past_model", "model_merged")
    )
    if merged.is_file() and (Path(name) == merged or not (first.is_file() and later.is_file())):
        first = later = merged
    if not (first.is_file() and later.is_file()):
        cause = f"it has neither {merged.name} nor both {first.name} and {later.name}"
        raise EdgemeterError(name, cause, "Export it with a task that ends in -with-past")
    heard = load_graph(encoder, with_dims(shapes, {TOKENS: 1, PAST: 0}))
    window_s = heard.inputs[0].dims[-1] / FRAMES_PER_S if heard.inputs[0].name == "input_features" else 0.0
    return EncoderDecoder(
        partial(_encoder, name, encoder, shapes), partial(_decoder, name, first, later), window_s, None, first != later
    )


def _encoder_of(path: Path) -> Path | None:
    if not path.is_dir():
        named = _FILE.fullmatch(path.name)
        return beside if named and (beside := path.with_name(f"encoder_model{named[2]}")).is_file() else None
    found = sorted(path.glob("encoder_model*.onnx")) or sorted(path.glob("onnx/encoder_model*.onnx"))
    if len(found) > 1 and found[0].name != "encoder_model.onnx":
        cause = f"it holds several encoders ({some([each.name for each in found], 3)})"
        raise EdgemeterError(path, cause, "Name one, with --new-tokens")
    return found[0] if found else None


def _encoder(name: str, path: Path, shapes: InputShapes | None, tokens: int) -> Graph:
    return _named(name, load_graph(path, with_dims(shapes, {TOKENS: max(tokens, 1), PAST: 0})))


def _decoder(name: str, first: Path, later: Path, encoded: int, past: int) -> Graph:
    """A merged decoder takes a cache even for the first token, and ignores it."""
    dims = {TOKENS: 1, PAST: max(past, 1), ENCODED: encoded}
    switch = {"use_cache_branch": np.array([past > 0])} if first == later else {}
    return _named(name, load_graph(later if past else first, Shapes({}, dims, switch)))


def _named(name: str, graph: Graph) -> Graph:
    graph.name = name
    return graph
