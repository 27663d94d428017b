"""What phones' and boards' kernels and programs do, replayed."""

import os
import platform
import shutil
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest
from helpers import FIXTURES, LITERT, StandIn, built, conv, need_part
from packaging.requirements import Requirement
from replays import ARMNN, RUN, benchmark_model, execute_network, program, sysfs

import edgemeter
from edgemeter.devices import facts, local
from edgemeter.devices.device import Device
from edgemeter.devices.state import read_state
from edgemeter.formats.writing import new_builder
from edgemeter.graph.attrs import Axis
from edgemeter.records.errors import RunError
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.log_files import read_log
from edgemeter.runtimes.survey import how_to_install, installed_runtimes
from edgemeter.runtimes.target import choose_target
from edgemeter.timing.drivers import open_driver
from edgemeter.training.discovery import Discovery
from edgemeter.training.journal import Journal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="device state needs Linux")

POLICY = Path("sys/devices/system/cpu/cpufreq/policy0")
LITERT_2 = """\
INFO: STARTING!
INFO: Num threads: [2]
INFO: Created TensorFlow Lite XNNPACK delegate for CPU.
INFO: Running benchmark for at least 1 iterations and at least 0.5 seconds but terminate if exceeding 150 seconds.
INFO: count=5 first=900 curr=520 min=510 max=900 avg=600 std=150

INFO: Running benchmark for at least 20 iterations and at least 0 seconds but terminate if exceeding 150 seconds.
INFO: count=20 first=520 curr=520 min=510 max=540 avg=520 std=8

INFO: [benchmark_litert_model.h:80] ========== BENCHMARK RESULTS ==========
INFO: [benchmark_litert_model.h:90] Inference (avg):      0.52 ms (20 runs)
"""
REPLACING = (
    "VERBOSE: Replacing 40 out of 42 node(s) with delegate ({}) node, yielding 2 partitions for subgraph 0 (main).\n"
)
PROFILE = """\
========== Run Order ==========
[node type] [start] [first] [avg ms] [%] [cdf%] [mem KB] [times called] [Name]
{} 0.000 0.300 0.200 80.000% 80.000% 0.000 50 [Delegate]:0
SOFTMAX 0.450 0.120 0.100 20.000% 100.000% 0.000 25 [Builtin]:7

Timings (microseconds): count=2 curr=12500
"""
ON_THE_CPU = PROFILE.format("Delegate/Convolution (NHWC, F32) IGEMM")


def litert_2(said="", profile=ON_THE_CPU, **more):
    log = LITERT_2.replace("INFO: Created", f"{said}INFO: Created")
    return benchmark_model(version="litert2.1.3", log=log, profile=profile, record=Path("calls").absolute(), **more)


def imported(text):
    (found,) = read_log("log", text.encode())
    return found


def on_path(monkeypatch, name, body):
    Path("bin").mkdir(exist_ok=True)
    program(f"bin/{name}", body)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("kernel", "delegate"), [("LITERT_CL", "gpu"), ("LITERT_METAL", "gpu"), ("DispatchDelegate", "npu")]
)
def test_an_accelerator_is_known_by_its_line_or_else_by_a_profile(kernel, delegate):
    found = edgemeter.measure(conv("tflite"), binary=litert_2(REPLACING.format(kernel)), delegate=delegate)
    assert (found.setup.delegate, found.delegation.fallback_ops) == (delegate, 2)
    assert "profiler" not in Path("calls").read_text()
    found = edgemeter.measure("model.tflite", binary=litert_2(profile=PROFILE.format(kernel)), delegate=delegate)
    assert (found.setup.delegate, found.latency_ms, found.delegation.fallback) == (delegate, 0.52, {"SOFTMAX": 1})


@pytest.mark.parametrize("delegate", ["gpu", "npu"])
def test_an_accelerator_that_took_no_op_is_an_error(cli, delegate):
    options = "--binary", litert_2(), "--delegate", delegate
    assert f"the {delegate} delegate took no op" in cli("measure", conv("tflite"), *options).error
    assert "took no op" in cli("build", *options, "--budget", "10s", "-o", "p.predictor").error


