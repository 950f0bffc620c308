"""What Dynamo makes of a frame, taken apart so that it can be stored, and put together again without tracing."""

import functools
import uuid
from dataclasses import dataclass, replace
from types import CodeType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame
from torch._dynamo.guards import SYMPY_INTERP, CheckFunctionManager, GuardBuilder
from torch._dynamo.output_graph import GraphCompileReason, OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import GlobalSource
from torch._dynamo.types import GuardedCode
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map
from torch._guards import Guard, GuardsSet, Source
from torch.utils import _device
from torch.utils._ordered_set import OrderedSet

from ort_strategy.closures import module_of
from ort_strategy.torch_compat.private import closure_variables, function_mode_stack
from ort_strategy.torch_compat.resume_functions import Recipes, ResumeFunction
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
    resume_functions: dict[str, ResumeFunction]
    graph_break: tuple[str, Any] | None
    """Dynamo's reason, and the user's stack."""

    @classmethod
    def of(cls, output: Any, recipes: Recipes) -> "Conversion":
        """Once its guards are built or the attempt has stopped, and before Dynamo clears it."""
        has_subclasses = getattr(output, "torch_function_subclass_inlined", False)  # 2.13 and later.
        if output.aotautograd_guards or output.shape_env.specializations or has_subclasses:
            raise Unstorable("its inputs share memory, are specialised by hand or are subclasses")
        installed = {name: output.global_scope[name] for name in output.installed_globals if _GRAPH not in name}
        modules = {name: value for name, value in installed.items() if isinstance(value, ModuleType)}
        resumed = {name: found for name, value in installed.items() if (found := ResumeFunction.of(value, recipes))}
        homes = {name: _home(value) for name, value in installed.items() if name not in {*modules, *resumed}}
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
        end = output.compile_subgraph_reason if output.should_exit else None
        return cls(
            [_unbuilt(guard, rebasing, output) for guard in output.guards],
            sorted((rebasing[source] for source in output.guard_on_key_order), key=lambda source: source.name),
            layouts,
            new_names,
            {new_names.get(name, name): output.global_scope[name] for name in (*output.import_sources, *modules)},
            {new_names[name]: home for name, home in homes.items()},
            resumed,
            (end.reason, list(end.user_stack)) if end and end.graph_break else None,
        )

    @property
    def globals(self) -> dict[str, Any]:
        return self.modules | {name: vars(module) for name, module in self.namespaces.items()}

    @property
    def assumed_sizes(self) -> Any:
        """What tells it from another whose guards find the same facts."""
        built = (guard.create_fn for guard in self.guards if isinstance(guard.create_fn, functools.partial))
        return list(self.layouts.values()), [each.keywords for each in built if each.func is guard_sizes]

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

    def fits_tensors(self, frame: Any) -> bool:
        """Whether the guards on sizes hold, and those on tensors other than the modules' own."""
        kept = [
            guard
            for guard in self.guards
            if guard.create_fn_name() in ("TENSOR_MATCH", guard_sizes.__name__)
            and not guard.source.is_unspecialized_nn_module()
        ]
        return replace(self, guards=kept).guard(frame) is not None

    def install(self, code: CodeType, graph: Any, guards: Any, frame: Any, state: Any) -> GuardedCode:
        """`code` is Dynamo's rewriting of the frame, and `state` what it keeps for the frame's code."""
        suffix, added = uuid.uuid4().hex, dict[str, Any]()
        for name in code.co_names:
            if name.startswith(_GRAPH):
                added[name] = torch.compiler.disable(graph)
            elif name in self.resume_functions:
                added[name] = self.resume_functions[name].make(frame, name)
        new_names = self.new_names | {name: f"{name}_{suffix}" for name in added}
        code = code.replace(co_names=tuple(new_names.get(name, name) for name in code.co_names))
        CleanupManager.instance[code] = [CleanupHook.create(frame.f_globals, new_names[x], added[x]) for x in added]
        if self.graph_break:
            GraphCompileReason(*self.graph_break)  # It puts itself on Dynamo's list.
        orig_code_map[code] = frame.f_code
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(code)
        identifier = convert_frame.get_compile_id(state)
        return GuardedCode(code, guards, identifier, f"Torch-Compiled Region: {identifier}")


def _home(namespace: Any) -> ModuleType:
    if (module := module_of(namespace)) is None:
        raise Unstorable(f"its code refers to a {type(namespace).__name__} that has no name")
    return module


def _fixed(size: Any) -> int | None:
    return int(size.node.expr) if size is not None and size.node.expr.is_number else None


def _unbuilt(guard: Guard, rebasing: Rebasing, output: Any) -> Guard:
    if guard.create_fn is not GuardBuilder.SHAPE_ENV:
        return rebasing.guard(guard)
    conditions = guard.code_list or _size_conditions(output)
    return Guard(guard.originating_source, functools.partial(guard_sizes, conditions=conditions))


def _size_conditions(output: Any) -> list[str]:
    """Dynamo never builds the guards of an attempt that has stopped."""
    tracked = output.tracked_fakes
    fakes, sources = [x.fake for x in tracked], [x.source for x in tracked]
    contexts = [x.symbolic_context for x in tracked]
    return list(output.shape_env.produce_guards(fakes, sources, input_contexts=contexts, ignore_static=True))


def guard_sizes(builder: GuardBuilder, guard: Guard, conditions: list[str]) -> None:
    if conditions:
        builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, {**SYMPY_INTERP, **closure_variables()})
