"""Predicting a stream of models in batches: here, and once it proves long, in helper processes too."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any

import msgspec

from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.formats.json_lines import Line, holds_many, lines_among
from edgemeter.formats.reading import named_ir
from edgemeter.predictor.engine import Asking, Engine, Opened, Outcome
from edgemeter.predictor.prediction import Prediction
from edgemeter.predictor.stored import Stored
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import text_lines

if TYPE_CHECKING:
    from concurrent.futures import Future

Answer = tuple[str, list[Outcome] | EdgemeterError]  # a model's name; each predictor's outcome, or why it can't be read

BATCH = 32
_ALONE_S = 1.0  # a stream that ends sooner is not worth a helper's start


def each_model(models: Any) -> Iterator[Any]:
    """With each JSON Lines file as its lines. A file that can't be read gives its error in its place."""
    for model in [models] if isinstance(models, str | os.PathLike | Mapping) else models:
        try:
            yield from lines_among(model, text_lines(model)) if holds_many(model) else [model]
        except EdgemeterError as error:
            yield error


@collector_paused()
def answer(engines: Sequence[Engine], models: Sequence[Any], asking: Asking) -> list[Answer]:
    opened: list[Any] = []
    for model in models:
        try:
            opened.append(model if isinstance(model, EdgemeterError) else Opened(model, asking))
        except EdgemeterError as error:
            opened.append(error)
    outcomes = zip(*(engine.predict(opened, asking) for engine in engines), strict=True)
    return [
        (each.name, list(found)) if isinstance(each, Opened) else (_name(model, each), each)
        for model, each, found in zip(models, opened, outcomes, strict=True)
    ]


def _name(model: Any, error: EdgemeterError) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else error.subject


def stream(engines: Sequence[Engine], models: Iterator[Any], asking: Asking, workers: int | None) -> Iterator[Answer]:
    """In order. Batches grow from one model, so that the first answer comes at once."""
    if workers is not None and workers < 1:
        raise UsageError("--workers", f"{workers} is too few", "Give 1 or more")
    count = workers or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    size, spent = 1, 0.0
    while batch := list(islice(models, size)):
        if count > 1 and (workers or spent > _ALONE_S):
            yield from _spread(engines, chain([batch], iter(lambda: list(islice(models, BATCH)), [])), asking, count)
            return
        start = time.perf_counter()
        found = answer(engines, batch, asking)
        size, spent = min(2 * size, BATCH), spent + time.perf_counter() - start
        yield from found


def _spread(engines: Sequence[Engine], batches: Iterable[list[Any]], asking: Asking, count: int) -> Iterator[Answer]:
    """A batch that can't be sent, or whose helper has died, is predicted here."""
    from concurrent.futures import ThreadPoolExecutor
    from queue import SimpleQueue

    from edgemeter.devices.local import start_python
    from edgemeter.devices.transport import stop

    idle: SimpleQueue[Any] = SimpleQueue()
    order, pending = pack_order(engines, asking), deque[tuple[list[Any], "Future[bytes] | None"]]()

    def ask(request: bytes) -> bytes:
        helper, greeting = idle.get()
        try:
            for message in (*greeting, request):
                _send(helper.stdin, message)
            return _receive(helper.stdout)
        except (OSError, ValueError):
            return b""
        finally:
            idle.put((helper, ()))

    def settle() -> list[Answer]:
        batch, future = pending.popleft()
        return unpack_answers(reply) if future and (reply := future.result()) else answer(engines, batch, asking)

    with ThreadPoolExecutor(count) as threads, ExitStack() as stack, open(os.devnull, "wb") as sink:
        for _ in range(count):
            stack.callback(stop, helper := start_python(__name__, [], sink))
            idle.put((helper, (order,)))
        for batch in batches:
            request = _pack_models(batch)
            pending.append((batch, threads.submit(ask, request) if request else None))
            if len(pending) > 2 * count:
                yield from settle()
        while pending:
            yield from settle()


def _pack_models(models: Sequence[Any]) -> bytes | None:
    """Lines, paths and IR can be sent."""
    sent: list[Any] = []
    for model in models:
        if isinstance(model, Line | str | os.PathLike):
            sent.append(model if isinstance(model, Line) else os.fspath(model))
        elif named := named_ir(model):
            sent.append({"id": named[0], "graph": named[1]})
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        return msgspec.msgpack.encode(sent) if len(sent) == len(models) else None
    return None


class _Order(msgspec.Struct):
    predictors: list[tuple[str, Stored]]
    shapes: dict[str, list[int]]
    shared: bool
    signature: str | None
    costs: dict[str, float]


def pack_order(engines: Sequence[Engine], asking: Asking) -> bytes:
    """All that another process needs besides the models."""
    shapes = {name: list(map(int, dims)) for name, dims in asking.shapes.items()}
    predictors = [(engine.name, engine.stored) for engine in engines]
    return msgspec.msgpack.encode(_Order(predictors, shapes, isinstance(asking.shapes, SharedShapes), *asking[1:]))


def unpack_order(data: bytes) -> tuple[list[Engine], Asking]:
    order = msgspec.msgpack.decode(data, type=_Order)
    shapes = SharedShapes(order.shapes) if order.shared else order.shapes
    return [Engine(*each) for each in order.predictors], Asking(shapes, order.signature, order.costs)


class _Failure(msgspec.Struct, array_like=True):
    subject: str
    cause: str
    fix: str


_ANSWERS = msgspec.msgpack.Decoder(list[tuple[str, _Failure | None, list[Prediction | _Failure]]])


def pack_answers(answers: Sequence[Answer]) -> bytes:
    rows = [(name, found, []) if isinstance(found, EdgemeterError) else (name, None, found) for name, found in answers]
    return msgspec.msgpack.encode(rows, enc_hook=lambda error: error.args)


def unpack_answers(data: bytes) -> list[Answer]:
    def error(failure: _Failure) -> EdgemeterError:
        return EdgemeterError(failure.subject, failure.cause, failure.fix)

    return [
        (name, error(unread) if unread else [error(each) if isinstance(each, _Failure) else each for each in found])
        for name, unread, found in _ANSWERS.decode(data)
    ]


def only(answer: Answer) -> Outcome:
    """Of a stream with one predictor."""
    return answer[1] if isinstance(answer[1], EdgemeterError) else answer[1][0]


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """Empty once the other end is gone."""
    data = pipe.read(size := int.from_bytes(pipe.read(8)))
    return data if len(data) == size else b""


def _help() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engines, asking = unpack_order(_receive(sys.stdin.buffer))
    while request := _receive(sys.stdin.buffer):
        with collector_paused():
            models = [Line(*each) if isinstance(each, list) else each for each in msgspec.msgpack.decode(request)]
            _send(replies, pack_answers(answer(engines, models, asking)))


if __name__ == "__main__":
    _help()