def test_an_npu_is_given_its_libraries(sshd):
    for name in ("libLiteRtDispatch_Qualcomm.so", "libQnnHtp.so"):
        Path(name).write_text("x")
    listed = f'for w; do case $w in --dispatch_library_path=*) ls "${{w#*=}}" > {os.getcwd()}/found;; esac; done'
    tool = litert_2(REPLACING.format("DispatchDelegate"), then=listed)
    edgemeter.measure(conv("tflite"), binary=tool, delegate="npu", device=sshd.device)
    assert {"libLiteRtDispatch_Qualcomm.so", "libQnnHtp.so"} < set(Path("found").read_text().split())
    assert "--compiler_plugin_library_path=/" in Path("calls").read_text()


def test_a_pasted_command_does_not_make_a_run_the_accelerators():
    missing = "WARNING: [gpu_registry.cc:99] GPU accelerator could not be loaded and registered.\n"
    for flag, said in (("gpu", missing), ("npu", "")):
        found = imported(f"$ benchmark_model --use_{flag}=true\n{said}{LITERT_2}")
        assert found.setup.delegate == "xnnpack" and "took no op" in found.warnings[0]
    assert "only the command says" in imported(f"$ benchmark_model --use_gpu=true\n{LITERT_2}").warnings[0]


def test_calls_that_are_counted_over_every_run():
    whole, alone = imported(LITERT_2 + ON_THE_CPU), imported(ON_THE_CPU)
    assert [each.latency_ms for each in whole.layers] == [each.latency_ms for each in alone.layers] == [0.4, 0.1]
    assert (whole.latency_ms, whole.runs, alone.latency_ms, alone.runs) == (0.52, 20, None, None)
    assert (whole.setup.delegate, whole.delegation.fallback) == ("xnnpack", {"SOFTMAX": 1})


def test_a_gpu_partition_is_not_taken_for_one_fused_kernel():
    with Device().connected() as device:
        device.lock(0)
        tool = litert_2(profile=PROFILE.format("LITERT_CL"))
        assert not Discovery(
            open_driver(choose_target(RUNTIMES["benchmark_model"], device, "gpu", binary=tool))
        ).profiles


def test_probes_take_a_programs_own_indices_and_a_failed_trial_is_said(capsys):
    from edgemeter.training.probes.sampling import Sampler
    from edgemeter.training.probes.streams import gather

    def note_tables(graph):
        tables.extend(node.inputs[0].dims[0] for node in graph.nodes if node.op == "gather")
        return 1.0

    def refuse(graph):
        raise RunError("probe", "gather index out of bounds", "")

    tables = []
    Discovery(StandIn("litert", note_tables)).rules()
    for seed in range(60):
        gather("gather", net := new_builder("tflite"), Sampler(seed))
        note_tables(net)
    assert len(tables) > 60 and min(tables) >= 100 and not capsys.readouterr().err
    assert "fold:weights" not in Discovery(StandIn("litert", refuse)).rules()
    assert "did not run" in capsys.readouterr().err


def test_indices_go_as_ranges_or_draw_a_warning():
    def lookup(net):
        net.op("gather", [net.constant((50, 8)), net.input((6,), "int32")], (6, 8), attrs=Axis(0))

    assert not edgemeter.measure(model := built("tflite", lookup), binary=litert_2()).warnings
    assert "--input_layer_value_range=t2,0,49" in Path("calls").read_text()
    assert "only 0 to 49 are safe" in edgemeter.measure(model, binary=benchmark_model(version="litert2")).warnings[0]


