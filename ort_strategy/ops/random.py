"""Random masks as a pure function of a seed, which is a value of the graph and comes from torch's generator."""

from collections.abc import Sequence

import torch

from ort_strategy.ir import Prim, Size
from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Tensor
from ort_strategy.torch_compat.operators import register_fake

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define("seed() -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define("dropout_mask(Tensor seed, SymInt[] shape, float p) -> Tensor")

SEED = torch.ops.ort_strategy.seed.default
DROPOUT_MASK = torch.ops.ort_strategy.dropout_mask.default


def _seed() -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu").random_()


def _mask_in_torch(seed: torch.Tensor, shape: Sequence[int], p: float) -> torch.Tensor:
    raise RuntimeError("only a fused kernel can draw this dropout mask: set Options(torch_rng=True)")


_library.impl("seed", _seed, "CompositeExplicitAutograd")
_library.impl("dropout_mask", _mask_in_torch, "CompositeExplicitAutograd")
register_fake(SEED, _library)(lambda: torch.empty((), dtype=torch.int64, device="cpu"))
register_fake(DROPOUT_MASK, _library)(lambda seed, shape, p: seed.new_empty(shape, dtype=torch.bool))


@built_in(DROPOUT_MASK)
def dropout_mask(g: Builder, seed: Tensor, shape: Sequence[Size], p: float) -> Tensor:
    return g.primitive(Prim.DROPOUT_MASK, [seed], torch.bool, shape, p=p)
