"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_DIMS = "edgemeter.dims"


class Group(click.Group):
    """Refuses an option that takes one value and is given two. click would use the last, and say nothing."""

    def __init__(self, *arguments: Any, jobs: dict[str, list[str]] | None = None, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.jobs = jobs

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not isinstance(command, click.Group) and not ctx.resilient_parsing:
            for flag, values in _single_values(command, rest).items():
                if len(set(values)) > 1:
                    message = f"{flag} takes one value, and is given {' and '.join(dict.fromkeys(values))}"
                    raise click.UsageError(message, click.Context(command, ctx, name))
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Under the titles in `jobs`, each with the whole first sentence of its help."""
        shown = {name: each for name, each in self.commands.items() if not each.hidden}
        for title, names in (self.jobs or {"Commands": list(shown)}).items():
            with formatter.section(title):
                width = max(map(len, shown))
                formatter.write_dl([(name.ljust(width), shown[name].get_short_help_str(1000)) for name in names])


def _single_values(command: click.Command, arguments: list[str]) -> dict[str, tuple[str, ...]]:
    """All that is given for each option of `command` that takes one value."""
    own = {f"option{i}": each for i, each in enumerate(command.params) if isinstance(each, click.Option)}
    lenient: list[click.Parameter] = [
        click.Option([*each.opts, key], is_flag=each.is_flag, multiple=not each.is_flag) for key, each in own.items()
    ]
    parsed = click.Command(None, params=lenient).make_context(None, list(arguments), resilient_parsing=True).params
    return {each.opts[-1]: parsed[key] or () for key, each in own.items() if not (each.multiple or each.is_flag)}


def _put_once(found: dict[str, Any], name: str, value: Any) -> None:
    if found.setdefault(name, value) != value:
        raise click.BadParameter(f"it is given twice{f' for {name}' if name else ''}, with different values")


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  edgemeter {line}" for line in lines)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _dims(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> None:
    """They travel with the input shapes, whose option is read after this one."""
    for value in values:
        name, _equals, size = (part.strip() for part in value.rpartition("="))
        if not name or not re.fullmatch("[0-9]{1,9}", size):
            only = "; only `predict` and `measure` take a list" if "," in size else ""
            raise click.BadParameter(f"{value!r} is not NAME=64{only}")
        _put_once(context.meta.setdefault(_DIMS, {}), name, int(size))


def _dim_lists(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for value in values:
        name, _equals, sizes = (part.strip() for part in value.rpartition("="))
        if not name or not re.fullmatch("[0-9]{1,9}( *, *[0-9]{1,9})*", sizes):
            raise click.BadParameter(f"{value!r} is not NAME=64, or a list such as NAME=16,64")
        _put_once(found, name, tuple(map(int, sizes.split(","))))
    return found


def _shapes(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> Any:
    from edgemeter.formats.input_shapes import with_dims

    shapes: dict[str, tuple[int, ...]] = {}
    for value in values:
        name, _equals, sizes = value.rpartition("=")
        sizes = sizes.replace(" ", "").strip("[]()").rstrip(",")
        if not re.fullmatch(r"([0-9]{1,10}([,x][0-9]{1,10})*)?", sizes):
            raise click.BadParameter(f"{value!r} is not NAME=1,224,224,3")
        _put_once(shapes, name, tuple(int(size) for size in re.findall("[0-9]+", sizes)))
    return with_dims(shapes, context.meta.get(_DIMS))


def lengths(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}([,x][0-9]{1,9})*", value):
        raise click.BadParameter(f"{value!r} is not 224 or 240x320")
    return None if value is None else tuple(map(int, re.split("[,x]", value)))


def _files(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    files: dict[str, str] = {}
    for name, equals, path in (value.partition("=") for value in values):
        _put_once(files, name if equals else "", path if equals else name)
    return files


def named_values(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """A name that is repeated gives a list."""
    found: dict[str, list[str]] = {}
    for name, equals, text in (value.partition("=") for value in values):
        found.setdefault(name if equals else "", []).append(text if equals else name)
    return {name: texts if len(texts) > 1 else texts[0] for name, texts in found.items()}


def _costs(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    costs: dict[str, float] = {}
    for value in values:
        name, _equals, cost = value.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9])?(ms)?", cost.strip()):
            raise click.BadParameter(f"{value!r} is not OP=MS, such as MyOp=0.4")
        _put_once(costs, name.lower(), float(cost.strip().removesuffix("ms")))
    return costs


def _setup(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> Any:
    import msgspec

    from edgemeter.records.setup import Setup

    fields: dict[str, Any] = {}
    keys = Setup.__struct_fields__[: Setup.__struct_fields__.index("clusters")]
    for value in values:
        name, equals, text = value.partition("=")
        if not equals or name not in keys:
            raise click.BadParameter(f"{value!r} is not KEY=VALUE with one of {', '.join(keys)}")
        _put_once(fields, name, text.split(",") if name == "cpus" else text)
    try:
        return msgspec.convert(fields, Setup, strict=False)
    except msgspec.ValidationError as error:
        raise click.BadParameter("threads and frequency_khz take a whole number, and cpus a list like 4,5,6") from error


def _finite(context: click.Context, _: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a number")
    return value


def _counts(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", value.replace(" ", "")):
        raise click.BadParameter(f"{value!r} is not a number, or a list such as 1,2,4")
    return None if value is None else tuple(dict.fromkeys(map(int, value.replace(" ", "").split(","))))


def _calls(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", value.replace(" ", "")):
        raise click.BadParameter(f"{value!r} is not a list of whole numbers, such as 1,2")
    return None if value is None else tuple(map(int, value.replace(" ", "").split(",")))


def _units(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    units: dict[str, str] = {}
    for value in values:
        if not (found := re.fullmatch(r"([0-9]{1,3}:)(.+)", value)):
            raise click.BadParameter(f"{value!r} is not STEP:UNIT, such as 2:npu")
        _put_once(units, *found.groups())
    return units


def thread_counts(text: str) -> Callable[[F], F]:
    return click.option("--threads", metavar="N[,N...]", callback=_counts, help=text)


def shared_by(models: tuple[str, ...], shapes: dict[str, tuple[int, ...]]) -> Any:
    """With several models, each takes the shapes of the inputs that it has."""
    from edgemeter.formats.input_shapes import SharedShapes

    return SharedShapes(shapes) if len(models) > 1 else shapes


def predictor_names(context: click.Context, _: click.Parameter, typed: str) -> list[Any]:
    """For completion: the stored predictors that fit, or else files."""
    from click.shell_completion import CompletionItem

    from edgemeter.predictor.catalogue import stored_paths

    return [path.stem for path in stored_paths() if path.stem.startswith(typed)] or [CompletionItem(typed, "file")]


def complete_files(group: click.Group) -> None:
    """Have the shell offer files for every argument and option that names one."""
    for command in group.commands.values():
        if isinstance(command, click.Group):
            complete_files(command)
        for each in command.params:
            if isinstance(each, click.Argument) or each.metavar in ("FILE", "DIR", "PATH", "PREFIX", "FILE.py"):
                each.type = click.Path(readable=False)  # it checks nothing, so the errors stay ours
            elif each.metavar == "NAME|FILE":
                each._custom_shell_complete = predictor_names


models = click.argument("models", nargs=-1, required=True, metavar="MODEL...")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
top = click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="Rows in the kernel table.")


def _limit(flag: str, meaning: str) -> Callable[[F], F]:
    return click.option(flag, type=click.FloatRange(0, min_open=True), callback=_finite, help=f"Exit with 3 {meaning}.")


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
    click.option("--calls", metavar="N,N...", callback=_calls, help="How often each step runs.  [default: once]"),
    click.option(
        "--unit",
        "units",
        multiple=True,
        metavar="STEP:UNIT",
        callback=_units,
        help="Where one step runs: a predictor, cpu, gpu or npu with --on, or a delegate to measure with.",
    ),
)
inputs = click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy", callback=_files, help="Feed this array."
)
percentile = click.option(
    "--percentile",
    type=click.FloatRange(0, 100),
    callback=_finite,
    help="The percentile of the runs that --max-ms applies to.  [default: 99]",
)
op_costs = click.option(
    "--op-cost",
    "op_costs",
    multiple=True,
    metavar="OP=MS",
    callback=_costs,
    help="Your own time for each op of a type or name.",
)
input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME=1,224,224,3",
    callback=_shapes,
    help="Fix an input's shape.",
)
_dim = click.option(
    "--dim",
    multiple=True,
    metavar="NAME=64",
    callback=_dims,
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
    callback=_dim_lists,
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
    callback=_setup,
    help="Where the table was measured, such as abi=aarch64.",
)
predictor_output = click.option("-o", "--output", required=True, metavar="FILE", help="The new predictor.")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The functions hold the defaults."""
    return {name: value for name, value in options.items() if value is not None}