def test_an_external_delegate_finds_its_libraries_and_takes_options(sshd):
    Path("armnn").mkdir()
    for name in ("libarmnnDelegate.so", "libarmnn.so.33"):
        Path("armnn", name).write_text("x")
    listed = f'IFS=:; for d in $LD_LIBRARY_PATH; do ls "$d"; done > {os.getcwd()}/found'
    tool = benchmark_model(log=RUN.replace("XNNPACK", "EXTERNAL"), then=listed, record=Path("calls").absolute())
    delegate = "armnn/libarmnnDelegate.so?backends=GpuAcc,CpuAcc&logging-severity=info"
    found = edgemeter.measure(conv("tflite"), binary=tool, delegate=delegate, device=sshd.device)
    assert "libarmnn.so.33" in Path("found").read_text() and found.setup.delegate == f"external:{delegate}"
    assert "--external_delegate_options=backends:GpuAcc,CpuAcc;logging-severity:info" in Path("calls").read_text()


def armnn_profile(key):
    event = f'"{key}": {{"type": "Event", "Wall clock time_#5": {{"raw": [2000.0, 1000.0], "unit": "us"}}}}'
    return ARMNN + f'{{"ArmNN": {{"inference_measurements_#1": {{"Execute_#2": {{{event}}}}}}}}}\n'


def test_arm_nn_puts_a_layers_name_first():
    found = imported(armnn_profile("Conv2D:0:3_ClConvolution2dWorkload_Execute_#5"))
    assert (found.layers[0].name, found.layers[0].op, found.setup.delegate) == (
        "Conv2D:0:3",
        "ClConvolution2d",
        "GpuAcc",
    )
    assert "waits for the GPU" in found.warnings[0]


def test_execute_network_must_show_its_gpu_and_be_recent(cli):
    def run(tool):
        return cli("measure", conv("tflite"), "--binary", tool, "--delegate", "GpuAcc,CpuAcc", "--json")

    shown = run(execute_network(armnn_profile("a_ClConvolution2dWorkload_Execute_#5")))
    assert shown.records[0]["setup"]["delegate"] == "GpuAcc"
    assert "took no op" in run(execute_network(armnn_profile("a_NeonConvolution2dWorkload_Execute_#5"))).error
    old = program("ExecuteNetwork", "echo \"Option 'N' does not exist\"; exit 1")
    assert "older than Arm NN 22.08" in run(old).error


def test_python_runtimes_say_what_they_took(cli):
    cores = len(os.sched_getaffinity(0))
    found = edgemeter.measure(conv("onnx"), runtime="openvino", threads=cores + 6, duration=0.05)
    assert found.setup.threads <= cores and f"of the {cores + 6} threads" in found.warnings[-1]
    assert "it finds no NPU" in cli("measure", "model.onnx", "--runtime", "openvino", "--delegate", "npu").error
    tool = benchmark_model(log=RUN.replace("[2]", "[3]"))
    assert edgemeter.measure(conv("tflite"), binary=tool, threads=8).setup.threads == 3
    need_part(None if "armnn" in installed_runtimes(Device()).packages else "PyArmNN is missing")
    assert (
        "no GpuAcc backend" in cli("measure", "model.tflite", "--runtime", "armnn", "--delegate", "GpuAcc,CpuRef").error
    )


def limits():
    return [(POLICY / f"scaling_{name}").read_text().strip() for name in ("governor", "min_freq", "max_freq")]


def test_a_cap_for_heat_is_not_written_back(cli):
    device = f"local?sysfs={sysfs()}"
    (POLICY / "scaling_max_freq").write_text("1209600\n")
    (cooling := Path("sys/class/thermal/cooling_device0")).mkdir()
    (cooling / "type").write_text("cpufreq-cpu0\n")
    (cooling / "cur_state").write_text("2\n")
    result = cli(
        "measure", conv("tflite"), "--device", device, "--binary", benchmark_model(), "--frequency", "min", "--cpus", 0
    )
    assert limits() == ["schedutil", "576000", "1785600"] and "schedutil, 576 to 1785.6 MHz" in result.err


