"""The commands that a finding suggests. Each runs as it is, once any word in capitals has been filled in."""

import os
from contextlib import suppress
from shlex import quote

from edgemeter.diagnosis.layers import Result
from edgemeter.formats.catalog import EXPORTED
from edgemeter.formats.recognising import is_model_file
from edgemeter.predictor.catalogue import split_clock, stored_paths
from edgemeter.predictor.file import SUFFIX
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.arguments import flag_of
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.runtimes import runtime_in_vlab
from edgemeter.runtimes.catalog import FOR_PHONES, RUNTIMES, native_runtime


def file_or(path: str, placeholder: str = "MODEL") -> str:
    """A log names files that are on the device, or on another machine."""
    return quote(f"./{path}" if path.startswith("-") else path) if os.path.exists(path) else placeholder


def model_of(result: Result, placeholder: str = "MODEL") -> str:
    """A log that names no model stands in its place, and IR can be predicted but not measured."""
    with suppress(EdgemeterError):
        if is_model_file(result.model) and not result.model.endswith((".json", ".jsonl")):
            return file_or(result.model)
    return placeholder


def predictor_of(result: Result) -> str:
    """A prediction holds its predictor's name, which for a file is not its path."""
    if not isinstance(result, Prediction):
        return "PREDICTOR"
    is_stored = any(path.stem == split_clock(result.predictor)[0] for path in stored_paths())
    return file_or(result.predictor + SUFFIX, quote(result.predictor) if is_stored else "PREDICTOR")


def again(result: Result, **changes: object) -> str | None:
    """The command that measures the model as before, but for `changes`, which are options by their Python names.

    None if edgemeter cannot measure it so.
    """
    setup, is_ours = result.setup, bool(result.setup.device_abi)
    if "frequency" in changes and is_ours and not (setup.governor or setup.frequency_khz):
        return None
    name = str(changes.get("runtime") or setup.runtime)
    runtime = RUNTIMES.get(runtime_in_vlab(name))
    if "binary" in changes and not (runtime and runtime.program):
        runtime = FOR_PHONES if runtime is None or runtime.format == FOR_PHONES.format else None
    model = model_of(result)
    ending = os.path.splitext(result.model)[1].lower()[1:]
    takes_it = runtime and (ending in runtime.formats or ending not in EXPORTED)
    if not takes_it and not changes.keys().isdisjoint(("binary", "delegate", "runtime")) and name != "NAME":
        return None
    options: dict[str, object] = {"device": setup.device if is_ours else "DEVICE", "threads": setup.threads}
    if runtime and takes_it:
        delegate = changes.get("delegate", setup.delegate if runtime.name == setup.runtime else None)
        try:
            delegate = delegate if delegate in (None, "NAME") else runtime.delegate_named(str(delegate))
        except UsageError:
            return None
        is_default = delegate == runtime.default_delegate and "delegate" not in changes
        is_implied = runtime.format in EXPORTED and runtime is native_runtime(ending)
        changes |= {"delegate": None if is_default else delegate}
        changes["runtime"] = None if is_implied and is_default and "runtime" not in changes else runtime.name
    defaults = {"device": "local", "threads": 1}
    options = {key: value for key, value in options.items() if value != defaults[key]} | changes
    words = [model, *_options(options), *_model_options(result)]
    return f"`edgemeter measure {' '.join(words)}`"


def _options(options: dict[str, object]) -> list[str]:
    return [
        flag_of(key) + ("" if value is True else f" {quote(str(value))}")
        for key, value in options.items()
        if value is not None
    ]


def _model_options(result: Result) -> list[str]:
    """The shapes and the signature that it was measured at."""
    if not isinstance(result, Measurement):
        return []
    shapes = (f"{name}={','.join(map(str, shape))}" for name, shape in (result.input_shapes or {}).items())
    name = result.signature
    signature = [f"--signature {quote(name)}"] if name and name != "serving_default" else []
    return [*(f"--input-shape {quote(shape)}" for shape in shapes), *signature]


def inspecting(a: Result, b: Result) -> str:
    shapes = [option for each in (a, b) for option in _model_options(each) if option.startswith("--input-shape")]
    by_name = {option.rpartition("=")[0]: option for option in shapes}
    return f"`edgemeter inspect {' '.join([model_of(a, 'MODEL_A'), model_of(b, 'MODEL_B'), *by_name.values()])}`"


def advice(words: str, command: str | None) -> str:
    """`words`, and the command that does it, if there is one."""
    return f"{words}: {command}" if command else words
