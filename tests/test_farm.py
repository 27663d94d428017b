"""Several devices, with and without Ray."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from helpers import PHONE, conv, need_part, random_candidate
from ray_cluster import RayCluster
from servers import SSHD, Sshd, wait_for

import edgemeter
from edgemeter.devices import device as device_module
from edgemeter.farms.farm import Farm
from edgemeter.records.errors import LinkError
from edgemeter.training.journal import Journal


@pytest.fixture
def boards(tmp_path_factory, monkeypatch):
    """Two servers, each with a work folder of its own."""
    need_part(None if SSHD else "sshd is missing")
    first, second = servers = [Sshd(tmp_path_factory.mktemp("sshd")) for _ in range(2)]
    with open(first.folder / "config", "a") as config:
        config.write(
            (second.folder / "config").read_text().replace("Host board", "Host spare").replace("Host *", "Host spare")
        )
    with open(first.folder / "known_hosts", "a") as known:
        known.write((second.folder / "known_hosts").read_text())
    second.device = second.device.replace("board", "spare")
    monkeypatch.setenv("PATH", first.path)
    monkeypatch.setattr(device_module, "RECONNECT_PAUSES_S", (0.1,))
    yield servers
    for server in servers:
        if server.process.poll() is None:
            server.kill()


def models(count):
    return [conv("tflite", channels=8 * (index + 1), path=f"m{index}.tflite") for index in range(count)]


def failing_after(name, limit, done):
    def call(index):
        if sum(who == name for who, _ in done) >= limit:
            raise LinkError(name, "gone", "Plug it in")
        done.append((name, index))
        return index

    return call


@pytest.mark.parametrize("last", range(4))
def test_each_task_is_done_once_whenever_a_device_is_lost(last):
    done, tasks = [], [(index,) for index in range(12)]
    farm = Farm({"a": failing_after("a", last, done), "b": failing_after("b", 99, done)})
    assert farm.share(tasks, lambda _: None) == list(range(12))
    assert sorted(index for _, index in done) == list(range(12))
    lonely = Farm({"c": failing_after("c", last, done)}).share(tasks, lambda _: None)
    assert [getattr(each, "cause", each) for each in lonely] == [*range(last), *["gone"] * (12 - last)]


def test_models_are_shared_and_a_lost_device_loses_none(cli, boards):
    names, devices = models(6), [f"--device={board.device}" for board in boards]
    threading.Thread(target=lambda: (wait_for(lambda: boards[1].logins >= 2), boards[1].kill())).start()
    result = cli("measure", *names, "absent.tflite", *devices, "--duration", "50ms", "-o", "m.json", "--json")
    assert [record["model"] for record in result.records] == [*names, "absent.tflite"]
    assert {record["setup"]["device"] for record in result.records[:6]} == {"ssh://board", "ssh://spare"}
    assert "ssh://spare is lost" in result.err
    assert len(edgemeter.Measurement.load("m.json")) == 6


def test_like_devices_pool_their_probes_and_take_over_from_a_lost_one(boards):
    def cut():
        wait_for(lambda: sum(path.stat().st_size > 20_000 for path in Path().glob("*.journal")) == 2, 90)
        boards[1].kill()

    threading.Thread(target=cut).start()
    predictor = edgemeter.build(
        "pool.predictor", device=[board.device for board in boards], budget=25, keep_journal=True
    )
    probes = []
    for path in Path().glob("*.journal"):
        with Journal(path) as journal:
            probes.append((journal.elapsed_s, [(each.arm, each.seed) for each in journal.samples if each.is_probe]))
    (short_s, few), (long_s, many) = sorted(probes)
    assert len({*few, *many}) == len(few) + len(many)
    assert long_s > 25 > short_s
    assert predictor.setup.device is None
    assert any("ssh://spare was lost" in warning for warning in predictor.validation.warnings)


def test_unlike_devices_are_never_pooled(cli, boards):
    from replays import sysfs

    other = f"{boards[1].device}&sysfs={sysfs(Path('sys').absolute())}"
    with_clocks = f"{boards[0].device}&sysfs={sysfs(Path('fast').absolute())}"
    for path in Path("fast").rglob("scaling_governor"):
        path.write_text("performance\n")
    result = cli("build", "--device", with_clocks, "--device", other, "--budget", "10s", "-o", "pool.predictor")
    assert "governor: performance against" in result.err.splitlines()[-1]
    assert not list(Path().glob("pool*"))


@pytest.fixture(scope="module")
def cluster():
    need_part(RayCluster.obstacle())
    yield (started := RayCluster())
    started.stop()


def test_ray_gives_the_same_numbers_when_a_worker_is_killed(cli, cluster):
    lines = [json.dumps({"id": f"n{index}", "graph": random_candidate(index % 400).ir}) for index in range(4000)]
    lines[2500] = "{broken"
    Path("nets.jsonl").write_text("\r\n".join(lines))
    arguments = "predict", "nets.jsonl", "--predictor", PHONE, "--json"
    with open("out", "w") as out, open("err", "w") as err:
        running = cluster.start(*arguments, "--ray", cluster.address, stdout=out, stderr=err)
        os.kill(wait_for(lambda: cluster.workers("ray::Map"), 90)[0], signal.SIGKILL)
        assert running.wait(120) == 1
    alone = cli(*arguments, "--workers", "1")
    assert Path("out").read_text().splitlines() == alone.out.splitlines()
    assert "A worker died" in Path("err").read_text()
    assert "line 2501" in alone.records[2500]["error"]


def test_a_killed_actors_work_moves_to_the_other(cluster, tmp_path):
    Path("home").mkdir()
    names, devices = models(5), [f"--device=local?folder={tmp_path / name}" for name in "ab"]
    running = cluster.start("measure", *names, *devices, "--duration", "200ms", "--json", "--ray", cluster.address)
    os.kill(wait_for(lambda: cluster.workers("_Station.call"), 90)[0], signal.SIGKILL)
    out, err = running.communicate(timeout=120)
    assert [record["model"] for record in map(json.loads, out.splitlines()) if record["latency_ms"] > 0] == names
    assert (running.returncode, err.count("its Ray worker failed")) == (0, 1)


def test_no_cluster_is_started_and_an_absent_one_is_named(cli, monkeypatch):
    Path("nets.jsonl").write_text(json.dumps({"id": 1, "graph": random_candidate(0).ir}))
    assert "starts none" in cli("predict", "nets.jsonl", "--predictor", PHONE, "--ray", "local").err
    assert "no Ray cluster answers" in cli("predict", "nets.jsonl", "--predictor", PHONE, "--ray", "127.0.0.1:1").err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in cli("predict", "nets.jsonl", "--predictor", PHONE, "--ray", "auto").err