def test_a_kernel_without_the_userspace_governor_is_pinned_by_its_limits():
    device, tool = (
        f"local?sysfs={sysfs()}",
        benchmark_model(then=f"cat {POLICY.absolute()}/scaling_m* > {os.getcwd()}/during"),
    )
    (POLICY / "scaling_available_governors").write_text("performance schedutil\n")
    before, found = (
        limits(),
        edgemeter.measure(conv("tflite"), device=device, binary=tool, cpus="0", frequency="1209.6MHz"),
    )
    assert Path("during").read_text().split() == ["1209600"] * 2
    assert (found.setup.frequency_khz, found.setup.governor, limits()) == (1209600, "schedutil", before)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("0x0", "0x60006", "a capped clock and throttling"),
        ("0x0", "0x10000", "low voltage"),
        ("0x50000", "0x50000", None),
    ],
)
def test_a_pis_firmware_is_asked(monkeypatch, before, after, cause):
    Path("flags").write_text(before)
    on_path(monkeypatch, "vcgencmd", f"echo throttled=$(cat {os.getcwd()}/flags)")
    tool = benchmark_model(then=f"echo {after} > {os.getcwd()}/flags")
    found = edgemeter.measure(conv("tflite"), device=f"local?sysfs={os.getcwd()}", binary=tool)
    assert found.throttled is bool(cause) and (not cause or cause in found.warnings[-1])


def test_temperatures_that_are_none_and_those_that_are_hidden(monkeypatch):
    root, transport = sysfs(), Device().transport
    (zone := root / "class/thermal/thermal_zone9").mkdir()
    (zone / "type").write_text("cpu-hw-trip-0\n")
    (zone / "temp").write_text("105000\n")
    assert read_state(transport, str(root)).temperature_c == 35
    reading = "\tTemperature{{mValue={}, mType={}, mName=x, mStatus=0}}\n".format
    service = (
        f"Cached temperatures:\n{reading(80.0, 0)}Current temperatures from HAL:\n{reading(43.5, 0)}{reading(60.0, 2)}"
    )
    service += "Current cooling devices from HAL:\n\tCoolingDevice{mValue=100, mType=0, mName=fan}\n"
    on_path(monkeypatch, "dumpsys", f"printf %s '{service}'")
    assert read_state(transport, os.getcwd(), android=True).temperature_c == 43.5


def test_arm_cores_and_macs_are_named(monkeypatch):
    core = "processor\t: 0\nCPU implementer\t: {}\nCPU architecture: 8\nCPU variant\t: 0x2\nCPU part\t: {}\n\n".format
    proc = {"cpuinfo": core("0x41", "0xd05") * 2 + core("0x41", "0xd0b") + core("0x51", "0x805")}
    proc["device-tree/model"] = "Radxa ROCK 5B\0"
    monkeypatch.setattr(local.Local, "read", lambda _, root, names: {x: proc[x] for x in names if x in proc})
    assert (Device().facts.cpu, Device().facts.product) == (
        "Cortex-A55 + Cortex-A76 + part 0x51:0x805",
        "Radxa ROCK 5B",
    )
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    on_path(monkeypatch, "sysctl", 'case $2 in hw.model) echo Mac14,6;; *) echo "Apple M2 Max";; esac')
    assert (Device().facts.cpu, Device().facts.product) == ("Apple M2 Max", "Mac14,6")


def test_the_runtimes_are_required_only_where_they_are_built():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted = [
        each for each in map(Requirement, project["dependencies"]) if each.name in ("ai-edge-litert", "onnxruntime")
    ]

    def names(system, machine):
        where = {"sys_platform": system, "platform_machine": machine, "python_version": "3.12"}
        return [each.name for each in wanted if each.marker.evaluate(where)]

    assert len(names("linux", "aarch64")) == len(names("darwin", "arm64")) == len(names("win32", "AMD64")) == 2
    assert (names("darwin", "x86_64"), names("linux", "armv7l")) == (["onnxruntime"], [])


