"""Gives the commands cut and mutated copies of real models, logs and predictors.

Each must end in a result or in one-line errors. A copy that gives an internal error, a crash or a hang is kept.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from edgemeter.cli import main as edgemeter
from edgemeter.predictor.catalogue import SHIPPED

ROOT = Path(__file__).resolve().parents[1]
SHARED, FIXTURES = ROOT.parent / "shared", ROOT / "tests" / "fixtures"
PHONE, SMALL_MODEL = "cortexA76cpu_tflite21", SHARED / "models/tflite/mlperf_kws_dscnn_int8.tflite"
HANG_S = 90  # above the minute that a runtime is given to settle a model's shapes
_NUMBERS = (b"0", b"-1", b"1e999", b"99999999999999999999", b"NaN", b"null", b'""', b"[]", b"1,5")


def families():
    """Each one's share of the trials, its originals, and the commands that take one."""
    predict, models = [f"predict {{}} --predictor {PHONE} --json", "inspect {}"], SHARED / "models"
    graphs = [path for path in (models / "tf").glob("*.pb*") if path.stat().st_size < 500_000]
    logs = [
        path
        for path in (*(SHARED / "logs").rglob("*"), *(SHARED / "cases").rglob("*"))
        if path.suffix in (".log", ".txt", ".json")
    ]
    predictors = [
        *SHIPPED.glob("*_*.predictor"),
        *SHIPPED.glob("*pi5*"),
        *SHIPPED.glob("rk3588-*"),
        *FIXTURES.glob("*.predictor"),
    ]
    return {
        "tflite": (22, [*(models / "tflite").iterdir()], predict),
        "onnx": (14, [*(models / "onnx").iterdir()], predict),
        "tensorflow": (
            8,
            [
                *graphs,
                models / "tf/regression_checkpoint/model.meta",
                models / "tf/static_hashtable_savedmodel/saved_model.pb",
            ],
            [*predict, "graph list {}"],
        ),
        "ir": (8, [*(models / "ir").iterdir()], predict),
        "logs": (25, logs, ["import {} --json", "explain {}", "report {} --format vlab -o out"]),
        "tables": (
            4,
            [*(SHARED / "cases/pixel4").glob("*.csv")],
            [f"explain {{}} {SHARED}/cases/pixel4/arm32_build.csv"],
        ),
        "measurements": (
            4,
            [FIXTURES / "measurement_v1.json"],
            ["explain {}", "import {}", "report {} --format csv -o out.csv"],
        ),
        "predictors": (15, predictors, [f"predict {SMALL_MODEL} --predictor {{}}"]),
    }


def mutant(data, draw):
    """In a model, most changes go near its ends, where its structure is."""
    data, kind = bytearray(data), draw.randrange(6)
    if kind == 0:
        return data[: draw.randrange(len(data))]
    for _ in range(draw.choice((1, 1, 2, 8))):
        reach = min(draw.choice((200, 5000, 50_000, len(data))), len(data))
        at = draw.choice((0, len(data) - reach)) + draw.randrange(max(reach, 1))
        if kind == 1:
            del data[at : at + draw.choice((1, 4, 100))]
        elif kind == 2:
            data[at:at] = data[at : at + draw.choice((1, 4, 100))]
        elif kind == 3 and (number := re.compile(rb"[0-9][0-9.]*").search(data, at)):
            data[number.start() : number.end()] = draw.choice(_NUMBERS)
        else:
            data[at : at + 1] = bytes([draw.choice((0, 1, 127, 255, draw.randrange(256)))])
    return data


def trial(seed, kinds):
    draw = random.Random(seed)
    (name,) = draw.choices(list(kinds), [share for share, *_ in kinds.values()])
    original = draw.choice(sorted(kinds[name][1]))
    return name, f"{seed}{original.suffix}", mutant(original.read_bytes(), draw), draw.choice(kinds[name][2])


def work(seeds, pipe):
    kinds = families()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed in seeds:
            _, file, data, command = trial(seed, kinds)
            Path(file).write_bytes(data)
            signal.alarm(HANG_S)
            errors = io.StringIO()
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
                    edgemeter(command.format(file).split())
            except SystemExit as stop:
                stray = [
                    line
                    for line in errors.getvalue().split("\n")
                    if "internal error" in line or (line and not re.match("(error|warning|note): ", line))
                ]
                pipe.send(f"stray output: {stray[0]}" if stray else "error" if stop.code else "result")
            except Exception:
                pipe.send("".join(traceback.format_exc().splitlines(True)[-5:]))
            os.remove(file)


def run(seeds, folder):
    """A new process takes over after a crash or a hang."""
    counts, kinds, seeds = Counter(), families(), list(seeds)[::-1]
    while seeds:
        ours, theirs = multiprocessing.Pipe(False)
        (child := multiprocessing.Process(target=work, args=(seeds[::-1], theirs))).start()
        theirs.close()
        while seeds and child:
            try:
                outcome = ours.recv()
            except EOFError:
                child.join()
                outcome, child = f"ended by signal {-child.exitcode}", None
            seed = seeds.pop()
            counts[outcome if outcome in ("result", "error") else "finding"] += 1
            if outcome not in ("result", "error"):
                _, file, data, command = trial(seed, kinds)
                (folder / file).write_bytes(data)
                print(f"edgemeter {command.format(folder / file)}\n{outcome}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    counts = run(range(options.first, options.first + options.count), options.folder.absolute())
    print(dict(counts))
    sys.exit(bool(counts["finding"]))


if __name__ == "__main__":
    main()
