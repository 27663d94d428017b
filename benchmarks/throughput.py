"""The speed of predicting, beside nn-Meter's kernel detection, on one core; then on two, and on Ray."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from itertools import islice
from pathlib import Path

import bench_data
import judged
from footprint import command
from optuna import create_study, logging, samplers

import edgemeter

sys.path += [str(bench_data.ROOT / "examples"), str(bench_data.ROOT / "tests")]

ROUNDS, EVERY = 5, 100
FILES = 60  # of the example's candidates, become TFLite and ONNX files
TARGET, BUILDER_TARGET, START_TARGET = 40, 4, 2.5
_FUSED = "conv_bn conv_relu dwconv_bn dwconv_relu bn_relu add_relu fc_relu se_relu"

# Each side is a new process that has seen none of the networks, and times only the work on dicts that it has loaded.
_TIMED = """
import json, sys, time
nets = [json.loads(line)["graph"] for line in open(sys.argv[1])]
{}
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
_OURS = f"import edgemeter; predictor = edgemeter.Predictor.load({bench_data.CPU!r})"
_SIDES = {
    "nn-Meter": (
        "from nn_meter.kernel_detector import KernelDetector; detector = KernelDetector(sys.argv[2])",
        "for ir in nets: detector.load_graph(ir); detector.get_kernels()",
    ),
    "predict": (_OURS, "for ir in nets: predictor.predict(ir)"),
    "predict_many": (_OURS, "for _ in predictor.predict_many(nets, workers=1): pass"),
    "loaded": (
        f"{_OURS}; graphs = [edgemeter.load(json.loads(line)['id']) for line in open(sys.argv[1])]",
        "for graph in graphs: predictor.predict(graph)",
    ),
}
# The example's candidates, without the cost of Optuna's bookkeeping.
_BUILDING = f"""
import json, sys, time
{_OURS}
from search import candidate
class Drawn:
    def __init__(self, number, choices):
        self.number = number
        self.suggest_int = self.suggest_float = self.suggest_categorical = lambda name, *_, **__: choices[name]
trials = [Drawn(*each) for each in enumerate(json.load(open(sys.argv[1])))]
start = time.perf_counter()
for _ in predictor.predict_many((candidate(trial)[0] for trial in trials), workers=1): pass
print(time.perf_counter() - start)
"""
missed = []


def check(name, value, good, target):
    print(f"{name}: {value} (target: {target})", flush=True)
    missed.extend([] if good else [name])


def in_turns(jobs, rounds):
    """Each job's median."""
    results = [[job() for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def beside_nn_meter(folder):
    python, sample = (
        folder / "nn-meter" / "bin" / "python",
        bench_data.json_lines(folder, "sample", "--every", str(EVERY)),
    )
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "nn-meter==2.0", "setuptools<81"], check=True)
    rules = folder / "rules.json"
    rules.write_text(json.dumps({f"BF_{pair}": {"obey": True} for pair in _FUSED.split()} | {"MON": {"obey": 0}}))

    def compare(lines, titles):
        def side(name):
            code = _TIMED.format(*_SIDES[name])
            return timed(python if name == "nn-Meter" else sys.executable, code, lines, rules, HOME=str(folder))

        count = lines.read_bytes().count(b"\n")
        theirs, *ours = in_turns(list(map(side, ("nn-Meter", *titles))), ROUNDS)
        print(f"nn-Meter finds the kernels of {count} networks in {1000 * theirs / count:.1f} ms each")
        for title, own in zip(titles.values(), ours, strict=True):
            found = f"{1000 * own / count:.2f} ms each, {theirs / own:.0f} times faster"
            check(title, found, theirs / own >= TARGET, TARGET)

    compare(sample, {"predict": "predict, IR", "predict_many": "predict_many, IR"})
    for ending in ("tflite", "onnx"):
        compare(as_files(folder, ending), {"loaded": f"predict, loaded {ending}"})


def drawn_trials(count):
    logging.set_verbosity(logging.WARNING)
    study = create_study(sampler=samplers.RandomSampler(0))
    return [study.ask() for _ in range(count)]


def as_files(folder, ending):
    """JSON Lines that name model files, each with the IR of that very file for nn-Meter."""
    from search import candidate

    lines = folder / f"candidates-{ending}.jsonl"
    if not lines.exists():
        found = []
        for trial in drawn_trials(FILES):
            model = edgemeter.convert(candidate(trial)[0], folder / f"candidate{trial.number}.{ending}").output
            ir = Path(edgemeter.convert(model, f"{model}.json").output).read_text()
            found.append(json.dumps({"id": model, "graph": json.loads(ir)}) + "\n")
        lines.write_text("".join(found))
    return lines


def timed(python, code, *arguments, **variables):
    """A job that runs a program, and returns the seconds that it prints."""
    program, env = [python, "-c", code, *arguments], os.environ | variables
    return lambda: float(subprocess.run(program, capture_output=True, check=True, env=env).stdout.split()[-1])


