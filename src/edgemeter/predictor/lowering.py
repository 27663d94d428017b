"""Lowering a model for a predictor's runtime, through a converter if the runtime reads another format."""

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import DamagedModel, Graph
from edgemeter.graph.verify import verify
from edgemeter.lowering.dialects import dialect_of
from edgemeter.lowering.kernel_graph import KernelGraph, Rules
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.passes import Cut, LowerOptions
from edgemeter.records.errors import EdgemeterError, InternalError, brief


def lower_for(
    graph: Graph,
    rules: Rules,
    model_format: str,
    skip: frozenset[str] = frozenset(),
    precision: str | None = None,
    cut: Cut | None = None,
) -> KernelGraph:
    """The kernels of `graph`, on a runtime that has these rules and reads this format."""
    dialect = dialect_of(model_format)
    is_native = graph.decoder or runs_unconverted(graph.format, model_format)
    options = LowerOptions(skip, None if is_native else dialect.converter, precision, cut)
    try:
        return lower(graph, rules, dialect.passes, options)
    except EdgemeterError:
        raise
    except Exception as error:
        raise blamed(graph, error) from error


def runs_unconverted(own_format: str, runtime_format: str) -> bool:
    own = FORMATS.get(own_format)
    return runtime_format in (own_format, own and own.packs)


def blamed(graph: Graph, error: Exception) -> EdgemeterError:
    """On the model, or on us. Only after a failure is the Graph verified, which saves sound models the time."""
    try:
        verify(graph)
    except DamagedModel as damage:
        cause = f"its ops and shapes do not fit together: {brief(damage)}"
        return EdgemeterError(graph.name, cause, "Check that it runs, and export it again")
    return InternalError.of(graph.name, error)
