"""The modules that a tracer works for, and which of them stay in torch."""

import difflib
import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase
from types import FunctionType

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.diagnostics.statistics import Fallback, Statistics
from ort_strategy.dynamo.call_hooks import CallHook
from ort_strategy.dynamo.skip_rules import reconsider
from ort_strategy.torch_compat.modules import named_tree, uncompiled

ModuleTest = Callable[[nn.Module], bool]


class Model:
    """A weak view of a module tree. A plain function has an empty one."""

    def __init__(self, root: nn.Module | None, patterns: tuple[str, ...], statistics: Statistics) -> None:
        self._root = None if root is None else weakref.ref(root)
        self._patterns = patterns
        self._statistics = statistics
        self._excluded = WeakIdKeyDictionary()
        self._has_exclusions = False

    @property
    def root(self) -> nn.Module | None:
        return None if self._root is None else self._root()

    def excludes(self, target: object) -> bool:
        return self._has_exclusions and isinstance(target, nn.Module) and target in self._excluded

    def check_exclusions(self) -> None:
        """A misspelt name would silently exclude nothing."""
        names = [name for name, _ in self._named_modules()]
        for pattern in self._patterns:
            if names and not any(fnmatchcase(name, pattern) for name in names):
                close = difflib.get_close_matches(pattern, names) or names[1:9]
                raise ValueError(
                    f"exclude: {type(self.root).__name__} has no submodule {pattern!r}. "
                    f"Names are those of named_modules(), such as {', '.join(map(repr, close)) or 'none here'}."
                )

    def find_exclusions(self, leave_out: ModuleTest | None = None) -> list[nn.Module]:
        """Note the modules that the options or `leave_out` name, with all under them, and return them."""
        found: dict[int, nn.Module] = {}
        for name, module in self._named_modules() if self._patterns or leave_out else ():
            named = any(fnmatchcase(name, pattern) for pattern in self._patterns)
            if id(module) not in found and (named or (leave_out and leave_out(module))):
                found |= {id(part): part for _, part in named_tree(module)}
                if named:
                    fallback = Fallback(type(module).__name__, "excluded by the options", name, deliberate=True)
                    self._statistics.add_left_in_torch(fallback)
        for module in found.values():
            self._excluded[uncompiled(module)] = self._has_exclusions = True
        return list(found.values())

    def leave_out(self, owner: nn.Module | None, path: str, reason: str) -> None:
        """Exclude the module at a path such as `self.embedding`, if it is a part of `owner` with none of its own."""
        name = path.removeprefix("self.")
        module = dict(named_tree(owner)).get(name) if owner is not None and name != path else None
        if module is not None and not module._modules:
            self._excluded[module] = self._has_exclusions = True
            self._call_hook(module).show_to_dynamo()
            self._statistics.add_left_in_torch(Fallback(type(module).__name__, reason, name, deliberate=True))

    def keep_exclusions_out(self) -> None:
        """Make Dynamo end its graph at each excluded module, including those that were added since the last time."""
        for module in self.find_exclusions():
            self._call_hook(module).show_to_dynamo()

    def capture_parts(self) -> None:
        """Give each module that is called from Python a graph of its own. Dynamo starts none in `torch.nn`'s code."""
        if (root := self.root) is not None:
            for module in root.modules():
                self._call_hook(module)
                forward = type(module).forward
                if isinstance(forward, FunctionType) and str(forward.__module__).startswith("torch.nn."):
                    reconsider(forward)  # Any `torch.compile` that meets a layer's own frame skips it for everyone.

    @staticmethod
    def _call_hook(module: nn.Module) -> CallHook:
        call_hook = CallHook.of(module)
        call_hook.permanent |= not call_hook.trees  # A tree takes its hooks away when it is restored.
        return call_hook

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        root = self.root
        return [] if root is None else list(named_tree(root))