def candidates(folder, baseline):
    from search import candidate

    trials = drawn_trials(300)
    for trial in trials:
        candidate(trial)
    (choices := folder / "choices.json").write_text(json.dumps([trial.params for trial in trials]))
    trees = [bench_data.ROOT, *([baseline] if baseline else [])]
    for tree in trees:
        compileall.compile_dir(tree / "src", quiet=1)
    paths = [os.pathsep.join((str(tree / "src"), str(tree / "examples"))) for tree in trees]
    own, *other = in_turns([timed(sys.executable, _BUILDING, choices, PYTHONPATH=path) for path in paths], ROUNDS)
    print(f"Network: {len(trials) / own:.0f} networks a second, described and predicted")
    for before in other:
        found = f"{before / own:.1f} times its {len(trials) / before:.0f} a second"
        check("Network, against the baseline", found, before / own >= BUILDER_TARGET, BUILDER_TARGET)


def chain(length, channels=32):
    net = edgemeter.Network()
    x = net.input(8, 8, channels)
    for index in range(length):
        x = net.conv(x, channels, activation="relu") if index % 2 else net.depthwise(x, activation="relu6")
    return net


def start_and_scale(folder, predictor):
    def predicting(path):
        return command("predict", path, "--predictor", bench_data.CPU)

    for ending, runtime, stem in (
        ("tflite", "litert", "mobilenetv2_224_a100"),
        ("onnx", "onnxruntime", "mobilenet_v2_035_128"),
    ):
        model = next(path for path in judged.model_paths(runtime, folder) if path.stem == stem)
        program = [Path(sys.executable).with_name("edgemeter"), "predict", model, "--predictor", bench_data.CPU]
        jobs = [
            lambda each=each: seconds(lambda: subprocess.run(each, capture_output=True, check=True))
            for each in (program, [sys.executable, "-c", "import numpy"])
        ]
        ours, bare = in_turns(jobs, 21)
        found = f"{1000 * ours:.0f} ms, {ours / bare:.2f} times importing NumPy"
        check(f"the command, {ending} ({model.name})", found, ours <= START_TARGET * bare, START_TARGET)
    for ending in ("tflite", "onnx"):
        paths = [edgemeter.convert(chain(40, width), folder / f"wide{width}.{ending}").output for width in (250, 1120)]
        small, large = (
            [statistics.median(column) for column in zip(*runs, strict=True)]
            for runs in zip(*([predicting(path) for path in paths] for _ in range(7)), strict=True)
        )
        sizes, ratios = (
            [os.path.getsize(path) / 1e6 for path in paths],
            [b / a for a, b in zip(small, large, strict=True)],
        )
        check(
            f"{ending}, {sizes[1]:.0f} MB over {sizes[0]:.0f} MB",
            f"time {ratios[0]:.2f}, memory {ratios[1]:.2f}",
            max(ratios) <= 1.5,
            1.5,
        )
    for ending in ("ir", "tflite", "onnx"):
        nets = [chain(length) for length in (1000, 10_000)]
        models = [
            net.ir if ending == "ir" else edgemeter.convert(net, folder / f"long{i}.{ending}").output
            for i, net in enumerate(nets)
        ]
        short, long = in_turns([lambda model=model: seconds(lambda: predictor.predict(model)) for model in models], 5)
        check(f"{ending}, ten times the nodes", f"{long / short:.1f}", long <= 12 * short, 12)


def whole_set(folder):
    from ray_cluster import RayCluster

    whole, tenth = bench_data.json_lines(folder, "all"), folder / "tenth.jsonl"
    with open(whole, "rb") as lines, open(tenth, "wb") as file:
        file.writelines(islice(lines, 0, None, 10))
    arguments = "--predictor", bench_data.CPU, "--json"
    (_, small_mb), (one_s, large_mb) = (
        command("predict", path, *arguments, "--workers", "1") for path in (tenth, whole)
    )
    check(
        "memory",
        f"{small_mb:.0f} MB for a tenth of the set, {large_mb:.0f} MB for all",
        large_mb <= 1.2 * small_mb,
        "flat",
    )
    two_s, two_mb = command("predict", whole, *arguments)
    print(f"the whole set: {one_s:.0f} s in one process, {two_s:.0f} s on all cores, {two_mb:.0f} MB")
    if obstacle := RayCluster.obstacle():
        print(obstacle)
        return
    cluster = RayCluster()
    try:
        running = cluster.start(
            "predict", whole, *arguments, "--ray", cluster.address, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        ray_s = seconds(running.wait)
    finally:
        cluster.stop()
    check("Ray", f"{ray_s:.0f} s, {one_s / ray_s:.2f} times one process", running.returncode == 0, "it finishes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--parts", nargs="+", default=["nn-meter", "builder", "scale", "set"])
    parser.add_argument("--baseline", type=Path, help="a checkout of another release, to compare `Network` with")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    folder, predictor, cores = (
        options.folder.absolute(),
        edgemeter.Predictor.load(bench_data.CPU),
        os.sched_getaffinity(0),
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(Path(edgemeter.__file__).parent, quiet=1)
    parts = {
        "nn-meter": lambda: beside_nn_meter(folder),
        "builder": lambda: candidates(folder, options.baseline),
        "scale": lambda: start_and_scale(folder, predictor),
        "set": lambda: whole_set(folder),
    }
    for name in options.parts:
        os.sched_setaffinity(0, cores if name == "set" else [min(cores)])
        parts[name]()
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
