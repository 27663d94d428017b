"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from edgemeter.cli import parsing

F = TypeVar("F", bound=Callable[..., Any])


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  edgemeter {line}" for line in lines)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def thread_counts(text: str) -> Callable[[F], F]:
    return click.option("--threads", metavar="N[,N...]", callback=parsing.to_counts, help=text)


def shared_by(models: tuple[str, ...], shapes: dict[str, tuple[int, ...]]) -> Any:
    """With several models, each takes the shapes of the inputs that it has."""
    from edgemeter.formats.input_shapes import SharedShapes

    return SharedShapes(shapes) if len(models) > 1 else shapes


models = click.argument("models", nargs=-1, required=True, metavar="MODEL...")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
top = click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="Rows in the kernel table.")


def _limit(flag: str, meaning: str) -> Callable[[F], F]:
    return click.option(
        flag, type=click.FloatRange(0, min_open=True), callback=parsing.to_finite, help=f"Exit with 3 {meaning}."
    )


max_ms = _limit("--max-ms", "past this latency")
max_mb = _limit("--max-mb", "past this peak memory")
max_mj = _limit("--max-mj", "past this energy for one run")
min_fps = _limit("--min-fps", "under this many runs a second")
on_one_device = click.option("--on", metavar="DEVICE", help="Use this device's best predictor, as for pi5.")
reply_tokens = together(
    click.option(
        "--prompt-tokens", type=int, metavar="P", help="The length of a language model's prompt.  [default: 512]"
    ),
    click.option("--new-tokens", type=int, metavar="N", help="How many tokens it generates.  [default: 128]"),
)
tokens = together(
    reply_tokens,
    click.option("--context", type=int, metavar="C", help="That its cache has room for.  [default: P + N]"),
    click.option("--min-tokens-per-s", type=float, metavar="X", help="Exit with 3 if it generates more slowly."),
    click.option(
        "--cache-type", metavar="TYPE", help="Of its keys and values: f16, q8_0, q4_0, or two as in q8_0/f16."
    ),
    click.option("--flash-attention/--no-flash-attention", default=None, help="As llama.cpp's option of that name."),
)
audio = together(
    click.option("--audio-seconds", type=float, metavar="S", help="Of the audio in one job, for the real-time factor."),
    click.option("--sample-rate", type=int, metavar="HZ", help="Of a voice's output, which then tells those seconds."),
)
pipeline = together(
    click.option(
        "--pipeline", is_flag=True, help="The models are the steps of one job. --dim 2:NAME=64 is for step 2."
    ),
    click.option(
        "--calls", metavar="N,N...", callback=parsing.to_calls, help="How often each step runs.  [default: once]"
    ),
    click.option(
        "--unit",
        "units",
        multiple=True,
        metavar="STEP:UNIT",
        callback=parsing.to_units,
        help="Where one step runs: a predictor, cpu, gpu or npu with --on, or a delegate to measure with.",
    ),
)
inputs = click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy", callback=parsing.to_files, help="Feed this array."
)
percentile = click.option(
    "--percentile",
    type=click.FloatRange(0, 100),
    callback=parsing.to_finite,
    help="The percentile of the runs that --max-ms applies to.  [default: 99]",
)
op_costs = click.option(
    "--op-cost",
    "op_costs",
    multiple=True,
    metavar="OP=MS",
    callback=parsing.to_costs,
    help="Your own time for each op of a type or name.",
)
input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME=1,224,224,3",
    callback=parsing.to_shapes,
    help="Fix an input's shape.",
)
_dim = click.option(
    "--dim",
    multiple=True,
    metavar="NAME=64",
    callback=parsing.to_dims,
    is_eager=True,
    expose_value=False,
    help="Fix a named dimension, in every input.",
)
signature = click.option("--signature", metavar="NAME", help="Which of a model's signatures to use.")
reading = together(input_shapes, _dim, signature)
_swept_dim = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=64[,...]",
    callback=parsing.to_dim_lists,
    help="Fix a named dimension. A list sweeps it.",
)
sweeping = together(input_shapes, _swept_dim, signature)
binary = click.option("--binary", metavar="PATH", help="benchmark_model or ExecuteNetwork, here or on the device.")
ray = click.option("--ray", metavar="ADDRESS", help="Work on this Ray cluster: HOST:PORT, or auto.")
_DEVICE = "local, ssh://HOST, adb://SERIAL or a name."
_runtime = together(
    click.option(
        "--runtime",
        metavar="NAME",
        help="Such as litert, onnxruntime, ncnn or llama.cpp. `edgemeter plugins` lists them.",
    ),
    click.option("--delegate", metavar="NAME", help="Such as xnnpack, none, gpu, nnapi or CpuAcc,CpuRef."),
    binary,
)
_threads = click.option(
    "--threads", type=click.IntRange(1, 1024), metavar="N", help="The runtime's threads.  [default: 1]"
)
_cores = together(
    click.option("--cpus", metavar="4-6|0x70|big", help="Pin the runtime to these cores."),
    click.option("--frequency", metavar="1.8GHz|max|min", help="Pin those cores' clock. Needs root."),
    click.option(
        "--timeout",
        metavar="TIME",
        help="How long to wait for a model to load or run, or for a busy device.  [default: 2m]",
    ),
)
_device = click.option("--device", metavar="DEVICE", help=f"{_DEVICE}  [default: local]")
_devices = click.option("--device", multiple=True, metavar="DEVICE", help=f"{_DEVICE} Repeat it to share the work.")
running = together(_device, _runtime, _threads, _cores)


def running_if(text: str) -> Callable[[F], F]:
    """For a command that measures only when it is asked to."""
    return together(click.option("--device", metavar="DEVICE", help=f"{text}: {_DEVICE}"), _runtime, _threads, _cores)


running_on_many = together(
    _devices, ray, _runtime, thread_counts("The runtime's threads. A list sweeps them.  [default: 1]"), _cores
)
predictor = click.option(
    "--predictor", metavar="NAME|FILE", help="See `edgemeter predictors`.  [default: this machine's]"
)
duration = click.option(
    "--duration", metavar="TIME", help="How long to time each model; up to 4 times that on a noisy device."
)
building = together(
    _devices, ray, _runtime, thread_counts("The runtime's threads. One predictor serves a list.  [default: 1]"), _cores
)
timing = together(inputs, duration)
tables = together(
    click.option("--column", metavar="NAME", help="The table's column or key that holds the latency, in ms."),
    click.option("--models", "models_file", metavar="FILE", help="JSON Lines, in which the table's names are ids."),
)
setup = click.option(
    "--setup",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parsing.to_setup,
    help="Where the table was measured, such as abi=aarch64.",
)
predictor_output = click.option("-o", "--output", required=True, metavar="FILE", help="The new predictor.")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The functions hold the defaults."""
    return {name: value for name, value in options.items() if value is not None}
