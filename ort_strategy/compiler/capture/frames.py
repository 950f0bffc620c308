"""The callback that CPython's frame hook calls for a frame that no captured graph fits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import CacheEntry, ConvertFrameReturn, DynamoFrameType

from ort_strategy.compiler.backend import export_graph
from ort_strategy.debug import DebugOptions
from ort_strategy.ledger import Ledger
from ort_strategy.options import Options


class FrameConverter:
    def __init__(self, options: Options, debug: DebugOptions, ledger: Ledger) -> None:
        def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            return export_graph(gm, example_inputs, options, debug, ledger)

        hooks = Hooks()
        self._convert = convert_frame.catch_errors_wrapper(convert_frame.convert_frame(backend, hooks), hooks)
        self._torchdynamo_orig_backend = backend

    def __call__(self, frame: DynamoFrameType, entry: CacheEntry | None, state: dict[str, Any]) -> ConvertFrameReturn:
        with torch._dynamo.config.patch(allow_rnn=True, skip_nnmodule_hook_guards=False, optimize_ddp=False):
            return self._convert(frame, entry, state)
