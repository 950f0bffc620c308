"""Compares ONNX Runtime with eager on two ranks: `two_ranks.py SCENARIO...`. Each rank checks its own weights."""

import os
import sys

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning_kit import (
    GAN,
    MATRIX_PRODUCTS,
    Classifier,
    StepProfile,
    assert_on_ort,
    assert_same_change,
    loader,
    mlp,
    seeded,
    trainer,
    weights,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from ort_strategy import Options, ORTStrategy, UnsupportedError
from ort_strategy.callbacks import ORTCallback, ParityCheck

NODES = int(os.environ.get("GROUP_WORLD_SIZE", 1))
RANKS = {"devices": 2 // NODES, "num_nodes": NODES}


def compare(build, eager_strategy, ort_strategy, callbacks=(), read=weights, **arguments):
    eager, model, profile = seeded(build), seeded(build), StepProfile()
    start = weights(model)
    for module, strategy, extra in ((eager, eager_strategy, []), (model, ort_strategy, [*callbacks, profile])):
        torch.manual_seed(0)
        trainer(strategy, callbacks=extra, **RANKS, **arguments).fit(module, loader(32), loader())
    assert model.trainer.world_size == 2
    assert_same_change(start, read(eager), read(model))
    torch.testing.assert_close(model.trainer.callback_metrics, eager.trainer.callback_metrics)
    assert not profile.operators & MATRIX_PRODUCTS
    assert profile.exports[0] == profile.exports[-1]
    return assert_on_ort(model)


def plain():
    compare(Classifier, "ddp", "ort")
    assert torch.get_num_threads() * RANKS["devices"] <= max(os.cpu_count(), RANKS["devices"])


class WithForward(Classifier):
    def forward(self, x):
        return self.net(x)

    def logits(self, x):
        return self(x)


class CallsForwardByName(WithForward):
    def logits(self, x):
        return self.forward(x)


def accumulation_and_tiny_buckets():
    tiny = {"bucket_cap_mb": 1e-5}
    compare(CallsForwardByName, DDPStrategy(**tiny), ORTStrategy(**tiny), accumulate_grad_batches=2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([mlp(), mlp(), mlp()])

    def forward(self, x):
        return self.heads[0](x), self.heads[1](x)


class Unused(Classifier):
    """One head is never called, and each rank's loss ignores one of the others."""

    def __init__(self):
        super().__init__()
        self.net = TwoHeads()

    def logits(self, x):
        return self.net(x)[self.global_rank]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)


def unused_parameters():
    compare(Unused, "ddp_find_unused_parameters_true", "ort_find_unused_parameters_true")


def whole_step():
    compare(Classifier, "ddp", ORTStrategy(Options(capture="step")))


def manual_optimization():
    compare(GAN, "ddp_find_unused_parameters_true", ORTStrategy(find_unused_parameters=True), limit_val_batches=0)


def callbacks_under_ddp():
    compare(WithForward, "ddp", "ddp", [ORTCallback(), ParityCheck(every_n_steps=2)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(6, 6)

    def forward(self, x):
        return x + self.layers(x)


class Sharded(Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Block(), mlp(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))

    def configure_model(self):
        for part in (*self.net[:3], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    def gathered(module):
        return {name: weight.full_tensor() for name, weight in module.state_dict().items()}

    strategies = [ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) for _ in range(2)]
    compare(Sharded, *strategies, [ORTCallback()], read=gathered)


def tensor_parallelism_is_refused():
    class Split(Classifier):
        def configure_model(self):
            parallelize_module(self.net[0], self.device_mesh["tensor_parallel"], ColwiseParallel())

    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    try:
        trainer(strategy, callbacks=ORTCallback(), **RANKS).fit(Split(), loader())
    except UnsupportedError as error:
        assert "tensor parallelism: net.0.weight" in str(error)
    else:
        raise AssertionError("it was accepted")


def fabric():
    models = seeded(mlp), seeded(mlp)
    start = weights(models[0])
    for strategy, model in zip(("ddp", "ort"), models, strict=True):
        fabric = Fabric(strategy=strategy, accelerator="cpu", **RANKS)
        fabric.launch()
        wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for step, (x, y) in enumerate(fabric.setup_dataloaders(loader(32))):
            with fabric.no_backward_sync(wrapped, enabled=step % 2 == 0):
                fabric.backward(F.cross_entropy(wrapped(x), y))
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_change(start, *map(weights, models))
    assert_on_ort(models[1])


def one_rank_fails():
    class Failing(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 1):
                assert_on_ort(self)
                raise OSError("the disk of rank 1 is full")

    trainer("ort", **RANKS).fit(Failing(), loader(32))


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
        print(f"rank {torch.distributed.get_rank()} passed {scenario}\n", end="", flush=True)
