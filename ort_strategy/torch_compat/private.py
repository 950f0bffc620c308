"""The private names of torch that every supported release has, by what they are for."""

# ruff: noqa: F401, I001

import sys

import torch
import torch._dynamo
from torch.autograd import forward_ad

# CPython's frame hook: switching it, and telling it which code objects to offer.
from torch._C._dynamo.eval_frame import set_code_exec_strategy, set_eval_frame
from torch._dynamo.eval_frame import _callback_from_stance as callback_from_stance
from torch._dynamo.eval_frame import always_optimize_code_objects, skip_code
from torch._dynamo.types import ConvertFrameReturn, DynamoFrameType, FrameAction, FrameExecStrategy, GuardedCode
from torch._dynamo.types import wrap_guarded_code

# Converting a frame, with settings of our own.
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, exc, graph_break, pgo, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.utils import _get_error_on_graph_break as get_error_on_graph_break
from torch._dynamo.utils import _set_error_on_graph_break as set_error_on_graph_break

# Learning which frame is being converted, why, and where it breaks.
from torch._dynamo.callback import CallbackArgs, callback_handler
from torch._dynamo.guards import get_guard_fail_reason_helper
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context, graph_break_reasons
from torch._guards import CompileContext

# Changing a graph's guards.
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.guards import _get_closure_vars as closure_variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._guards import Guard, GuardSource, Source

# Finding the graphs that are kept on a code object, and discarding them.
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entry_list
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import CacheEntry

# Tracing the joint graph, and wrapping it in what makes it impure again.
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper, post_compile
from torch._functorch._aot_autograd.schemas import AOTConfig, TensorAlias, ViewAndMutationMeta

# Reading a traced graph.
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

# What tracing assumes of sizes and numbers, which a cached graph must repeat.
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo

# The fields of a code object, in the order of its constructor.
from torch._dynamo.bytecode_transformation import get_code_keys

# The settings and definitions that go into the cache key.
from torch._C import _VariableFunctions as VariableFunctions
from torch._C._dynamo.guards import GlobalStateGuard
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.fx.experimental import _config as shape_config
from torch.library import _impls as kernels_from_python
from torch.overrides import _get_current_function_mode_stack as function_mode_stack

# The modes under which a call stays in torch.
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

# Running as a node of autograd.
from torch._C import DisableTorchFunctionSubclass
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _current_graph_task_id as current_graph_task_id
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C._autograd import _get_current_graph_task_keep_graph as keeps_graph
from torch._C._autograd import _get_sequence_nr as next_sequence_number
from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensors_hooks
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._functorch.utils import unwrap_dead_wrappers

# Working on many tensors at once.
from torch import _foreach_copy_ as foreach_copy_
from torch import _foreach_mul as foreach_mul
from torch.utils import _pytree as pytree

# The public function ends in this one, once it has made sure in Python that it was given a capsule.
from_capsule = getattr(torch._C, "_from_dlpack", torch.from_dlpack)

execution_engine = torch.autograd.Variable._execution_engine

IS_BEFORE_2_13 = torch.__version__ < "2.13.0.dev0"

CHECKPOINT_CONTEXT = "_checkpoint_context_fn"
"""Where the graph of a checkpointed function has its `context_fn`, in its `meta`."""

TORCH_EXTENSION = "torch_cpu.dll" if sys.platform == "win32" else str(torch._C.__file__)
"""The library through which torch's C interface and its OpenMP are found. Windows searches no dependencies."""


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def attention_settings() -> list[object]:
    """Which kernels `scaled_dot_product_attention` may choose, and in what order."""
    return [getattr(torch._C, name)() for name in dir(torch._C) if name.startswith("_get_") and "_sdp_" in name]


def is_batched(gradient: torch.Tensor) -> bool:
    """By `is_grads_batched`, or by `torch.vmap` around `autograd.grad`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or torch._C._functorch.is_batchedtensor(gradient)
