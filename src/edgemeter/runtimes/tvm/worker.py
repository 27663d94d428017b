"""Apache TVM: a model is imported through Relax and compiled for this CPU, with MetaSchedule's records if asked."""

from __future__ import annotations

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TVM_BIND_THREADS"] = "0"  # it would move its threads off the cores that were chosen

import tvm
from tvm import relax

_TRIALS_AT_ONCE = 8


def _target(options: dict[str, Any]) -> Any:
    os.environ["TVM_NUM_THREADS"] = str(options["threads"])  # read at the first parallel loop
    return tvm.target.Target(
        {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": options["threads"]}
    )


def _imported(source: str | bytes, options: dict[str, Any], target: Any) -> Any:
    shapes = {spec["name"]: list(spec["shape"]) for spec in options["inputs"]}
    if options["format"] == "onnx":
        import onnx
        from tvm.relax.frontend.onnx import from_onnx

        model = (
            onnx.load_model(source, format="protobuf")
            if isinstance(source, str)
            else onnx.load_model_from_string(source)
        )
        module = from_onnx(model, shapes)
    else:
        import tflite
        from tvm.relax.frontend.tflite import from_tflite

        data = Path(source).read_bytes() if isinstance(source, str) else source
        module = from_tflite(tflite.Model.GetRootAsModel(data, 0), {name: tuple(shapes[name]) for name in shapes})
    with target:
        return relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))


def _database(options: dict[str, Any], target: Any) -> tuple[Any, Path]:
    """Records hold for one TVM and one kind of CPU."""
    from tvm.s_tir import meta_schedule

    folder = Path(options["records"]).expanduser() / f"{tvm.__version__}-{target.attrs['mcpu']}"
    folder.mkdir(parents=True, exist_ok=True)
    return meta_schedule.database.JSONDatabase(work_dir=str(folder)), folder


def _builder() -> Any:
    """TVM's own starts new processes for each batch, and each spends most of a minute on imports."""
    from tvm.ir.utils import derived_object
    from tvm.s_tir.meta_schedule.builder import BuilderResult, PyBuilder, local_builder

    def one(job: Any) -> Any:
        try:
            return BuilderResult(
                local_builder.default_export(local_builder.default_build(job.mod, job.target, None)), None
            )
        except Exception as error:
            return BuilderResult(None, str(error))

    return derived_object(type("Builder", (PyBuilder,), {"build": lambda _, jobs: list(map(one, jobs))}))()


def tune(source: str, options: dict[str, Any], trials: int) -> dict[str, Any]:
    """Brings the records up to `trials` in all. The kernels with the most arithmetic come first."""
    from tvm.s_tir import meta_schedule
    from tvm.s_tir.meta_schedule import relax_integration

    target = _target(options)
    database, folder = _database(options, target)
    tally = folder / "trials.json"
    before = json.loads(tally.read_text()) if tally.exists() else 0
    tasks = relax_integration.extract_tasks(_imported(source, options, target), target)
    if trials > before:
        tasks = sorted(tasks, key=lambda task: -task.weight * tvm.s_tir.analysis.estimate_tir_flops(task.dispatched[0]))
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as logs:
            contexts, weights = relax_integration.extracted_tasks_to_tune_contexts(tasks, logs)
            meta_schedule.tune_tasks(
                tasks=contexts,
                task_weights=weights,
                work_dir=logs,
                max_trials_global=trials - before,
                num_trials_per_iter=min(
                    max((trials - before) // max(len(tasks), 1), 2), _TRIALS_AT_ONCE, trials - before
                ),
                builder=_builder(),
                runner=meta_schedule.runner.LocalRunner(timeout_sec=120),
                database=database,
            )
        tally.write_text(json.dumps(trials))
    tuned = sum(database.query_tuning_record(task.dispatched[0], target, task.task_name) is not None for task in tasks)
    return {
        "trials": max(trials, before),
        "new_trials": max(trials - before, 0),
        "kernels": len(tasks),
        "tuned_kernels": tuned,
        "records": str(folder),
    }


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.options = options
        target = _target(options)
        module = _imported(source, options, target)
        if options.get("records"):
            with target, _database(options, target)[0]:
                module = relax.transform.MetaScheduleApplyDatabase()(module)
        self.main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]

    def feed(self) -> None:
        self.run = partial(
            self.main, *(tvm.runtime.tensor(self.options["make_input"](spec)) for spec in self.options["inputs"])
        )

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> None:
        raise NotImplementedError("its virtual machine has no profiler")

    def compute(self, arrays: list[Any]) -> list[Any]:
        results = self.main(*map(tvm.runtime.tensor, arrays))
        return [each.numpy() for each in ([results] if hasattr(results, "numpy") else results)]
