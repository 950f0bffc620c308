"""What Dynamo makes of a frame, taken apart so that it can be stored, and put together again without tracing."""

import functools
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame
from torch._dynamo.guards import SYMPY_INTERP, CheckFunctionManager, GuardBuilder
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import GlobalSource
from torch._dynamo.types import GuardedCode
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map
from torch._guards import Guard, GuardsSet, Source
from torch.utils import _device
from torch.utils._ordered_set import OrderedSet

from ort_strategy.torch_compat.private import closure_variables, function_mode_stack
from ort_strategy.torch_compat.sources import Rebasing

_GRAPH = "__compiled_fn_"


class Unstorable(Exception):
    """A conversion depends on something that another process could not check."""


@dataclass(frozen=True)
class Conversion:
    """Names that Dynamo has put among the frame's globals are replaced by some that no process has in use."""

    guards: list[Guard]
    """They have not been built."""
    key_orders: list[Source]
    layouts: dict[Source, Any]
    new_names: dict[str, str]
    modules: dict[str, ModuleType]
    namespaces: dict[str, ModuleType]
    """The globals that stand for a module's `__dict__`."""

    @classmethod
    def of(cls, output: Any) -> "Conversion":
        """Once its guards are built, and before Dynamo clears it."""
        has_subclasses = getattr(output, "torch_function_subclass_inlined", False)  # 2.13 and later.
        if output.aotautograd_guards or output.shape_env.specializations or has_subclasses:
            raise Unstorable("its inputs share memory, are specialised by hand or are subclasses")
        installed = {name: output.global_scope[name] for name in output.installed_globals if _GRAPH not in name}
        modules = {name: value for name, value in installed.items() if isinstance(value, ModuleType)}
        homes = {name: _home(value) for name, value in installed.items() if name not in modules}
        new_names = {
            name: f"__{kind}_{module.__name__.replace('.', '_dot_')}"
            for kind, named in (("module", modules), ("namespace", homes))
            for name, module in named.items()
        }
        rebasing = Rebasing({GlobalSource(old): GlobalSource(new) for old, new in new_names.items()})
        layouts = {
            rebasing[source]: {name: [x if type(x) is int else _fixed(x) for x in each] for name, each in sizes.items()}
            for source, sizes in output.input_source_to_sizes_strides.items()
        }
        return cls(
            [_unbuilt(guard, rebasing) for guard in output.guards],
            sorted((rebasing[source] for source in output.guard_on_key_order), key=lambda source: source.name),
            layouts,
            new_names,
            {new_names.get(name, name): output.global_scope[name] for name in (*output.import_sources, *modules)},
            {new_names[name]: home for name, home in homes.items()},
        )

    @property
    def globals(self) -> dict[str, Any]:
        return self.modules | {name: vars(module) for name, module in self.namespaces.items()}

    def guard(self, frame: Any) -> Any:
        """The guards, built for the values that `frame` has, or None if its tensors do not fit."""
        frame.f_globals.update(self.globals)
        state = OutputGraphGuardsState(
            local_scope=frame.f_locals,
            global_scope=frame.f_globals,
            torch_function_mode_stack=function_mode_stack(),
            guard_on_key_order=set(self.key_orders),
            input_source_to_sizes_strides=self.layouts,
            dual_level=-1,
            functorch_layers=[],
            current_device=_device.CURRENT_DEVICE,
            global_state_guard=GlobalStateGuard(),
            _guards=GuardsSet(OrderedSet(self.guards)),
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        manager = CheckFunctionManager(frame.f_code, OutputGraphCommon(state)).guard_manager
        return manager if manager.check(frame.f_locals) else None

    def install(self, code: CodeType, graph: Callable[..., Any], guards: Any, frame: Any, state: Any) -> GuardedCode:
        """`code` is Dynamo's rewriting of the frame, and `state` what it keeps for the frame's code."""
        name = f"{_GRAPH}{uuid.uuid4().hex}"
        names = (name if each.startswith(_GRAPH) else self.new_names.get(each, each) for each in code.co_names)
        code = code.replace(co_names=tuple(names))
        CleanupManager.instance[code] = [CleanupHook.create(frame.f_globals, name, torch.compiler.disable(graph))]
        orig_code_map[code] = frame.f_code
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(code)
        identifier = convert_frame.get_compile_id(state)
        return GuardedCode(code, guards, identifier, f"Torch-Compiled Region: {identifier}")


def _home(namespace: Any) -> ModuleType:
    module = sys.modules.get(str(namespace.get("__name__"))) if type(namespace) is dict else None
    if module is None or vars(module) is not namespace:
        raise Unstorable(f"its code refers to a {type(namespace).__name__} that has no name")
    return module


def _fixed(size: Any) -> int | None:
    return int(size.node.expr) if size is not None and size.node.expr.is_number else None


def _unbuilt(guard: Guard, rebasing: Rebasing) -> Guard:
    if guard.create_fn is GuardBuilder.SHAPE_ENV:
        return Guard(guard.originating_source, functools.partial(guard_sizes, conditions=guard.code_list or []))
    return rebasing.guard(guard)


def guard_sizes(builder: GuardBuilder, guard: Guard, conditions: list[str]) -> None:
    if conditions:
        builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, {**SYMPY_INTERP, **closure_variables()})
