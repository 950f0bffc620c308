"""Capturing the modules of a model in place, in a way that can be undone."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.utils.weak import WeakIdKeyDictionary

from ort_strategy.compiler.capture.calls import Arguments, Keywords, Tracer, inside_call, untraced
from ort_strategy.compiler.capture.modules import named_tree, uncompiled
from ort_strategy.ledger import ledger_of
from ort_strategy.options import Options

ModuleTest = Callable[[nn.Module], bool]

_SLOT = "_compiled_call_impl"
_TRACERS = WeakIdKeyDictionary()


class _Doorway:
    """What a module's `__call__` runs while its tree is captured."""

    def __init__(self, module: nn.Module, tree: "CapturedTree") -> None:
        self.module = uncompiled(module)
        self.tree = tree
        self.displaced = vars(module).get(_SLOT)

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.module._call_impl(*args, **kwargs)
        return self._enter(args, kwargs)

    @untraced
    def _enter(self, args: Arguments, kwargs: Keywords) -> Any:
        look_through = self.tree.look_through
        outermost = not inside_call.get()
        if get_eval_frame_callback() if not outermost else not (look_through and look_through(self.module)):
            return self.tree.tracer.call(self.module, args, kwargs)
        return self.module._call_impl(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # nn.Module leaves this slot out of pickles and copies, but nn.LSTM and others override that.
        return type(None), ()


class CapturedTree:
    """From now until `restore()`, the outermost call of `root` or of any module under it runs on ONNX Runtime.

    Pickles, copies and `state_dict` stay those of the plain model. Graphs and the ledger live as long as `root`, so a
    later `CapturedTree` with equal options exports nothing again. As a context manager, it restores on exit.

    Args:
        leave_out: Says which modules stay in torch with all under them, besides those that `options` exclude.
        look_through: Asked at each outermost call. If it is true, the module itself runs in Python, and the calls of
            its children count as outermost.
    """

    def __init__(
        self,
        root: nn.Module,
        options: Options,
        *,
        leave_out: ModuleTest | None = None,
        look_through: ModuleTest | None = None,
    ) -> None:
        self.root = root
        self.leave_out = leave_out
        self.look_through = look_through
        tracers: dict[Options, Tracer] = _TRACERS.setdefault(root, {})
        self.tracer = tracers.get(options) or tracers.setdefault(options, Tracer(options, ledger_of(root)))
        self._captured: dict[int, tuple[nn.Module, _Doorway]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Capture the modules that were added since the last time, and let go of those that were removed."""
        leave_out = self.leave_out
        modules = {id(module): module for _, module in named_tree(self.root) if not (leave_out and leave_out(module))}
        for key in self._captured.keys() - modules.keys():
            self._release(key)
        for key in modules.keys() - self._captured.keys():
            doorway = _Doorway(modules[key], self)
            vars(modules[key])[_SLOT] = doorway
            self._captured[key] = modules[key], doorway

    def restore(self) -> None:
        for key in list(self._captured):
            self._release(key)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function, such as a whole training step, with the tree's graphs and ledger."""
        return self.tracer.call(function, args, kwargs)

    def _release(self, key: int) -> None:
        module, doorway = self._captured.pop(key)
        if vars(module).get(_SLOT) is doorway:
            del vars(module)[_SLOT]
            if doorway.displaced is not None:
                vars(module)[_SLOT] = doorway.displaced

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()
