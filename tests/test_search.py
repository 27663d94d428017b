"""Predicting many networks: the builder, IR, and streams."""

import copy
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import pytest
from helpers import LITERT, ONNXRUNTIME, PHONE, kernels_of, random_candidate, random_net
from servers import descendants

import edgemeter
from edgemeter import EdgemeterError, Network, Predictor
from edgemeter.lowering.kernels import lower
from edgemeter.predicting.predictor import engine_of
from edgemeter.records.collecting import collector_paused


@pytest.mark.parametrize("name", [PHONE, LITERT])
def test_a_network_costs_what_its_ir_costs_in_any_order(name):
    predictor = Predictor.load(name)
    for net in map(random_candidate, range(60)):
        found = [predictor.predict(each).latency_ms for each in (net.ir, dict(sorted(net.ir.items())))]
        assert found == pytest.approx([predictor.predict(net).latency_ms] * 2)


def scramble(ir, draw):
    names = list(ir)
    entry = ir[name := draw.choice(names[1:])]
    given, change = entry["attr"], draw.randrange(9)
    if change == 0:
        given["type"] = draw.choice(("Relu", "Relu6", "Add", "Mul", "BiasAdd", "FusedBatchNorm", "Identity", "Reshape"))
    elif change == 1:
        entry["inbounds"] = entry["inbounds"][::-1]
    elif change == 2:
        entry["inbounds"] = [*entry["inbounds"][: draw.randrange(3)], draw.choice(names[: names.index(name)])]
    elif change == 3 and given["output_shape"][0]:
        given["output_shape"][0][draw.choice((0, -1))] = draw.choice((-1, 1, 7))
    elif change == 4:
        given["attr"].pop(draw.choice([*given["attr"], ""]), None)
    elif change == 5:
        given["attr"].update(
            draw.choice(({"constant": [1.0]}, {"constant": []}, {"data_format": "NCHW"}, {"pads": [1] * 4}))
        )
    else:  # a new op after it, which takes over some or all of its readers
        new, kind = f"{name}/after", draw.choice(("FusedBatchNormV3", "BiasAdd", "Identity", "Relu", "Mul", "Relu6"))
        for other in ir.values():
            other["inbounds"] = [new if each == name and draw.random() < 0.9 else each for each in other["inbounds"]]
        shapes = {key: copy.deepcopy(given["output_shape"]) for key in ("input_shape", "output_shape")}
        ir[new] = {"inbounds": [name], "attr": {"name": new, "type": kind, "attr": {}, **shapes}}


def test_odd_and_broken_ir_is_predicted_or_refused():
    draw, outcomes = random.Random(0), []
    for seed in range(500):
        ir = json.loads(json.dumps(random_candidate(seed, 3).ir))
        for _ in range(draw.randint(1, 5)):
            scramble(ir, draw)
        outcomes.append(ir)
    assert set(map(type, edgemeter.predict_many(outcomes, PHONE, workers=1))) == {edgemeter.Prediction, EdgemeterError}


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
@pytest.mark.parametrize("seed", range(8))
def test_a_network_costs_what_its_file_costs(seed, ending):
    net = random_candidate(seed)
    found = edgemeter.convert(net, f"net.{ending}")
    assert edgemeter.inspect(net).macs == edgemeter.inspect(found.output).macs
    assert sorted(kernels_of(net)) == sorted(kernels_of(found.output))


