"""Speech, translation and pipelines on an ONNX Runtime predictor, against real runs of the whole job.

It needs two exports in --folder, by `optimum-onnx` with transformers 4, in an environment of their own:

    optimum-cli export onnx -m openai/whisper-tiny --task automatic-speech-recognition-with-past FOLDER/whisper
    optimum-cli export onnx -m google-t5/t5-small --task text2text-generation-with-past FOLDER/t5
"""

import argparse
import json
import os
import sys
import time
from functools import partial
from itertools import combinations
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import judged
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import edgemeter

NEW, PROMPT = 40, 64
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
STEPS = "semnasnet_075", "resnet10t", "cs3darknet_focus_s", "efficientformer_l1", "roformer"
MACS, JOB, PIPELINES = 0.02, 0.15, 0.9
missed = []


def session(path, profile=None):
    """A profile is of the file's own ops."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # which hides the weights' shapes
    return onnxruntime.InferenceSession(str(path), options)


def run(model, feeds):
    names = [each.name for each in model.get_outputs()]
    return dict(zip(names, model.run(names, {each.name: feeds[each.name] for each in model.get_inputs()}), strict=True))


def generate(feeds, encoder, first, later):
    """Greedily, for all the new tokens."""
    feeds = feeds | {"encoder_hidden_states": run(encoder, feeds)["last_hidden_state"], "input_ids": np.array([[1]])}
    for place in range(NEW):
        results = run(later if place else first, feeds)
        feeds |= {name.replace("present", "past_key_values"): value for name, value in results.items()}
        feeds["input_ids"] = results["logits"][:, -1:].argmax(-1)


def counted_macs(profile):
    """From the shapes that the runtime's profiler saw."""
    total = 0
    for event in json.loads(Path(profile).read_text()):
        told = event.get("args", {})
        if event["name"].endswith("_kernel_time") and told["op_name"] in ("MatMul", "Conv", "ConvTranspose"):
            (data, weights, *_), (result,) = (
                [next(iter(each.values())) for each in told[f"{side}_type_shape"]] for side in ("input", "output")
            )
            walked = data if told["op_name"] == "ConvTranspose" else result
            total += np.prod(walked) * (data[-1] if told["op_name"] == "MatMul" else np.prod(weights[1:]))
    Path(profile).unlink()
    return total


def fastest_ms(jobs, rounds):
    """They take turns."""
    times = np.zeros((rounds, len(jobs)))
    for row in times:
        for place, job in enumerate(jobs):
            start = time.perf_counter()
            job()
            row[place] = 1000 * (time.perf_counter() - start)
    return np.quantile(times, 0.1, axis=0)


def judge(paths, job, models, predict, folder):
    profiled = [session(path, folder / "profile") for path in paths]
    job(*profiled)
    macs = sum(counted_macs(each.end_profiling()) for each in profiled)
    del profiled
    (real_ms,) = fastest_ms([partial(job, *map(session, paths))], 7)
    for model in models:
        found = predict(model)
        count, error = sum(each.macs or 0 for each in found.kernels) / macs - 1, found.latency_ms / real_ms - 1
        print(f"  {Path(model).name}: multiply-adds {count:+.2%}, time {error:+.1%} of {real_ms:.0f} ms", flush=True)
        missed.extend([Path(model).name] * bool(abs(count) > MACS or abs(error) > JOB))


def speech_and_text(predictor, folder):
    draw = np.random.default_rng(0)
    heard = {"input_features": draw.normal(size=(1, 80, 3000)).astype("f4")}
    read = {"input_ids": draw.integers(2, 30000, (1, PROMPT))}
    read |= dict.fromkeys(("attention_mask", "encoder_attention_mask"), np.ones((1, PROMPT), "i8"))
    for exported, name, feeds in (("whisper", "hf:openai/whisper-tiny", heard), ("t5", "hf:google-t5/t5-small", read)):
        paths = [folder / exported / f"{each}_model.onnx" for each in ("encoder", "decoder", "decoder_with_past")]
        predict = partial(predictor.predict, prompt_tokens=PROMPT, new_tokens=NEW)
        judge(paths, partial(generate, feeds), [folder / exported, name], predict, folder)
    # With no noise in the durations, every run has one length.
    said = {"input": draw.integers(14, 120, (1, 100)), "input_lengths": np.array([100])}
    said["scales"] = np.array([0.667, 1, 0], "f4")
    voice = hf_hub_download(*VOICE)
    judge([voice], lambda model: run(model, said), [voice], partial(predictor.predict, inputs=said), folder)


def pipelines(predictor, folder):
    """Each pair of five models of the report set, with one to three calls of the second."""
    paths, runs = judged.zoo_paths("report", "onnxruntime", folder, STEPS), {}
    for path in paths:
        feeds = {each.name: np.ones(each.dims, each.dtype) for each in edgemeter.load(path).inputs}
        runs[path] = partial(run, session(path), feeds)
    plans = [(pair, (1, 1 + number % 3)) for number, pair in enumerate(combinations(paths, 2))]

    def job(pair, calls):
        return [runs[path]() for path, count in zip(pair, calls, strict=True) for _ in range(count)]

    real = fastest_ms([partial(job, *plan) for plan in plans], 20)
    found = [edgemeter.predict(pair, predictor, pipeline=True, calls=calls) for pair, calls in plans]
    errors = np.abs([each.latency_ms for each in found] / real - 1)
    inside = np.mean([each.low_ms <= ms <= each.high_ms for each, ms in zip(found, real, strict=True)])
    within = np.mean(errors <= 0.1)
    print(f"{len(plans)} pipelines: {within:.0%} within 10%, median error {np.median(errors):.1%}, {inside:.0%} inside")
    missed.extend(["pipelines"] * bool(within < PIPELINES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/jobs"))
    folder = parser.parse_args().folder
    if not (path := folder / "10m.predictor").exists():
        edgemeter.build(path, runtime="onnxruntime", budget="10m")
    speech_and_text(predictor := edgemeter.Predictor.load(path), folder)
    pipelines(predictor, folder)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
