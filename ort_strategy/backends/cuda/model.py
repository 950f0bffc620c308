"""A model for the package's provider, and how it is run."""

import functools
import itertools
from dataclasses import dataclass

import numpy
import torch

from ort_strategy.backends.aten.calls import TorchCall, serving
from ort_strategy.backends.cuda.cuda_graphs import GraphedSession
from ort_strategy.backends.cuda.gpu import Gpu
from ort_strategy.backends.cuda.launch import Launches
from ort_strategy.backends.cuda.program import RowProgram
from ort_strategy.backends.cuda.provider import PluginProvider
from ort_strategy.ir import Size
from ort_strategy.options import Options
from ort_strategy.runtime.exchange import OrtValue, to_ort
from ort_strategy.runtime.plan import SessionCall
from ort_strategy.runtime.providers import Prepared
from ort_strategy.runtime.session import AllocationError, RunError, Session
from ort_strategy.runtime.sizes import Bindings, Number, evaluate

TABLE = "table"
"""The model's one input: the position of each record, and then the records."""

_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True)
class ProviderModel:
    serialised: bytes
    gpu: Gpu
    records: tuple[RowProgram | tuple[Size, ...], ...]
    """What each is made from once the sizes are known. Equal nodes share one."""
    calls: tuple[TorchCall, ...]
    is_replayable: bool

    def load(self, options: Options, returns_pages: bool, sessions: int) -> SessionCall:
        run: SessionCall = functools.partial(serving, self.calls, _LoadedModel(self).run)
        if options.cuda_graphs and self.is_replayable:
            run = GraphedSession(run, sessions)
        return functools.partial(self._run, run)

    def _run(self, session: SessionCall, tensors: list[torch.Tensor], bindings: Bindings) -> list[torch.Tensor]:
        try:
            return self.gpu.run(session, tensors, bindings)
        except (AllocationError, RunError) as error:
            # After a failed assertion on the device, every call fails. torch has the better message for that.
            self.gpu.synchronise()
            if isinstance(error, RunError):
                raise
            # Batch-size finders look for these words.
            raise torch.OutOfMemoryError(f"CUDA out of memory. {error.cause} on {self.gpu.device}.") from None


class _LoadedModel:
    def __init__(self, model: ProviderModel) -> None:
        self._model = model
        self._session = Session(Prepared(model.serialised), PluginProvider())
        self._tables: dict[tuple[Number, ...], list[OrtValue]] = {}

    def run(self, tensors: list[torch.Tensor], bindings: Bindings) -> list[torch.Tensor]:
        """The session's first node empties the list, and its last one fills it with the results."""
        sizes = tuple(bindings.values())
        if (table := self._tables.get(sizes)) is None:
            if len(self._tables) >= _REMEMBERED_SHAPES:
                self._tables.clear()
            table = self._tables[sizes] = list(to_ort([self._table(bindings)]))
        # A kernel would not see torch's lazy negation.
        tensors[:] = [x.resolve_neg() if x is not None and x.is_neg() else x for x in tensors]
        self._session.run([], table)
        return tensors

    def _table(self, bindings: Bindings) -> torch.Tensor:
        gpu, value_of = self._model.gpu, functools.cache(functools.partial(evaluate, bindings=bindings))
        programs = [record for record in self._model.records if isinstance(record, RowProgram)]
        launches = {program: Launches(program, bindings, gpu.multiprocessors) for program in programs}
        handles = gpu.kernels([kernel.source for each in launches.values() for kernel in each.kernels])
        launcher = gpu.launcher() if programs else ()
        records = [
            [*launcher, *launches[record].record(handles)]
            if isinstance(record, RowProgram)
            else [*map(value_of, record)]
            for record in self._model.records
        ]
        positions = itertools.accumulate(map(len, records[:-1]), initial=len(records))
        return torch.from_numpy(numpy.fromiter(itertools.chain(positions, *records), numpy.int64))