def test_shapes_are_worked_out_and_mistakes_are_named():
    net = Network("mine")
    x = net.conv(net.input(31, 20), 8, (3, 5), 2, padding="valid")
    assert (x.shape, net.max_pool(x).shape, net.dense(x, 4).shape) == ((1, 15, 8, 8), (1, 7, 4, 8), (1, 4))
    mistakes = {
        "don't match": lambda: net.add(x, net.conv(x, 9)),
        "larger than its image": lambda: net.max_pool(x, 9),
        "won't do for channels": lambda: net.conv(x, 2.5),
        "no activation is called": lambda: net.conv(x, 8, activation="swish"),
        "another network's": lambda: Network("other").softmax(x),
        "groups": lambda: net.conv(x, 9, groups=3),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(EdgemeterError, match=cause):
            mistake()


def test_a_network_is_measured_on_either_runtime():
    for runtime in ("litert", "onnxruntime"):
        found = edgemeter.measure(net := random_candidate(3), runtime=runtime, duration=0.02)
        assert (found.model, found.setup.runtime, found.macs) == (net.name, runtime, edgemeter.inspect(net).macs)


@pytest.mark.parametrize("name", [PHONE, ONNXRUNTIME])
def test_a_stream_gives_the_same_numbers_in_order_on_any_number_of_workers(name, examples):
    predictor = Predictor.load(name)
    models = [
        *(random_candidate(seed).ir for seed in range(70)),
        examples["tflite"],
        *map(random_candidate, range(40)),
        random_net(0),
    ]
    expected = list(map(predictor.predict, models))
    for workers in (1, 2):
        assert list(predictor.predict_many(iter(models), workers=workers)) == expected


def test_an_endless_stream_is_read_lazily_and_outlives_its_workers():
    stream = Predictor.load(PHONE).predict_many(
        ({"id": f"net_{seed}", "graph": random_candidate(seed).ir} for seed in count()), workers=2
    )
    names = [found.model for found in islice(stream, 40)]
    started = [each.pid for each in multiprocessing.active_children()]
    os.kill(started[0], signal.SIGKILL)
    names += [found.model for found in islice(stream, 260)]
    stream.close()
    assert names == [f"net_{seed}" for seed in range(300)]
    assert len(started) == 2 and not set(descendants(os.getpid())) & set(started)


def test_workers_need_no_main_guard_import_nothing_from_here_and_end_with_a_killed_caller():
    Path("random.py").write_text("raise SystemExit('imported from the current folder')")
    Path("scripts").mkdir()
    Path("scripts/search.py").write_text(f"""
import edgemeter, itertools, multiprocessing, time
net = edgemeter.Network()
net.conv(net.input(8, 8), 8)
stream = edgemeter.predict_many(itertools.repeat(net.ir), {PHONE!r}, workers=2)
print(len(list(itertools.islice(stream, 200))), len(multiprocessing.active_children()), flush=True)
time.sleep(60)
""")
    caller = subprocess.Popen([sys.executable, "scripts/search.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert caller.stdout.readline() == b"200 2\n"
    caller.kill()
    assert b"imported from" not in caller.communicate(timeout=20)[1]  # the pipes close once every worker is gone


def test_a_prediction_leaves_nothing_behind():
    net, predictor = Network(), Predictor.load(PHONE)
    x = net.input(8, 8)
    for _ in range(200):
        x = net.conv(x, 8, activation="hard_swish")
    predictor.predict(net)
    with collector_paused():
        before = sys.getallocatedblocks()
        for _ in range(20):
            predictor.predict(net)
        assert sys.getallocatedblocks() - before < 2000


def test_a_very_long_chain_is_freed_on_a_small_stack():
    program = f"""
import edgemeter, threading
net, predictor = edgemeter.Network(), edgemeter.Predictor.load({PHONE!r})
x = net.input(2, 2)
for _ in range(30_000):
    x = net.conv(x, 8)
threading.stack_size(1 << 19)
threading.Thread(target=lambda: print(len(predictor.predict(net).kernels))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "30001\n"


def test_bad_lines_keep_their_places(cli):
    lines = [json.dumps({"id": index, "graph": random_candidate(index).ir}) for index in range(50)]
    lines[7], lines[40] = "{broken", json.dumps({"id": "empty", "graph": {}})
    Path("nets.jsonl").write_text("\n".join(lines))
    alone, spread = (cli("predict", "nets.jsonl", "--predictor", PHONE, "--json", "--workers", n) for n in (1, 2))
    assert alone == spread
    assert [index for index, record in enumerate(alone.records) if "error" in record] == [7, 40]
    stream = Predictor.load(PHONE).predict_many("nets.jsonl")
    assert len(list(islice(stream, 7))) == 7
    with pytest.raises(EdgemeterError, match="line 8"):
        next(stream)


def test_the_example_searches_and_measures():
    script = Path(__file__).parents[1] / "examples" / "search.py"
    options = ["--predictor", LITERT, "--trials", "15", "--winners", "2", "--max-ms", "30", "--duration", "0.05"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert (done.stderr, done.stdout.count(", error ")) == ("", 2)


@pytest.mark.parametrize(("activation", "clamp"), [(None, 0), ("relu", 1), ("relu6", 2)])
def test_a_blocked_convolution_holds_only_a_relu(activation, clamp):
    net = Network()
    net.conv(net.input(8, 8, 32), 32, activation=activation)
    for ending, predictor, expected in (("onnx", ONNXRUNTIME, clamp), ("tflite", LITERT, min(clamp, 1))):
        graph = edgemeter.load(edgemeter.convert(net, f"net.{ending}").output)
        kernels = lower(graph, engine_of(Predictor.load(predictor)).rules).kernels
        assert [each.size.clamp for each in kernels if each.key.startswith("conv")] == [expected]
