"""Small speech models for tests."""

import json
from pathlib import Path

import numpy as np
from helpers import info, node, onnx_file, weights

WIDTH, VOCABULARY, HOP = 32, 100, 256


def whisper_config(folder="whisper", **keys):
    """Whisper-tiny's sizes, but for `keys`."""
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps({"model_type": "whisper"} | keys))
    return f"hf:{folder}"


def exported(folder="exported"):
    """A one-matrix encoder and decoder, with the names of files, inputs and dimensions that Optimum gives Whisper."""
    Path(folder).mkdir()
    stored = {"mel": weights(80, WIDTH), "table": weights(VOCABULARY, WIDTH), "keys": weights(WIDTH, WIDTH)}
    onnx_file(
        [node("Transpose", ["input_features"], ["frames"], perm=[0, 2, 1]), node("MatMul", ["frames", "mel"], ["y"])],
        {"input_features": ["batch_size", 80, 3000]},
        constants={"mel": stored.pop("mel")},
        path=f"{folder}/encoder_model.onnx",
    )
    tokens = info("input_ids", ["batch_size", "decoder_sequence_length"], np.int64)

    def attention(keys):
        return [
            node("Gather", ["table", "input_ids"], ["query"]),
            node("Transpose", [keys], ["turned"], perm=[0, 2, 1]),
            node("MatMul", ["query", "turned"], ["y"]),
        ]

    onnx_file(
        [
            node("MatMul", ["encoder_hidden_states", "keys"], ["present.0.encoder.key"]),
            *attention("present.0.encoder.key"),
        ],
        [tokens, info("encoder_hidden_states", ["batch_size", "encoder_sequence_length", WIDTH])],
        constants=stored,
        path=f"{folder}/decoder_model.onnx",
    )
    onnx_file(
        attention("past_key_values.0.encoder.key"),
        [tokens, info("past_key_values.0.encoder.key", ["batch_size", "encoder_sequence_length_out", WIDTH])],
        constants={"table": stored["table"]},
        path=f"{folder}/decoder_with_past_model.onnx",
    )
    return folder


def voice(path="voice.onnx", frames=400):
    """Like Piper's: a vocoder over as many frames as an input says, with its sample rate in a file beside it."""
    nodes = [
        node("ConstantOfShape", ["input_lengths"], ["line"]),
        node("Reshape", ["line", "column"], ["frames"]),
        node("MatMul", ["frames", "vocoder"], ["pieces"]),
        node("Reshape", ["pieces", "row"], ["y"]),
    ]
    stored = {"column": [-1, 1], "row": [1, -1], "vocoder": weights(1, HOP)}
    Path(f"{path}.json").write_text(json.dumps({"audio": {"sample_rate": 16000}}))
    np.save("lengths.npy", np.array([frames]))
    return onnx_file(nodes, [info("input_lengths", [1], np.int64)], constants=stored, path=path)
