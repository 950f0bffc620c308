"""Writing the trained model as an ONNX file for inference."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from ort_strategy.callbacks.dry_run import StepEnded, copy_batch, dry_run, run_step, takes_iterator
from ort_strategy.errors import UnsupportedError
from ort_strategy.integrations.lightning_base import Callback, has_forward
from ort_strategy.integrations.sharding import sharded_parameters
from ort_strategy.module import ORTModule
from ort_strategy.torch_compat.modules import uncompiled

Call = tuple[tuple[Any, ...], dict[str, Any]]


class ONNXExport(Callback):
    """When `fit` ends, writes the model in evaluation mode as an ONNX file that stock `onnxruntime` runs.

    Every size that the model does not fix is dynamic. Inputs are named after the arguments of `forward`. The weights
    of a model near or above protobuf's limit of 2 GB go into `<path>.data`.

    Args:
        path: The file to write.
        input_sample: A tensor, a tuple of arguments or a dict of keyword arguments. By default the LightningModule's
            `example_input_array`, or else what the first training step passed, without `labels`.
        module: The name of the submodule to export. By default the LightningModule if it has a `forward`, or else its
            only child with parameters.
        **export_kwargs: Further arguments of `torch.onnx.export`, such as `opset_version` or `output_names`.
    """

    def __init__(
        self, path: str | os.PathLike, input_sample: Any = None, module: str | None = None, **export_kwargs: Any
    ) -> None:
        if find_spec("onnxscript") is None:
            raise ModuleNotFoundError("ONNXExport uses torch.onnx.export, which needs: pip install onnxscript")
        inspect.signature(torch.onnx.export).bind_partial(**export_kwargs)
        self.path = Path(path)
        self.input_sample = input_sample
        self.module = module
        self.export_kwargs = export_kwargs
        self._batch: Any = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Finds what faults it can before the training rather than after it."""
        if sharded_parameters(pl_module):
            raise UnsupportedError("ONNXExport cannot work with sharded parameters. Export from a checkpoint instead.")
        self._target(pl_module)
        if self._given_call(pl_module) is None and takes_iterator(pl_module):
            raise ValueError("ONNXExport needs an input_sample when training_step takes dataloader_iter.")
        if self.path.is_dir():
            raise IsADirectoryError(f"ONNXExport writes a file, but {self.path} is a folder.")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._batch is None:
            self._batch = copy_batch(batch)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Later than `on_train_end`, where SWA and EMA hand their averages to the model."""
        batch, self._batch = self._batch, None
        if not trainer.is_global_zero:
            return
        target = self._target(pl_module)
        call = self._given_call(pl_module) or _observe_call(trainer, pl_module, target, batch)
        call = trainer.precision_plugin.convert_input(_to_device(call, pl_module.device))
        with _evaluating(target):
            self._export(_Inference(target, call).eval())

    def _export(self, model: "_Inference") -> None:
        inputs = tuple(model.inputs.values())
        with torch.no_grad():
            output_names = list(model.named_outputs(*inputs))
        settings = {
            "input_names": list(model.inputs),
            "output_names": output_names,
            "dynamic_shapes": (tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs),),
            "external_data": False,  # torch overrides this for a large model
            "verbose": False,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(model, inputs, self.path, **{**settings, **self.export_kwargs})

    def _target(self, root: nn.Module) -> nn.Module:
        if self.module is not None:
            return root.get_submodule(self.module)
        if has_forward(root):
            return root
        children = {name: child for name, child in root.named_children() if list(child.parameters())}
        if len(children) != 1:
            raise ValueError(
                f"{type(root).__name__} has no forward, so tell ONNXExport what to export with module=..., "
                f"such as one of {list(children)}."
            )
        return children.popitem()[1]

    def _given_call(self, root: Any) -> Call | None:
        sample = self.input_sample
        if sample is None and self.module is None:
            sample = root.example_input_array
        if sample is None:
            return None
        if isinstance(sample, Mapping):
            return (), dict(sample)
        return (tuple(sample) if isinstance(sample, tuple | list) else (sample,)), {}


class _Inference(nn.Module):
    """`module` with flat, named tensors for inputs and outputs. Its other arguments keep their values."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module = module.module if isinstance(module, ORTModule) else uncompiled(module)
        self.call = call
        args, kwargs = call
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        names += [f"input_{index}" for index in range(len(names), len(args))]
        self.inputs = dict(_named_tensors({**dict(zip(names, args, strict=False)), **kwargs}, ""))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        given = iter(inputs)
        args, kwargs = _map_tensors(self.call, lambda _: next(given))
        result = self.module(*args, **kwargs)
        return dict(_named_tensors(result, "" if isinstance(result, Mapping) else "output"))


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, _Dataclass):
        yield from _named_tensors(_arguments_of(value), name)


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Lightning's own walk would leave a frozen dataclass as it is."""

    def visit(item: Any) -> Any:
        return (
            function(item) if isinstance(item, Tensor) else replace(item, **_map_tensors(_arguments_of(item), function))
        )

    return apply_to_collection(value, (Tensor, _Dataclass), visit, wrong_dtype=Mapping)


@runtime_checkable
class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


def _arguments_of(record: _Dataclass) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record) if field.init}


def _to_device(value: Any, device: torch.device) -> Any:
    """Always copies: the exporter takes one tensor in two places for one input."""
    return _map_tensors(value, lambda tensor: tensor.detach().to(device, copy=True))


def _observe_call(trainer: Any, root: Any, target: nn.Module, batch: Any) -> Call:
    """Dry-run the first training step as far as its call of `target`."""
    calls: list[Call] = []

    def intercept(*args: Any, **kwargs: Any) -> NoReturn:
        calls.append((args, {name: value for name, value in kwargs.items() if name != "labels"}))
        raise StepEnded(None)

    if batch is not None:
        with dry_run(trainer, root):
            target.forward = intercept
            run_step(trainer, root, _to_device(batch, root.device), 0)
    if not calls:
        raise ValueError(f"ONNXExport needs an input_sample: no training step called {type(target).__name__}.forward.")
    return calls[0]


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
