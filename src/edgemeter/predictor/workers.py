"""Predicting in other processes, and the messages that go to and from them. None is a pickle."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import IO, Any

import msgspec

from edgemeter.devices.local import start_python
from edgemeter.devices.transport import stop
from edgemeter.formats.input_shapes import Shapes, SharedShapes, dims_of
from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.formats.reading import named_ir
from edgemeter.predictor.answers import Answer, answer
from edgemeter.predictor.engine import Engine, PredictOptions
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError


def spread(
    engines: Sequence[Engine], batches: Iterable[list[Any]], predict_options: PredictOptions, count: int
) -> Iterator[Answer]:
    """A batch that can't be sent, or whose worker has died, is predicted here."""
    idle: SimpleQueue[Any] = SimpleQueue()
    order, pending = pack_config(engines, predict_options), deque[tuple[list[Any], Future[bytes] | None]]()

    def ask(request: bytes) -> bytes:
        worker, greeting = idle.get()
        try:
            for message in (*greeting, request):
                _send(worker.stdin, message)
            return _receive(worker.stdout)
        except (OSError, ValueError):
            return b""
        finally:
            idle.put((worker, ()))

    def settle() -> list[Answer]:
        batch, future = pending.popleft()
        return (
            unpack_answers(reply) if future and (reply := future.result()) else answer(engines, batch, predict_options)
        )

    with ThreadPoolExecutor(count) as threads, ExitStack() as stack, open(os.devnull, "wb") as sink:
        for _ in range(count):
            stack.callback(stop, worker := start_python(__name__, [], sink))
            idle.put((worker, (order,)))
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


class _WorkerConfig(msgspec.Struct):
    predictors: list[tuple[str, PredictorFile]]
    shapes: dict[str, list[int]]
    dims: dict[str, int]
    shared: bool
    signature: str | None
    costs: dict[str, float]


def pack_config(engines: Sequence[Engine], predict_options: PredictOptions) -> bytes:
    """All that another process needs besides the models."""
    shapes = {name: list(map(int, dims)) for name, dims in predict_options.shapes.items()}
    predictors = [(engine.name, engine.stored) for engine in engines]
    return msgspec.msgpack.encode(
        _WorkerConfig(
            predictors,
            shapes,
            dict(dims_of(predict_options.shapes)),
            isinstance(predict_options.shapes, SharedShapes),
            *predict_options[1:],
        )
    )


def unpack_config(data: bytes) -> tuple[list[Engine], PredictOptions]:
    order = msgspec.msgpack.decode(data, type=_WorkerConfig)
    shapes = (SharedShapes if order.shared else Shapes)(order.shapes, order.dims)
    return [Engine(*each) for each in order.predictors], PredictOptions(shapes, order.signature, order.costs)


_Failure = tuple[str, str, str]
_ANSWERS = msgspec.msgpack.Decoder(list[tuple[str, _Failure | None, list[Prediction | _Failure]]])


def pack_answers(answers: Sequence[Answer]) -> bytes:
    rows = [(name, found, []) if isinstance(found, EdgemeterError) else (name, None, found) for name, found in answers]
    return msgspec.msgpack.encode(rows, enc_hook=lambda error: error.args)


def unpack_answers(data: bytes) -> list[Answer]:
    return [
        (
            name,
            EdgemeterError(*unread)
            if unread
            else [EdgemeterError(*each) if isinstance(each, tuple) else each for each in found],
        )
        for name, unread, found in _ANSWERS.decode(data)
    ]


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """Empty once the other end is gone."""
    data = pipe.read(size := int.from_bytes(pipe.read(8)))
    return data if len(data) == size else b""


def _work() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engines, predict_options = unpack_config(_receive(sys.stdin.buffer))
    while request := _receive(sys.stdin.buffer):
        with collector_paused():
            models = [Line(*each) if isinstance(each, list) else each for each in msgspec.msgpack.decode(request)]
            _send(replies, pack_answers(answer(engines, models, predict_options)))


if __name__ == "__main__":
    _work()
