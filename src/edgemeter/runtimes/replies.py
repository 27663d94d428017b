"""A language model's reply, as the Graphs that it runs: the prompt in batches, then a token at a time."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.hub import config_of, is_named
from edgemeter.formats.input_shapes import PAST, TOKENS, InputShapes, dims_of, with_dims
from edgemeter.formats.language.decoder import BATCH, CACHE_STEP
from edgemeter.formats.language.forward import Batch, graph_of
from edgemeter.formats.language.recipes import quantized
from edgemeter.formats.recognising import recognise_file
from edgemeter.graph.model import Graph
from edgemeter.graph.workload import DECODE, EncoderDecoder, Step
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.tokens import Cache, Tokens
from edgemeter.runtimes.encoder_decoders import load_encoder_decoder
from edgemeter.runtimes.loading import Model, load_graph

_MOST_STEPS = 4  # of a phase. Its cost grows evenly with the cache, so a few Graphs stand for all
_TOKENS_PER_S = 3.5  # of speech, at 160 words a minute


def load_job(model: Model, shapes: InputShapes | None, signature: str | None, *, has_tokens: bool) -> Graph | None:
    """A model that writes tokens. None unless it can be nothing else, or `has_tokens` says that it is one."""
    found = load_encoder_decoder(model, shapes, is_asked=has_tokens)
    return found or (load_for_tokens(model, shapes, signature) if has_tokens else None)


def writes_tokens(model: Model, shapes: InputShapes | None) -> bool:
    """Whether it can be nothing else: a GGUF file, a language model's config, or an encoder-decoder."""
    from edgemeter.formats.language.config import is_language_model

    if isinstance(model, Graph):
        return bool(model.decoder or model.encoder_decoder)
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        return recognise_file(os.fspath(model)).is_for_language
    if is_named(model) and str(model).startswith("hf:") and not shapes and is_language_model(config_of(str(model))):
        return True
    return load_encoder_decoder(model, shapes, is_asked=False) is not None


def shared_with(model: Model, shapes: InputShapes | None) -> InputShapes | None:
    """What one step takes of a whole pipeline's sizes. Those would turn a model that writes tokens into one pass."""
    return None if shapes and writes_tokens(model, None) else shapes


def load_for_tokens(model: Model, shapes: InputShapes | None, signature: str | None) -> Graph:
    """A decoder, whose free dimensions need not be given."""
    return load_graph(model, with_dims(shapes, {TOKENS: 1, PAST: 1}), signature)


def with_weights(graph: Graph, recipe: str) -> Graph:
    if graph.decoder is None:
        cause = "--weights is for GGUF files, and for the configs of language models with no encoder"
        raise EdgemeterError(graph.name, cause, "Use --precision")
    return replace(graph, decoder=quantized(graph.decoder, recipe))


def tokens_for(graph: Graph, given: Tokens | None, audio_s: float | None = None) -> Tokens:
    """What this language model reads and writes, when it is asked for these."""
    tokens = given or Tokens()
    decoder = graph.decoder
    if tokens.images and not (decoder and decoder.vision):
        raise EdgemeterError(graph.name, "edgemeter knows of no vision tower in it", "Leave out --images")
    if decoder is None:
        if tokens.cache != Cache():
            cause = "the cache's type and flash attention are llama.cpp's settings, and this file states its own ops"
            raise EdgemeterError(graph.name, cause, "Leave out --cache-type and --flash-attention")
        return _for_encoder_decoder(graph, given, audio_s) if graph.encoder_decoder else tokens
    if graph.inputs[0].size > 1 or "sequence" in dims_of(graph.given):
        cause = "a language model's reply has a prompt and new tokens, and not one length"
        raise EdgemeterError(graph.name, cause, "Use --prompt-tokens in place of --dim or --input-shape")
    if decoder.unknown_quantization:
        cause = f"its config states the quantization {decoder.unknown_quantization}, whose bits edgemeter can't tell"
        raise EdgemeterError(graph.name, cause, "Name the type of its weights, as in --weights 4BIT")
    if decoder.embeds and not tokens.prompt:
        raise EdgemeterError(graph.name, "it is an embedding model, and generates nothing", "Raise --prompt-tokens")
    if decoder.vision:
        images = 1 if tokens.images is None else tokens.images
        tokens = tokens._replace(images=images, image_tokens=images * decoder.vision.tokens)
    return tokens._replace(new=0) if decoder.embeds else tokens


def _for_encoder_decoder(graph: Graph, given: Tokens | None, audio_s: float | None) -> Tokens:
    tokens, window_s = given or Tokens(), graph.encoder_decoder.window_s
    if not (window_s or tokens.prompt):
        raise EdgemeterError(graph.name, "its encoder would have nothing to read", "Raise --prompt-tokens")
    if not window_s:
        return tokens
    windows = math.ceil((audio_s or window_s) / window_s)
    new = tokens.new if given else math.ceil(_TOKENS_PER_S * (audio_s or window_s))
    return tokens._replace(prompt=0, new=new and max(new, windows), windows=windows)


def longest_context(graph: Graph, reply: Sequence[Step]) -> int | None:
    """That the model was made for, if it says. A TFLite file's cache has a fixed size."""
    if graph.decoder:
        return graph.decoder.max_tokens or None
    if graph.encoder_decoder:
        return graph.encoder_decoder.longest  # type: ignore[no-any-return]
    caches = [each for step in reply for each in step.graph.inputs if "cache" in each.name and len(each.dims) > 2]
    return max(max(cache.dims) for cache in caches) if caches and graph.signatures else None


