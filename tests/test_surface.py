"""The public surface is a promise. A line may be added to its fixture, on purpose, but never changed or removed."""

import inspect
import re
import typing
from pathlib import Path

import click
import msgspec
from helpers import FIXTURES, LITERT

import edgemeter
from edgemeter import extend, graphdef
from edgemeter.cli import commands
from edgemeter.compat import nn_meter
from edgemeter.records.results.shown import Shown

PLUGINS_PAGE = Path(__file__).parents[1] / "docs" / "plugins.md"
MANUAL = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").rglob("*.md"))


def function_lines(name, function):
    yield name
    for position, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        place = f" at {position}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        yield f"{name}: {each.name}{place}" + ("" if each.default is each.empty else f" = {each.default!r}")


def field_lines(name, hint):
    """A record's attributes, which are its JSON keys."""
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        for field in msgspec.structs.fields(hint):
            yield f"{name}.{field.name}"
            yield from () if field.name == "setup" else field_lines(f"{name}.{field.name}", field.type)
    for argument in typing.get_args(hint):
        yield from field_lines(name, argument)


def python_lines(module):
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        yield from function_lines(name, value) if inspect.isfunction(value) else [name]
        yield from field_lines(name, value)
        classes = value.__mro__ if inspect.isclass(value) and value is not edgemeter.Graph else ()
        for attribute in (x for each in classes if each is value or each is Shown for x in vars(each)):
            if not attribute.startswith("_"):
                held = getattr(value, attribute)
                yield from (
                    function_lines(f"{name}.{attribute}", held) if inspect.isfunction(held) else [f"{name}.{attribute}"]
                )


def command_lines(name, command):
    yield from (f"{name} {flag}" for each in command.params if isinstance(each, click.Option) for flag in each.opts)
    for key, inner in getattr(command, "commands", {}).items():
        yield f"{name} {key}"
        yield from command_lines(f"{name} {key}", inner)


def surface():
    lines = [line for module in (edgemeter, graphdef, nn_meter) for line in python_lines(module)]
    # Of the classes that plug-ins use, only what their page names is promised.
    words = set(re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", PLUGINS_PAGE.read_text()))))
    lines += [line for line in python_lines(extend) if line.partition(":")[0].rpartition(".")[2] in words]
    return sorted({*lines, *command_lines("$ edgemeter", commands)})


def test_the_surface_is_what_was_promised():
    assert surface() == (FIXTURES / "surface.txt").read_text().splitlines()


def test_the_manual_names_all_of_it():
    words = set(re.findall(r"[\w-]+", MANUAL))
    names = [*edgemeter.__all__, *extend.__all__, *graphdef.__all__, *nn_meter.__all__]
    shown = [
        each for each in (*commands.commands.values(), *commands.commands["graph"].commands.values()) if not each.hidden
    ]
    flags = [
        each.opts for command in shown for each in command.params if isinstance(each, click.Option) and not each.hidden
    ]
    assert [name for name in names if name not in words] + [each for each in flags if words.isdisjoint(each)] == []


def test_keys_that_belong_to_no_record(cli, examples):
    def keys(*arguments):
        return set(cli(*arguments, "--json").records[0])

    assert keys("predict", examples["tflite"], "--predictor", LITERT) == set(edgemeter.Prediction.__struct_fields__)
    assert keys("predictors") == {
        "name",
        "path",
        "setup",
        "validation",
        "calibration",
        "notes",
        "scope",
        "credit",
        "date",
        "threads",
    }
    assert keys("inspect", "absent") == {"model", "error"}
    assert keys("example", "m.onnx") == {"model"}
    assert keys("get_ir", "m.onnx") == {"model", "output", "warnings"}
    assert keys("report", FIXTURES / "measurement_v1.json", "--format", "vlab", "-o", "out") == {"report"}
    assert keys("import", FIXTURES / "measurement_v1.json") == {
        "format",
        "version",
        *edgemeter.Measurement.__struct_fields__,
    }


def test_version_and_completion(cli, monkeypatch):
    assert cli("--version").out == f"edgemeter, version {edgemeter.__version__}\n"
    for key, value in {
        "_EDGEMETER_COMPLETE": "bash_complete",
        "COMP_WORDS": "edgemeter graph ob",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(key, value)
    assert cli().out == "plain,obfuscate\n"
    monkeypatch.setenv("COMP_WORDS", "edgemeter measure mo")
    assert cli().out.startswith("file,")
    monkeypatch.setenv("COMP_WORDS", "edgemeter predict --predictor myr")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert cli().out == "plain,myriadvpu_openvino2019r2\n"
