"""Predicting in other processes, and the messages that go to and from them."""

import io
import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any

import msgspec
import numpy as np

from edgemeter.formats.input_shapes import Shapes, SharedShapes, arrays_of, dims_of
from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.formats.reading import named_ir
from edgemeter.predicting.answers import Answer, answer
from edgemeter.predicting.options import PredictOptions
from edgemeter.predictor.engine import Engine
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.budget import Budget
from edgemeter.records.collecting import collector_paused
from edgemeter.records.documents import as_plain, from_text
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.speech import Audio

_worker: list[tuple[list[Engine], PredictOptions]] = []  # set once in each worker process


def in_workers(
    engines: Sequence[Engine], batches: Iterable[list[Any]], options: PredictOptions, count: int
) -> Iterator[Answer]:
    """A batch that can't be sent is predicted here, and so is the rest of the stream once a worker has died."""
    from loky import ProcessPoolExecutor  # the standard pool would make callers guard their `__main__`

    pending = deque[tuple[list[Any], Future[bytes] | None]]()

    def settle() -> list[Answer]:
        batch, future = pending.popleft()
        if future and not future.exception():
            return unpack_answers(future.result())
        return answer(engines, batch, options)

    with _child_start():
        config = pack_config(engines, options)
        pool = ProcessPoolExecutor(count, initializer=_begin, initargs=(config, os.getpid()))
        pool.submit(int)  # the first task starts the workers
    try:
        for batch in batches:
            future = None
            with suppress(BrokenExecutor):
                future = pool.submit(_work, request) if (request := _pack_models(batch)) else None
            pending.append((batch, future))
            if len(pending) > 2 * count:
                yield from settle()
        while pending:
            yield from settle()
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def _child_start() -> Iterator[None]:
    """Processes that start within it import nothing from the current folder."""
    before = os.environ.get("PYTHONSAFEPATH")
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        del os.environ["PYTHONSAFEPATH"]
        os.environ.update({"PYTHONSAFEPATH": before} if before else {})


def _begin(config: bytes, parent: int) -> None:
    """Ctrl-C is for the parent. A worker ends when the parent does, even one that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with, args=(parent,), daemon=True).start()
    _worker.append(unpack_config(config))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


@collector_paused()
def _work(request: bytes) -> bytes:
    engines, options = _worker[0]
    models = [Line(*each) if isinstance(each, list) else each for each in msgspec.msgpack.decode(request)]
    return pack_answers(answer(engines, models, options))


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
    arrays: dict[str, bytes]  # as .npy files
    signature: str | None
    costs: dict[str, float]
    precision: str | None
    tokens: Tokens | None
    weights: str | None
    budget: Budget
    audio: Audio
    resize: tuple[int, ...]


def pack_config(engines: Sequence[Engine], options: PredictOptions) -> bytes:
    """All that another process needs besides the models."""
    shapes = {name: list(map(int, dims)) for name, dims in options.shapes.items()}
    predictors = [(engine.name, engine.stored) for engine in engines]
    return msgspec.msgpack.encode(
        _WorkerConfig(
            predictors,
            shapes,
            dict(dims_of(options.shapes)),
            isinstance(options.shapes, SharedShapes),
            {name: _as_npy(array) for name, array in arrays_of(options.shapes).items()},
            *options._replace(budget=Budget(*(limit and float(limit) for limit in options.budget)))[1:],
        ),
        enc_hook=as_plain,
    )


def _as_npy(array: Any) -> bytes:
    np.save(saved := io.BytesIO(), array, allow_pickle=False)
    return saved.getvalue()


def unpack_config(data: bytes) -> tuple[list[Engine], PredictOptions]:
    config = msgspec.msgpack.decode(data, type=_WorkerConfig, dec_hook=from_text)
    arrays = {name: np.load(io.BytesIO(data), allow_pickle=False) for name, data in config.arrays.items()}
    shapes = (SharedShapes if config.shared else Shapes)(config.shapes, config.dims, arrays)
    options = PredictOptions(shapes, *msgspec.structs.astuple(config)[5:])
    return [Engine(*predictor) for predictor in config.predictors], options


_Failure = tuple[str, str, str]
_ANSWERS = msgspec.msgpack.Decoder(list[tuple[str, _Failure | None, list[Prediction | _Failure]]])


def pack_answers(answers: Sequence[Answer]) -> bytes:
    rows = [(name, found, []) if isinstance(found, EdgemeterError) else (name, None, found) for name, found in answers]
    return msgspec.msgpack.encode(
        rows, enc_hook=lambda held: held.args if isinstance(held, EdgemeterError) else tuple(held)
    )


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
