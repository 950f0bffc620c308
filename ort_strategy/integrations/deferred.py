"""A strategy that learns its base class from Lightning.

One name has to serve `lightning.pytorch` and `pytorch_lightning`, on one device and on many. Lightning tells those
cases apart with `isinstance`: a `DDPStrategy` on one device changes the sampler and is refused by the Tuner, and a
`SingleDeviceStrategy` ignores `devices=2`. Yet a strategy is created before the devices are known. So it starts as a
virtual subclass of `Strategy` that only records what Lightning assigns to it, and takes the base class that
`strategy="auto"` would have chosen when Lightning has finished.
"""

import inspect
import sys
from functools import cache
from importlib import import_module
from types import new_class
from typing import Any, ClassVar

from torch.nn.parallel import DistributedDataParallel

from ort_strategy.compiler.registrations import Registrations
from ort_strategy.integrations import autoload


class DeferredStrategy:
    """Becomes a subclass of `SingleDeviceStrategy` or of `DDPStrategy` once the devices are known."""

    _packages: ClassVar[tuple[str, ...]]
    _precision_argument: ClassVar[str]
    num_nodes: Any
    _layer_sync: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_packages" in vars(cls):
            autoload.install()  # TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from doing it
            for package in cls._packages:
                autoload.when_imported(f"{package}.strategies", lambda module: module.Strategy.register(cls))

    def __init__(self, **ddp_kwargs: Any) -> None:
        plugins = ("accelerator", "checkpoint_io", self._precision_argument)
        given = {name: ddp_kwargs.pop(name, None) for name in (*plugins, "cluster_environment", "parallel_devices")}
        # Lightning reads a plugin under its private name, and assigns it under its public one.
        self._undecided = {**given, **{f"_{name}": given[name] for name in plugins}, "num_nodes": 1}
        vars(self).update(self._undecided, _layer_sync=None, _deferred_kwargs=ddp_kwargs)
        self._registrations = Registrations()

    def _configure_launcher(self) -> None:
        """The last thing that `Trainer.__init__` and `Fabric.__init__` ask of a strategy."""
        if "_undecided" in vars(self):
            self._take_base_class()
        super()._configure_launcher()  # type: ignore[misc]

    def _take_base_class(self) -> None:
        state = vars(self)
        assigned = {name: state.pop(name) for name in state.pop("_undecided")}
        num_nodes = state.pop("_num_nodes", assigned["num_nodes"])  # Fabric assigns the private name
        layer_sync, ddp_kwargs = state.pop("_layer_sync"), state.pop("_deferred_kwargs")
        plugins = {name: assigned[name] for name in ("accelerator", "checkpoint_io", self._precision_argument)}
        devices = assigned["parallel_devices"]
        strategies = import_module(f"{self._package_of(assigned['accelerator'])}.strategies")
        self._check_names(ddp_kwargs, strategies.DDPStrategy)

        declared: type = type(self)
        if num_nodes == 1 and len(devices) == 1:
            self.__class__ = _derive(declared, strategies.SingleDeviceStrategy)
            strategies.SingleDeviceStrategy.__init__(self, device=devices[0], **plugins)
            return
        if hasattr(sys, "ps1") or sys.flags.interactive:  # There is no script to launch again.
            ddp_kwargs = {"start_method": "fork", **ddp_kwargs}
        self.__class__ = _derive(declared, strategies.DDPStrategy)
        strategies.DDPStrategy.__init__(
            self, parallel_devices=devices, cluster_environment=assigned["cluster_environment"], **plugins, **ddp_kwargs
        )
        self.num_nodes, self._layer_sync = num_nodes, layer_sync
        (getattr(self, "set_world_ranks", None) or self._set_world_ranks)()  # type: ignore[attr-defined]

    def _package_of(self, accelerator: object) -> str:
        modules = [base.__module__ for base in type(accelerator).__mro__]
        return next(package for package in self._packages if any(name.startswith(package) for name in modules))

    def _check_names(self, ddp_kwargs: dict[str, Any], ddp_strategy: type) -> None:
        """One device uses none of the arguments, so a misspelt one would otherwise go unnoticed."""
        known = {*inspect.signature(ddp_strategy).parameters, *inspect.signature(DistributedDataParallel).parameters}
        if unknown := sorted(ddp_kwargs.keys() - known):
            raise TypeError(
                f"{type(self).__name__} got {', '.join(unknown)}, which neither DDPStrategy nor "
                "DistributedDataParallel accepts. Settings of ort-strategy go in `options=Options(...)`."
            )


@cache
def _derive(declared: type, base: type) -> type:
    # pickle cannot find such a class by name, so it is told how to make it again.
    def reduce(self: object) -> tuple[Any, ...]:
        return _allocate, (declared, base), self.__getstate__()

    members = {"__module__": declared.__module__, "__doc__": declared.__doc__, "__reduce__": reduce}
    return new_class(declared.__name__, (declared, base), exec_body=lambda namespace: namespace.update(members))


def _allocate(declared: type, base: type) -> object:
    return object.__new__(_derive(declared, base))
