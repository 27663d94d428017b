"""One visit to the site: its models, and the answers to its form. All markup comes from the report's templates."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from edgemeter.browser.files import Given, Opened, models_among, opened
from edgemeter.browser.question import Question
from edgemeter.editing.editor import Editor
from edgemeter.editing.resizing import obstacle_to_editing
from edgemeter.formats.input_shapes import FreeDimensions
from edgemeter.formats.language.recipes import RECIPES
from edgemeter.graph.model import Graph
from edgemeter.jobs import advising, comparing
from edgemeter.jobs.by_device import DeviceAnswer, answers_on
from edgemeter.lowering.quantizers import PRECISIONS
from edgemeter.predicting.answers import load_for
from edgemeter.predicting.by_device import AskedDevice, device_names, devices_named
from edgemeter.predicting.options import DEFAULTS, PredictOptions
from edgemeter.predicting.predictor import Predictor, stored_of
from edgemeter.predictor.prediction import Prediction, judged
from edgemeter.records.budget import NO_BUDGET
from edgemeter.records.errors import EdgemeterError, InternalError, printable, some
from edgemeter.reports.decision import Decision, Row, decision_of, trust_in
from edgemeter.reports.page import Article, templates, to_html
from edgemeter.reports.sheets import to_csv
from edgemeter.reports.views import view_of

MAX_MODELS = 2

_EVERY = "*"
_Reply = dict[str, Any]
_Models = dict[Opened, Graph | FreeDimensions]  # each as it reads with no option


class Session:
    def __init__(self, folder: str) -> None:
        self._folders = (Path(folder, str(number)) for number in itertools.count())
        self._macros = templates().get_template("decision.html").module
        self._devices: dict[str, AskedDevice] = {}
        self._predictors: dict[str, Predictor] = {}
        self._trust: dict[str, str] = {}
        self._models: _Models = {}
        self._question = Question()
        self._graphs: list[Graph] = []
        self._read_for = ""  # the options that `_graphs` and `_answers` are for
        self._answers: dict[tuple[int, str], DeviceAnswer] = {}  # by the model's place and the device, with no verdict
        self._decision: Decision | None = None

    def call(self, name: str, *arguments: Any) -> str:
        """The reply of one of the methods below, as JSON. A failure is its one-line `error`."""
        try:
            reply = getattr(self, name)(*arguments)
        except EdgemeterError as error:
            reply = {"error": str(error)}
        except MemoryError:
            reply = {"error": "The browser has too little memory for this model. Give it to `edgemeter predict`."}
        except Exception as error:
            reply = {"error": str(InternalError.of(", ".join(each.name for each in self._models) or name, error))}
        return msgspec.json.encode(reply).decode()

    def start(self, on_progress: Callable[[float], None]) -> _Reply:
        names = list(device_names(_EVERY))
        for done in range(0, len(names), 16):
            self._asked(names[done : done + 16])
            on_progress(done / len(names))
        kinds = sorted({each.hardware.kind or "" for each in self._devices.values()}, key=str.lower)
        return {"kinds": kinds, "precisions": PRECISIONS[1:], "weights": sorted(RECIPES)}

    def _asked(self, names: Sequence[str]) -> list[AskedDevice]:
        for device in devices_named(new) if (new := [each for each in names if each not in self._devices]) else ():
            self._devices[device.hardware.name] = device
            self._predictors |= {each.name: each for each in device.predictors}
            self._trust |= {each.name: trust_in(stored_of(each)) for each in device.predictors}
        return [self._devices[name] for name in names]

    def open(self, files: Iterable[Given], adds: bool) -> _Reply:
        """They replace the models so far, or with `adds` stand beside the first. A bad one changes nothing."""
        models, weights = models_among(list(files))
        kept = dict(list(self._models.items())[:1]) if adds else {}
        if len(kept) + len(models) > MAX_MODELS:
            cause = f"the page compares {MAX_MODELS} models at a time"
            raise EdgemeterError(some([each.name for each in models], 3), cause, "Give more to `edgemeter predict`")
        found: _Models = {}
        with ExitStack() as undo:
            for each in models:
                undo.callback(shutil.rmtree, folder := next(self._folders), ignore_errors=True)
                undo.callback(os.chdir, "/")
                model = opened(each, weights, folder)
                found[model] = _as_given(model)
            undo.pop_all()
        return self._use(kept | found)

    def remove(self, place: int) -> _Reply:
        return self._use(dict(each for index, each in enumerate(self._models.items()) if index != place))

    def _use(self, models: _Models) -> _Reply:
        os.chdir("/")  # a working folder cannot be removed
        for each in set(self._models) - set(models):
            shutil.rmtree(each.folder, ignore_errors=True)
        self._models, self._read_for, self._decision = models, "", None
        reply: _Reply = {"models": list(map(printable, self._labels())), "dims": {}, "shapes": {}, "inputs": []}
        for graph in models.values():
            if isinstance(graph, FreeDimensions):
                reply["dims"] |= dict.fromkeys(graph.dims, "")
                reply["shapes"] |= {} if graph.dims else graph.shapes
                reply["inputs"] += (printable(f"{name} is {shape}") for name, shape in graph.shapes.items())
            elif graph.decoder:
                reply["isLanguage"] = True
            elif not obstacle_to_editing(graph):
                reply["size"] = reply.get("size") or "x".join(map(str, Editor(graph).lengths))
        return reply

    def _labels(self) -> list[str]:
        names = [each.name for each in self._models]
        return [f"{name} (2)" if name in names[:place] else name for place, name in enumerate(names)]

    def _loaded(self, model: Opened, options: PredictOptions, label: str) -> Graph:
        os.chdir(model.folder)
        return replace(load_for(model.model, options), name=label)

    def answer(self, question: str) -> _Reply:
        self._decision = None
        self._question = asked = msgspec.json.decode(question, type=Question)
        options = asked.options(len(self._models))
        names = list(device_names(asked.on if asked.on.strip(", ") else _EVERY))
        devices = [each for each in self._asked(names) if asked.kind in ("", each.hardware.kind)]
        if not devices:
            raise EdgemeterError(asked.on, f"none of these is of the kind {asked.kind}", "Choose all kinds")
        found = self._predicted(devices, options._replace(budget=NO_BUDGET))
        predictions = [judged(each, options.budget) for answer in found for each in answer.standalone()]
        if not predictions:
            raise next(each.error for each in found if each.error)
        self._decision = decision = decision_of(predictions, self._trust)
        answered = [
            each.hardware.name for each in devices if any(row.name == each.hardware.name for row in decision.rows)
        ]
        has_all = all(each.predictions for each in found)
        on = ",".join(answered) if asked.kind or (asked.on.strip() and not has_all) else asked.on.strip(", ") or _EVERY
        return {
            "html": str(self._macros.summary(decision, False)),
            "without": [each.hardware.product for each in devices if each.hardware.name not in answered],
            "command": asked.command("predict", [each.name for each in self._models], ["--on", on]),
        }

    def _predicted(self, devices: Sequence[AskedDevice], options: PredictOptions) -> list[DeviceAnswer]:
        """A change of the budget or of the devices predicts nothing twice."""
        if self._read_for != (key := repr((options, self._question.dims))):
            self._read_for, self._answers = "", {}
            self._graphs = [
                self._loaded(x, options, label) for x, label in zip(self._models, self._labels(), strict=True)
            ]
            self._read_for = key
        for place, graph in enumerate(self._graphs):
            if new := [each for each in devices if (place, each.hardware.name) not in self._answers]:
                self._answers |= {(place, each.hardware.name): each for each in answers_on(graph, new, options)}
        return [self._answers[place, each.hardware.name] for place in range(len(self._graphs)) for each in devices]

    def _shown(self) -> Decision:
        if self._decision is None:
            raise EdgemeterError("the page", "it shows no answer", "Choose a model")
        return self._decision

    def _row(self, device: str) -> Row:
        for row in (each for each in self._shown().rows if each.name == device):
            return row
        raise EdgemeterError(device, "it is no longer shown", "Open another device")

    def detail(self, device: str) -> _Reply:
        row = self._row(device)
        return {"html": self._comparison(row) + str(self._macros.detail(self._shown(), row, True))}

    def _comparison(self, row: Row) -> str:
        """By the first model's best predictor, of those that run both."""
        names = [[each.predictor for each in line.results if isinstance(each, Prediction)] for line in row.lines]
        if len(names) < 2 or not (shared := next((each for each in names[0] if each in names[1]), None)):
            return ""
        options = self._question.options(2).once_loaded()._replace(budget=NO_BUDGET)
        found = comparing.compare(self._graphs, self._predictors[shared], options, None, None, {}, None)
        return str(self._macros.inset(view_of(found), shared))

    def advice(self, device: str, place: int) -> _Reply:
        """For the model as it was given, whatever precision or size is being tried."""
        decision = self._shown()
        best = next(each.best for each in self._row(device).lines if each.label == decision.models[place])
        assert isinstance(best, Prediction)
        asked = self._question.for_advice(best)
        options = asked.options(len(self._models))
        model = list(self._models)[place]
        graph = self._loaded(model, options, self._labels()[place])
        predictor = self._predictors[best.predictor]
        found = advising.advise(graph, predictor, options._replace(shapes={}), None, None, False, {}, None)
        command = asked.command("advise", [model.name], ["--predictor", predictor.name])
        return {"html": str(self._macros.inset(view_of(found), predictor.name, command))}

    def report(self) -> _Reply:
        return {"text": to_html([Article(view=self._shown().view(), decision=self._shown())]).decode()}

    def csv(self) -> _Reply:
        return {"text": to_csv(self._shown().sheet()).decode()}


def _as_given(model: Opened) -> Graph | FreeDimensions:
    """Raises the reader's error, unless the model only lacks some sizes."""
    os.chdir(model.folder)
    try:
        return load_for(model.model, DEFAULTS)
    except FreeDimensions as error:
        return error