def test_advice_fits_the_system():
    def advice(**changes):
        device = Device("ssh://board")
        device.facts = facts.Facts(
            **{**{key: getattr(Device().facts, key) for key in facts.Facts.__slots__}, **changes}
        )
        return how_to_install(device, RUNTIMES["litert"])

    assert "convert the model to TFLite" in advice(system="Android 15")
    assert "--binary" in advice(abi="arm32") and "Intel Macs" in advice(system="Darwin", abi="x86_64")


def test_windows_has_no_shell_and_deletes_no_open_file(cli, monkeypatch):
    monkeypatch.setattr(local, "HAS_SHELL", False)
    assert "Windows lacks" in cli("measure", conv("tflite"), "--binary", benchmark_model()).error
    assert "litert" in installed_runtimes(Device()).packages
    unlink, closed = Path.unlink, []
    monkeypatch.setattr(
        Path, "unlink", lambda path, **more: (closed.append(journal._file.closed), unlink(path, **more))
    )
    with Journal(Path(shutil.copy(FIXTURES / "litert_v1.journal", "j"))) as journal:
        journal.is_spent = True
    assert closed == [True] and not Path("j").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line["kernels"][0].__setitem__(1, [0] * len(line["kernels"][0][1])),
        lambda line: line["kernels"][0].__setitem__(1, [1e300] * len(line["kernels"][0][1])),
        lambda line: line["kernels"][0].__setitem__(0, line["kernels"][0][0].partition("/")[0]),
    ],
)
def test_a_journal_that_was_edited_is_refused_on_reading(damage):
    lines = (FIXTURES / "litert_v1.journal").read_bytes().splitlines()
    damage(line := msgspec.json.decode(lines[2]))
    Path("j").write_bytes(b"\n".join([*lines[:2], msgspec.json.encode(line), *lines[3:], b""]))
    with pytest.raises(edgemeter.EdgemeterError, match="line 3 is damaged"):
        Journal(Path("j"))


def test_no_predictor_is_written_or_read_that_is_unsound():
    from edgemeter.predictor.file import read_predictor, write_predictor

    text = (FIXTURES / "litert_v1.journal").read_text()
    Path("j").write_text(text.replace('"rules":[', '"rules":["block:0",', 1))
    with pytest.raises(edgemeter.EdgemeterError, match="line 1 is damaged"):
        Journal(Path("j"))
    stored = read_predictor(LITERT)
    for change in ({"tree_depth": 0}, {"tree_depth": 1}, {"rules": ("conv+rleu",)}):
        Path("p").write_bytes(msgspec.json.encode(broken := msgspec.structs.replace(stored, **change)))
        with pytest.raises(edgemeter.EdgemeterError, match=r"damaged|rules"):
            read_predictor("p")
        with pytest.raises(edgemeter.EdgemeterError, match="would not load"):
            write_predictor("q", broken)
    assert not Path("q").exists()


@pytest.mark.parametrize(
    ("line", "words"), [('pyhton = "x"', "address, python, binary"), ('folder = "a\\u0000b"', "`folder`")]
)
def test_a_wrong_key_names_its_device(cli, line, words):
    Path("home").mkdir()
    Path("home/devices.toml").write_text(f'[devices.a]\naddress = "local"\n[devices.pi]\naddress = "local"\n{line}\n')
    error = cli("devices", "a").error
    assert "the device pi" in error and words in error


def test_a_report_of_many_results_is_one_table(cli):
    found = imported(RUN)
    lines = (msgspec.json.encode(msgspec.structs.replace(found, model=f"m{i}").to_dict()) for i in range(500))
    Path("many.json").write_bytes(b"\n".join(lines))
    for kind in ("html", "csv"):
        assert cli("report", "many.json", "--format", kind, "-o", f"r.{kind}").status == 0
        assert "m499" in Path(f"r.{kind}").read_text()
    assert len(Path("r.csv").read_text().splitlines()) == 501
