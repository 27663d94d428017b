"""Stand-ins for what can't be had here: benchmark programs, and a phone's sysfs."""

from pathlib import Path
from shlex import quote

FLAGS_2_1 = (
    "graph num_runs min_secs max_secs warmup_runs warmup_min_secs num_threads use_gpu use_nnapi enable_op_profiling "
    "input_layer input_layer_shape run_delay"
)
FLAGS = {
    "2.1": FLAGS_2_1,
    "2.18": f"{FLAGS_2_1} use_xnnpack external_delegate_path external_delegate_options input_layer_value_files "
    "report_peak_memory_footprint",
    "litert2": (
        _LITERT
        := "graph num_runs min_secs max_secs warmup_runs warmup_min_secs num_threads use_cpu use_gpu use_profiler"
    ),
    "litert2.1.3": f"{_LITERT} use_npu dispatch_library_path compiler_plugin_library_path input_layer_value_range",
}

RUN = """\
INFO: STARTING!
INFO: Num threads: [2]
INFO: Loaded model /data/local/tmp/net.tflite
INFO: Explicitly applied XNNPACK delegate, and the model graph will be partially executed by the delegate w/ 2 delegate kernels.
INFO: Initialized session in 7.5ms.
INFO: Running benchmark for at least 1 iterations and at least 0.5 seconds but terminate if exceeding 150 seconds.
INFO: count=20 first=31000 curr=24100 min=24000 max=31000 avg=25000 std=1500

INFO: Running benchmark for at least 50 iterations and at least 1 seconds but terminate if exceeding 150 seconds.
INFO: count=50 first=24100 curr=24300 min=23900 max=26000 avg=24250.5 std=300

INFO: Inference timings in us: Init: 7500, First inference: 31000, Warmup (avg): 25000, Inference (avg): 24250.5
INFO: Memory footprint delta from the start of the tool (MB): init=4 overall=12.5
"""  # noqa: E501
PROFILE = """\
INFO: Operator-wise Profiling Info for Regular Benchmark Runs:
============================== Run Order ==============================
\t[node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]
\tConvolution (NHWC, F32) GEMM\t2.1\t2.000\t83.3%\t83.3%\t0.000\t10\tDelegate/Convolution (NHWC, F32) GEMM:0
\tTOPK_V2\t4.1\t4.000\t16.7%\t100.000%\t0.000\t1\t[best, where]:7

Timings (microseconds): count=50 first=24000 curr=24000 min=23000 max=25000 avg=24000 std=100
"""
ARMNN = "Info: ArmNN v33.0.0\nInfo: Optimization time: 2.00 ms\n" + "".join(
    f"Info: Execution time: {ms} ms.\nInfo: Inference time: {ms + 0.1:.2f} ms\n" for ms in (90.0, 12.0, 10.0, 11.0)
)


def program(path, body):
    Path(path).write_text(f"#!/bin/sh\n{body}\n")
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


def benchmark_model(path="benchmark_model", version="2.18", log=RUN, profile=PROFILE, then="", record=None):
    """Replays `log`. It lists its flags for a malformed value, as the real one does, and rejects those it lacks."""
    return program(
        path,
        f"""flags="{FLAGS[version]}"
for word; do
  name=${{word%%=*}}
  case " $flags " in *" ${{name#--}} "*) ;; *) echo "ERROR: unknown flag $word"; exit 1;; esac
  case $word in
    --num_runs=*[!0-9]*) echo "usage: $0"; for flag in $flags; do echo "  --$flag=0"; done; exit 1;;
    --num_threads=*) threads=${{word#*=}};;
    --graph=*) graph=${{word#*=}};;
    --enable_op_profiling=true|--use_profiler=true) profiled=1;;
  esac
done
[ -s "$graph" ] || {{ echo "ERROR: Could not open '$graph'."; echo "Benchmarking failed."; exit 1; }}
{f'echo "$@" $(grep Cpus_allowed_list /proc/self/status) >> {quote(str(record))}' if record else ""}
printf %s {quote(log)} | sed "s/Num threads: .2./Num threads: [$threads]/"
[ -z "$profiled" ] || printf %s {quote(profile)}
{then}""",
    )


def sized_benchmark_model(path="benchmark_model"):
    """A made-up device, on which a model takes 20 µs and 1 µs for each kilobyte."""
    summary = 'us=$((20 + $(wc -c < "$graph") / 1000)); echo "Inference timings in us: Init: 9, Inference (avg): $us"'
    return benchmark_model(path, log="", profile="", then=summary)


def execute_network(log=ARMNN, path="ExecuteNetwork"):
    return program(
        path,
        f"""echo "$@" >> {quote(str(Path("calls").absolute()))}
while [ $# -gt 0 ]; do case $1 in
  -m) [ -s "$2" ] || exit 1; shift;; -c|--iterations|--number-of-threads) shift;; -N|-e) ;;
  *) echo "Fatal: unknown option $1"; exit 1;;
esac; shift; done
printf %s {quote(log)}""",
    )


def executor_runner(path="executor_runner", has_log=True):
    """It rejects a flag that it lacks, as gflags does. After the first, a run takes 5 ms."""
    return program(
        path,
        f"""echo "$@" 2>/dev/null >> {quote(str(Path("calls").absolute()))}
say() {{ {"echo" if has_log else ":"} "I 00:00:00.120000 executorch:executor_runner.cpp:99] $1"; }}
for word; do case $word in
  --model_path=*) [ -s "${{word#*=}}" ] || exit 1;;
  --num_executions=*) runs=${{word#*=}};;
  --cpu_threads=*) say "Resetting threadpool with num threads = ${{word#*=}}";;
  --method_name=*|--inputs=*) say "Using $word";;
  *) echo "ERROR: unknown command line flag '$word'"; exit 1;;
esac; done
say "Model file model.pte is loaded."
say "Iteration 1 of $runs: 9.000000 ms"
for run in $(seq 2 $runs); do say "Iteration $run of $runs: 5.000000 ms"; done
say "Model executed successfully $runs time(s) in $((5 * runs + 4)).000000 ms."
""",
    )


def sysfs(root="sys", clusters=(("0", 1785600), ("1 2 3", 2419200)), celsius=35):
    files = {
        "class/thermal/thermal_zone0/type": "cpu-0-0-usr",
        "class/thermal/thermal_zone0/temp": celsius * 1000,
        "class/thermal/thermal_zone1/type": "pm8150b-ibat-lvl0",
        "class/thermal/thermal_zone1/temp": 99000,
    }
    for cpus, top in clusters:
        policy = {
            "related_cpus": cpus,
            "cpuinfo_min_freq": 300000,
            "cpuinfo_max_freq": top,
            "scaling_min_freq": 576000,
            "scaling_max_freq": top,
            "scaling_governor": "schedutil",
            "scaling_setspeed": "<unsupported>",
            "scaling_available_governors": "userspace performance schedutil",
            "scaling_available_frequencies": f"300000 576000 1209600 {top}",
        }
        files |= {f"devices/system/cpu/cpufreq/policy{cpus[0]}/{name}": value for name, value in policy.items()}
    for name, value in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(f"{value}\n")
    return Path(root).absolute()