def steps(graph: Graph, tokens: Tokens) -> list[Step]:
    if graph.decoder:
        return _of_decoder(graph, tokens)
    if graph.encoder_decoder:
        return _of_encoder_decoder(graph.encoder_decoder, tokens)
    if FORMATS[graph.format].stores_shapes:
        return _of_signatures(graph, tokens)
    return _of_free_sizes(graph, tokens)


def _spans(start: int, end: int, step: int) -> list[tuple[int, int]]:
    """From `start` to `end`, cut at multiples of `step` into a few spans: the middle of each, and its length."""
    cuts = range(start // step * step + step, end, step)
    edges = [start, *cuts[len(cuts) // _MOST_STEPS :: len(cuts) // _MOST_STEPS + 1], end]
    return [((low + high - 1) // 2, high - low) for low, high in pairwise(edges) if high > low]


def _of_decoder(graph: Graph, tokens: Tokens) -> list[Step]:
    def at(count: int, past: int, predicts: bool = True) -> Graph:
        bound = graph_of(graph.name, graph.decoder, Batch(count, past, tokens.room, predicts, tokens.cache))
        bound.notes = graph.notes
        return bound

    full = max(tokens.read - 1, 0) // BATCH
    end = tokens.cached + tokens.read
    found = [_of_images(graph, tokens.images)] if tokens.images else []
    found += [Step("prefill", at(BATCH, tokens.cached + i * BATCH, False), n) for i, n in _spans(0, full, 1)]
    if rest := tokens.read - full * BATCH:
        found.append(Step("prefill", at(rest, end - rest), 1))
    return found + [Step(DECODE, at(1, past), count) for past, count in _spans(end, end + tokens.new, CACHE_STEP)]


def _of_images(graph: Graph, count: int) -> Step:
    """llama.cpp runs a vision tower with flash attention, whatever the decoder has."""
    vision = graph.decoder.vision
    tower = graph_of(graph.name, vision.tower, Batch(vision.patches, cache=Cache(flash_attention=True)))
    counted = f"{count} image{'s' * (count > 1)} of {vision.patches:,} patches and {vision.tokens:,} tokens"
    tower.notes = [f"it reads {counted} besides its prompt; --images 0 gives the text alone"]
    return Step("image", tower, count, "vision tower")


def _of_encoder_decoder(model: EncoderDecoder, tokens: Tokens) -> list[Step]:
    """The first token's step also makes the keys and values that all others attend to."""
    encoder = model.encoder(tokens.prompt)
    encoded, windows = encoder.outputs[0].dims[1], tokens.windows
    found = [Step("encoder", encoder, windows, "encoder")]
    if tokens.new:
        found.append(Step("first token", model.decoder(encoded, 0), windows, "first" * model.has_two_decoders))
    if tokens.new > windows:
        past = max(tokens.new // windows // 2, 1)
        found.append(Step(DECODE, model.decoder(encoded, past), tokens.new - windows))
    return found


def _of_free_sizes(graph: Graph, tokens: Tokens) -> list[Step]:
    def at(count: int, past: int) -> Graph:
        return load_graph(graph, with_dims(None, {TOKENS: count, PAST: past}))

    end = tokens.cached + tokens.prompt
    if not graph.bind or not any(re.search("past|cache", tensor.name) for tensor in graph.inputs):
        cause = "it is no decoder with a cache: no input is called `past` or `cache`"
        raise EdgemeterError(graph.name, cause, "Export it with its cache, or leave out the options for tokens")
    found = [Step("prefill", at(tokens.prompt, tokens.cached), 1)] if tokens.prompt else []
    if found and tokens.prompt not in {size for tensor in found[0].graph.inputs for size in tensor.dims}:
        raise EdgemeterError(graph.name, "its inputs take a fixed count of tokens", "Export it with free dimensions")
    return found + ([Step(DECODE, at(1, end + (tokens.new - 1) // 2), tokens.new)] if tokens.new else [])


def _of_signatures(graph: Graph, tokens: Tokens) -> list[Step]:
    """Each prefill signature takes a fixed count of tokens, and the cache has a fixed size."""
    names = {phase: [name for name in graph.signatures if phase in name.lower()] for phase in ("prefill", "decode")}
    if not ((path := graph.path or graph.archive) and all(names.values())):
        cause = "it has no signatures called `prefill` and `decode`"
        raise EdgemeterError(graph.name, cause, "Leave out the options for tokens, and choose one with --signature")
    prefills = {_tokens_in(each): each for each in (load_graph(path, None, name) for name in names["prefill"])}
    full, rest = divmod(tokens.prompt, max(prefills))
    found = [Step("prefill", prefills[max(prefills)], full)]
    found.append(Step("prefill", prefills[min(count for count in prefills if count >= rest)], int(rest > 0)))
    found.append(Step(DECODE, load_graph(path, None, names["decode"][0]), tokens.new))
    return [step for step in found if step.calls]


def _tokens_in(graph: Graph) -> int:
    counts = [each.size for each in graph.inputs if each.dtype in ("int32", "int64") and len(each.dims) in (1, 2)]
    if not any(counts):
        raise EdgemeterError(graph.name, f"its signature {graph.signature} takes no tokens", "Use --signature")
    return max(counts)
