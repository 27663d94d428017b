"""Ray: joining a cluster, and predicting JSON Lines on it with Ray Data."""

import io
import json
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.nn_meter.json_lines import holds_many, lines_among
from edgemeter.predicting import streaming, workers
from edgemeter.predicting.answers import Answer, answer
from edgemeter.predicting.options import PredictOptions
from edgemeter.predictor.engine import Engine
from edgemeter.records.errors import EdgemeterError, UsageError, brief
from edgemeter.records.files import MAX_TEXT_BYTES, StrPath, lines_of, open_input

_PIECE_BYTES = 16 << 20  # a task: long beside its start, and little to do again if its worker dies
_PIECES_PER_CORE = 4
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_DISABLE_PROGRESS_BARS": "1", "RAY_NUM_REDIS_GET_RETRIES": "3"}


@contextmanager
def joined(address: str) -> Iterator[Any]:
    """Yields the `ray` module. A connection that the caller already has is used, and left open."""
    if address in ("", "local"):  # starting one would query cloud metadata addresses
        raise UsageError(
            "--ray", "edgemeter joins a cluster, and starts none", "Run `ray start --head`, then give auto"
        )
    os.environ.update({key: value for key, value in _SETTINGS.items() if key not in os.environ})
    ray = need("ray", "--ray")
    if ray.is_initialized():
        yield ray
        return
    _check_listening(address)
    try:
        with quietly():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise EdgemeterError(address, f"Ray cannot be joined ({brief(error, 160)})", "Check `ray status`") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray would try for minutes."""
    import socket

    host, colon, port = address.removeprefix("ray://").rpartition(":")
    try:
        if colon:
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise EdgemeterError(
            address, f"no Ray cluster answers ({brief(error, 80)})", "Give its HOST:PORT, or auto"
        ) from error


def predict_on_ray(
    address: str, engines: Sequence[Engine], paths: Sequence[StrPath], options: PredictOptions
) -> Iterator[Answer]:
    """In order. Each worker reads its own pieces, so every node must have the files at the same paths."""
    for path in paths:
        if isinstance(path, str | os.PathLike):
            open_input(path).close()
        if not holds_many(path):
            raise UsageError(
                "--ray", "only JSON Lines files are spread over a cluster", "Predict other models without it"
            )
    with joined(address) as ray:
        data = need("ray.data", "--ray")
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        data.DataContext.get_current().execution_options.preserve_order = True
        cores = int(ray.cluster_resources().get("CPU", 1))
        pieces = [piece for path in paths for piece in _pieces(path, cores)]
        work = partial(_predict_piece, workers.pack_config(engines, options))
        try:
            for row in data.from_items(pieces, override_num_blocks=len(pieces)).map(work).iter_rows():
                yield from workers.unpack_answers(row["answers"])
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            fix = "Install the same edgemeter on every node, with the file at the same path"
            raise EdgemeterError(
                address, f"a worker failed ({brief(str(cause).strip().splitlines()[-1], 200)})", fix
            ) from error


def _pieces(path: StrPath, cores: int) -> Iterator[dict[str, Any]]:
    """Runs of whole lines."""
    with open_input(path) as file:
        if not (encoding := json.detect_encoding(file.peek(4))).startswith("utf-8"):
            raise EdgemeterError(path, "UTF-16 can't be cut into pieces", "Save it as UTF-8, or leave out --ray")
        size = min(max(file.seek(0, os.SEEK_END) // (_PIECES_PER_CORE * cores), 1 << 16), _PIECE_BYTES)
        start = file.seek(0)
        line = 1
        while piece := file.read(size) + file.readline(MAX_TEXT_BYTES):
            where = {"name": os.fspath(path), "path": os.path.abspath(path), "encoding": encoding}
            yield where | {"start": start, "size": len(piece), "line": line, "check": zlib.crc32(piece)}
            start += len(piece)
            line += piece.count(b"\n") + (b"\r" in piece and piece.count(b"\r") - piece.count(b"\r\n"))


_unpacked = lru_cache(maxsize=1)(workers.unpack_config)


def _predict_piece(config: bytes, piece: dict[str, Any]) -> dict[str, bytes]:
    engines, options = _unpacked(config)
    with open_input(piece["path"]) as file:
        file.seek(int(piece["start"]))
        data = file.read(int(piece["size"]))
    if zlib.crc32(data) != piece["check"]:
        raise EdgemeterError(piece["path"], "this node has another file of that name", "Share it")
    lines = lines_among(
        piece["name"], enumerate(lines_of(piece["name"], io.BytesIO(data), piece["encoding"]), int(piece["line"]))
    )
    found = [each for batch in streaming.batches(lines) for each in answer(engines, batch, options)]
    return {"answers": workers.pack_answers(found)}
