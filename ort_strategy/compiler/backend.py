"""The Dynamo backend."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ort_strategy.debug import DebugOptions
from ort_strategy.ledger import PROCESS, Export, Ledger
from ort_strategy.options import EVERYTHING, Options, as_options

_export_numbers = itertools.count(1)


def export_graph(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: Options, debug: DebugOptions, ledger: Ledger
) -> Callable[..., Any]:
    from ort_strategy.compiler.graph import compile_graph

    export = Export(name=f"{debug.onnx_prefix or 'graph'}_{next(_export_numbers)}")
    compiled = compile_graph(gm, list(example_inputs), options, export)
    ledger.add_export(export)
    return compiled


def ort(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Options | Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="ort")` calls. `mode` tunes Inductor, and means nothing here."""
    options = as_options(options)
    if EVERYTHING in options.exclude:
        return gm.forward
    return export_graph(gm, example_inputs, options, DebugOptions(), PROCESS)
