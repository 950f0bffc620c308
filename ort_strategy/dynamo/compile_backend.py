"""Compiles the graphs that come out of Dynamo's own settings, as those of a compiled function do."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx, nn

from ort_strategy.aot.checkpoints import as_in_eager
from ort_strategy.debug import DebugOptions, warnings_as_set_by
from ort_strategy.diagnostics.statistics import PROCESS, Fallback, active_statistics, statistics_of
from ort_strategy.dynamo.exporting import Exporter
from ort_strategy.dynamo.guards import adjust_guards
from ort_strategy.dynamo.modes import is_transformed
from ort_strategy.dynamo.user_frames import UserFrame
from ort_strategy.errors import ORTWarning, UnsupportedError
from ort_strategy.options import EVERYTHING, Options, as_options


def ort(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Options | Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one Dynamo graph for ONNX Runtime."""
    debug = DebugOptions()
    with warnings_as_set_by(debug):
        try:
            return _compile(gm, example_inputs, Exporter(as_options(options), debug))
        except UnsupportedError as error:
            return _raising(str(error))


def _compile(gm: fx.GraphModule, example_inputs: Sequence[Any], exporter: Exporter) -> Callable[..., Any]:
    frame = UserFrame.current()
    # Models of one class share a graph, so it is the weights that say whose call it is.
    weight = next((index for index, value in enumerate(example_inputs) if isinstance(value, nn.Parameter)), None)
    owner = frame.owner if weight is None else example_inputs[weight]
    first_statistics = PROCESS if owner is None else statistics_of(owner)
    if EVERYTHING in exporter.options.exclude:
        adjust_guards(exporter.options.skip_check)
        first_statistics.add_left_in_torch(Fallback(frame.region.name, "excluded by the options", "", deliberate=True))
        return as_in_eager(gm)
    if exporter.options.exclude:
        warnings.warn(
            "exclude has no effect under torch.compile: use torch.compiler.disable.", ORTWarning, stacklevel=1
        )
    compiled, export, _ = exporter.export(gm, example_inputs, frame.region.name, frame.cause.text)
    first_statistics.add_export(export)
    frame.record(first_statistics)
    in_torch = as_in_eager(gm)

    def run(*args: Any) -> Any:
        if is_transformed():
            return in_torch(*args)
        statistics = first_statistics if weight is None else statistics_of(args[weight])
        if export not in statistics.exports:
            statistics.add_export(export)
        token = active_statistics.set(statistics)
        try:
            return compiled(*args)
        finally:
            active_statistics.reset(token)

    return run


def _raising(message: str) -> Callable[..., Any]:
    """Dynamo wraps what a backend raises in an error of its own, but not what a compiled graph raises."""

    def run(*args: Any) -> NoReturn:
        raise UnsupportedError(message)

    return run
