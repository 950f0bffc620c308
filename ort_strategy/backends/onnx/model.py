"""A model whose values are ONNX Runtime's own tensors, and how it is run."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.backends.aten.calls import TorchCall, serving
from ort_strategy.backends.onnx import pages
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Size, map_arguments
from ort_strategy.options import Options, SkipCheck
from ort_strategy.runtime.exchange import OrtValue, to_ort
from ort_strategy.runtime.plan import SessionCall
from ort_strategy.runtime.providers import Prepared, Provider
from ort_strategy.runtime.session import Session
from ort_strategy.runtime.sizes import Bindings, Number, evaluate, symbols_in

_REMEMBERED_SHAPES = 256


@dataclass(frozen=True)
class Feed:
    """A small tensor made of sizes, which a session cannot hold as a constant because they change between calls."""

    content: Any
    """One expression for a 0-d tensor, or a tuple of them."""
    dtype: torch.dtype


@dataclass(frozen=True)
class OnnxModel:
    """Its inputs are the step's tensors, and then the `feeds`."""

    prepared: Prepared
    device: torch.device
    provider: Provider
    feeds: tuple[Feed, ...]
    calls: tuple[TorchCall, ...]
    counts: tuple[Size, ...]
    """How many elements its values have, if the provider has a limit."""

    @property
    def serialised(self) -> bytes:
        return self.prepared.serialised

    def session(self) -> Session:
        """On as many threads as torch has now."""
        threads = torch.get_num_threads()
        is_ready = self.prepared.threads == threads
        return Session(self.prepared if is_ready else self.provider.prepare(self.serialised, threads), self.provider)

    def load(self, options: Options, returns_pages: bool, sessions: int) -> SessionCall:
        run = _LoadedModel(self, options.skip_check, returns_pages).run
        return functools.partial(serving, self.calls, run) if self.calls else run


class _LoadedModel:
    def __init__(self, model: OnnxModel, skip_check: SkipCheck, returns_pages: bool) -> None:
        self._model, self._returns_pages = model, returns_pages
        self._follows_threads = SkipCheck.EXECUTION_AGENT not in skip_check
        self._checks_device = SkipCheck.DEVICE not in skip_check
        self._session = model.session()
        self._symbols = symbols_in([model.counts, *(feed.content for feed in model.feeds)])
        # For the values of those symbols: the feeds, and the position of an outsized result.
        self._known: dict[tuple[Number, ...], tuple[list[OrtValue], int | None]] = {}

    def run(self, tensors: list[torch.Tensor], bindings: Bindings) -> list[torch.Tensor]:
        if self._follows_threads and self._session.threads != torch.get_num_threads():
            self._session = self._model.session()
        device = self._model.device
        for tensor in tensors if self._checks_device else ():
            if tensor.device != device:
                raise RuntimeError(f"this graph was exported for {device}, but was given a tensor on {tensor.device}")
        sizes = tuple(map(bindings.__getitem__, self._symbols))
        if (known := self._known.get(sizes)) is None:
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known.clear()
            self._check_counts(bindings)
            feeds = self._make_feeds(bindings)
            results = self._session.run(tensors, feeds)
            outsized = pages.outsized(results) if self._returns_pages else None
            self._known[sizes] = feeds, outsized
        else:
            feeds, outsized = known
            results = self._session.run(tensors, feeds)
        if outsized is not None:
            results[outsized] = pages.with_pages_returned(results[outsized])
        return results

    def _check_counts(self, bindings: Bindings) -> None:
        count = max((evaluate(count, bindings) for count in self._model.counts), default=0)
        if count > self._model.provider.most_elements:
            raise UnsupportedError(
                f"A stock ONNX operator would get a tensor of {count} elements, more than its kernel can count. "
                "Use a smaller batch, or unregister the symbolic that writes it."
            )

    def _make_feeds(self, bindings: Bindings) -> list[OrtValue]:
        value_of = functools.partial(evaluate, bindings=bindings)
        tensors = [
            torch.tensor(map_arguments(value_of, feed.content), dtype=feed.dtype, device="cpu")
            for feed in self._model.feeds
        ]
        return list(to_ort(tensors))
