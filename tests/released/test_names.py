"""The released names and their arguments. A later release may add to these, but not remove or change them."""

import inspect
from importlib.metadata import EntryPoint
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from capture_kit import Net, Pair
from lightning.fabric.strategies import STRATEGY_REGISTRY

import ort_strategy
from ort_strategy import LogLevel, SkipCheck, UnsupportedError, callbacks

# `...` is a default that comes from the environment. test_variables.py has those.
SIGNATURES = {
    "DebugOptions": "log_level=..., save_onnx=False, onnx_prefix=''",
    "ORTFabricStrategy": "options=None, **ddp_kwargs",
    "ORTModule": "module, options=None, *, debug_options=None",
    "ORTStrategy": "options=None, **ddp_kwargs",
    "Options": (
        "skip_check=..., strict=..., capture=..., exclude=..., torch_rng=..., memory_budget=..., save_onnx=..., "
        "cache_dir=..."
    ),
    "register_autograd_bridge": "function",
    "register_gradient": "op",
    "register_symbolic": "op",
    "report": "module=None",
    "symbolic_override": "symbolic",
    "unregister_symbolic": "op",
}
CALLBACKS = {
    "ONNXExport": "path, input_sample=None, module=None, **export_kwargs",
    "ORTCallback": "options=None",
    "ORTReport": "after_steps=3",
    "ParityCheck": "every_n_steps=100, tolerance=None, strict=True",
}


def taking(arguments):
    return eval(f"lambda {arguments}: None")


def broken_arguments(released, function):
    """The arguments for which a call that was right for `released` would fail, or mean something else."""
    old, new = (inspect.signature(each).parameters for each in (taking(released), function))
    gathering = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

    def is_kept(position, was):
        if was.kind in gathering:
            return any(now.kind == was.kind for now in new.values())
        now = new.get(was.name)
        if now is None or now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            return False
        if was.kind != was.KEYWORD_ONLY and list(new).index(was.name) != position:
            return False
        if was.default is ...:
            return now.default is not now.empty
        return was.default is was.empty or now.default == was.default

    changed = [was.name for position, was in enumerate(old.values()) if not is_kept(position, was)]
    required = [now.name for now in new.values() if now.default is now.empty and now.kind not in gathering]
    return changed + [name for name in required if name not in old]


@pytest.mark.parametrize(
    ("arguments", "broken"),
    [
        ("a, b=1, *, c=..., **rest", []),
        ("a=0, b=1, new=None, c=2, *, newer=None, **others", []),
        ("a, *, c=2, **rest", ["b"]),
        ("a, b=2, *, c=2, **rest", ["b"]),
        ("a, new=None, b=1, *, c=2, **rest", ["b"]),
        ("a, *, b=1, c=2, **rest", ["b"]),
        ("a, /, b=1, *, c, **rest", ["a", "c"]),
        ("renamed, b=1, *, c=2", ["a", "rest", "renamed"]),
        ("a, b=1, *, c=2, new, **rest", ["new"]),
    ],
)
def test_only_optional_additions_count_as_compatible(arguments, broken):
    assert broken_arguments("a, b=1, *, c=..., **rest", taking(arguments)) == broken


def test_every_name_is_exported():
    assert set(ort_strategy.__all__) >= {*SIGNATURES, "LogLevel", "SkipCheck", "UnsupportedError"}
    assert set(callbacks.__all__) >= set(CALLBACKS)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_name_takes_its_released_arguments(name):
    assert broken_arguments(SIGNATURES[name], getattr(ort_strategy, name)) == []


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_takes_its_released_arguments(name):
    assert issubclass(getattr(callbacks, name), pl.Callback)
    assert broken_arguments(CALLBACKS[name], getattr(callbacks, name)) == []


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        (LogLevel, {"VERBOSE": 0, "DEVINFO": 1, "INFO": 2, "WARNING": 3, "ERROR": 4, "FATAL": 5}),
        (SkipCheck, {"NONE": 0, "DEVICE": 1, "BUILD_GRADIENT": 2, "EXECUTION_AGENT": 4}),
    ],
)
def test_members_keep_the_numbers_that_saved_files_hold(kind, members):
    assert {name: kind[name].value for name in members} == members


def test_unsupported_error_is_a_runtime_error():
    assert issubclass(UnsupportedError, RuntimeError)


def resolved(entry_point):
    """An editable install keeps the string that it was made with, whatever pyproject.toml says by now."""
    return EntryPoint("", entry_point, "").load()


def test_the_entry_point_for_torch_names_the_strategies():
    names = {"ort", "ort_find_unused_parameters_true", "ort_spawn", "ort_notebook"}
    registries = (pl.strategies.StrategyRegistry, STRATEGY_REGISTRY)
    with mock.patch.dict(registries[0], clear=True), mock.patch.dict(registries[1], clear=True):
        resolved("ort_strategy.integrations.autoload:install")()
        assert [names - set(registry) for registry in registries] == [set(), set()]


def test_the_entry_point_for_dynamo_trains_on_ort():
    backend = resolved("ort_strategy.compiler.backend:ort")
    assert broken_arguments("gm, example_inputs, *, mode=None, options=None", backend) == []
    torch.compiler.reset()
    Pair(Net(), lambda model: torch.compile(model, backend=backend)).check()


def test_the_names_that_torch_compile_knows():
    assert {"ort", "onnxrt"} <= set(torch.compiler.list_backends(exclude_tags=()))
