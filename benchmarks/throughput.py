"""The speed of predicting, beside nn-Meter's kernel detection, on one core; then on two, and on Ray.

nn-Meter 2.0 runs in an environment of its own. Each side is a new process on one core, with compiled bytecode, and the
figures are medians of interleaved rounds. The IR is 204 distinct networks of nn-Meter's benchmark. The files are 60 of
the example's candidates, already loaded, and nn-Meter gets the IR of those very files. The search describes and
predicts 6,000 such candidates from a cold start, and still meets 9,300 new blocks.
"""

import argparse
import compileall
import inspect
import json
import os
import random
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

import edgemeter

sys.path += [str(bench_data.ROOT / "examples"), str(bench_data.ROOT / "tests")]

ROUNDS, EVERY = 5, 100
FILES = 60  # of the example's candidates, become TFLite and ONNX files
CANDIDATES, MANY_CANDIDATES = 6000, 100_000
TARGETS = {"predict": 0, "predict_many": 25, "loaded": 40}  # times nn-Meter
SEARCH_TARGET, UNCHANGED_TARGET, HANDED_OVER_TARGET, START_TARGET = 200, 3, 20, 2.3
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
# The example's candidates, from a cold start and without the cost of Optuna's bookkeeping.
_SEARCH = f"""
import json, sys, time
{_OURS}
from search import candidate
choices, way = json.load(open(sys.argv[1])), sys.argv[2]
if way != "handed over":
    edgemeter.Network.block = lambda net, function, *given: function(net, *given)
class Drawn:
    def __init__(self, number, choices):
        self.number = number
        self.suggest_int = self.suggest_float = self.suggest_categorical = lambda name, *_, **__: choices[name]
nets = (candidate(Drawn(*each))[0] for each in enumerate(choices))
start = time.perf_counter()
for _ in map(predictor.predict, nets) if way == "one by one" else predictor.predict_many(nets, workers=1): pass
print(time.perf_counter() - start)
"""
_MEMORY = f"""
import random, re, sys
{_OURS}
from search import candidate
exec(sys.argv[1])
for _ in predictor.predict_many((candidate(RandomTrial(n))[0] for n in range(int(sys.argv[2]))), workers=1): pass
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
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


def nn_meter(folder, lines):
    """A job that finds the kernels of those networks."""
    python = folder / "nn-meter" / "bin" / "python"
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "nn-meter==2.0", "setuptools<81"], check=True)
    rules = folder / "rules.json"
    rules.write_text(json.dumps({f"BF_{pair}": {"obey": True} for pair in _FUSED.split()} | {"MON": {"obey": 0}}))
    return timed(python, _TIMED.format(*_SIDES["nn-Meter"]), lines, rules, HOME=str(folder))


def beside_nn_meter(folder):
    sample = bench_data.json_lines(folder, "sample", "--every", str(EVERY))

    def compare(lines, titles):
        sides = [timed(sys.executable, _TIMED.format(*_SIDES[name]), lines) for name in titles]
        count = lines.read_bytes().count(b"\n")
        theirs, *ours = in_turns([nn_meter(folder, lines), *sides], ROUNDS)
        print(f"nn-Meter finds the kernels of {count} networks in {1000 * theirs / count:.1f} ms each")
        for (name, title), own in zip(titles.items(), ours, strict=True):
            found = f"{1000 * own / count:.2f} ms each, {theirs / own:.0f} times faster"
            check(title, found, theirs / own >= TARGETS[name], TARGETS[name] or "none")

    compare(sample, {"predict": "predict, IR", "predict_many": "predict_many, IR"})
    for ending in ("tflite", "onnx"):
        compare(as_files(folder, ending), {"loaded": f"predict, loaded {ending}"})


def as_files(folder, ending):
    """JSON Lines that name model files, each with the IR of that very file for nn-Meter."""
    from search import candidate

    lines = folder / f"candidates-{ending}.jsonl"
    if not lines.exists():
        found = []
        for trial in map(RandomTrial, range(FILES)):
            model = edgemeter.convert(candidate(trial)[0], folder / f"candidate{trial.number}.{ending}").output
            ir = Path(edgemeter.convert(model, f"{model}.json").output).read_text()
            found.append(json.dumps({"id": model, "graph": json.loads(ir)}) + "\n")
        lines.write_text("".join(found))
    return lines


def timed(python, code, *arguments, **variables):
    """A job that runs a program, and returns the seconds that it prints."""
    program, env = [python, "-c", code, *arguments], os.environ | variables
    return lambda: float(subprocess.run(program, capture_output=True, check=True, env=env).stdout.split()[-1])


class RandomTrial:
    def __init__(self, number):
        self.number = number
        self.params = {}
        self._draw = random.Random(number)

    def suggest_int(self, name, low, high, step=1):
        return self.params.setdefault(name, self._draw.randrange(low, high + 1, step))

    def suggest_float(self, name, low, high):
        return self.params.setdefault(name, self._draw.uniform(low, high))

    def suggest_categorical(self, name, choices):
        return self.params.setdefault(name, self._draw.choice(choices))


def candidates(folder, baseline):
    from search import candidate

    trials = list(map(RandomTrial, range(CANDIDATES)))
    for trial in trials:
        candidate(trial)
    choices = folder / "choices.json"
    choices.write_text(json.dumps([trial.params for trial in trials]))

    def search(tree, way):
        compileall.compile_dir(tree / "src", quiet=1)
        path = os.pathsep.join((str(tree / "src"), str(bench_data.ROOT / "examples")))
        return timed(sys.executable, _SEARCH, choices, way, PYTHONPATH=path)

    jobs = {way: search(bench_data.ROOT, way) for way in ("batched", "one by one", "handed over")}
    jobs |= {f"baseline, {way}": search(baseline, way) for way in ("batched", "one by one") if baseline}
    jobs["nn-Meter"] = nn_meter(folder, as_files(folder, "tflite"))
    each_ms = {
        name: 1000 * seconds / (FILES if name == "nn-Meter" else CANDIDATES)
        for name, seconds in zip(jobs, in_turns(jobs.values(), 3), strict=True)
    }
    print(", ".join(f"{name} {ms:.3f} ms" for name, ms in each_ms.items()))
    ratios = [("batched", "nn-Meter", SEARCH_TARGET), ("one by one", "nn-Meter", SEARCH_TARGET)]
    if baseline:
        ratios += [(way, f"baseline, {way}", UNCHANGED_TARGET) for way in ("batched", "one by one")]
        ratios += [("handed over", "baseline, batched", HANDED_OVER_TARGET)]
    for ours, other, target in ratios:
        ratio = each_ms[other] / each_ms[ours]
        check(f"{ours}, against {other}", f"{ratio:.1f} times faster", ratio >= target, target)


def memory_of_search():
    program = sys.executable, _MEMORY, inspect.getsource(RandomTrial)
    examples = str(bench_data.ROOT / "examples")
    half, whole = (timed(*program, str(MANY_CANDIDATES // share), PYTHONPATH=examples)() for share in (2, 1))
    check("memory", f"{half:.0f} MB for half of the candidates, {whole:.0f} MB for all", whole <= 1.1 * half, "flat")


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
    parser.add_argument("--parts", nargs="+", default=["nn-meter", "builder", "memory", "scale", "set"])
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
        "memory": memory_of_search,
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
