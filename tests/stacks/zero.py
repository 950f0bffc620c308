"""Run by torchrun on two CPU ranks: `zero.py FRAMEWORK STAGE`. It trains with DeepSpeed, with ORT and without."""

import os
import sys

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DeepSpeedPlugin
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning_kit import Classifier, assert_on_ort, assert_same_change, loader, seeded, trainer, weights
from tiny_language_models import tiny_model

from ort_strategy import report
from ort_strategy.callbacks import ORTCallback


class OnCpu(DeepSpeedStrategy):
    """DeepSpeed trains on CPUs, but Lightning insists on GPUs."""

    setup_environment = DDPStrategy.setup_environment


def lightning(stage, on_ort):
    model = seeded(Classifier)
    start, strategy = (
        weights(model),
        OnCpu(stage=stage, process_group_backend="gloo", parallel_devices=[torch.device("cpu", i) for i in range(2)]),
    )
    trainer(strategy, devices=2, callbacks=[ORTCallback({"strict": True})] * on_ort, max_epochs=2).fit(model, loader())
    return model, start


def accelerate(stage, on_ort):
    """Checkpointed layers behind frozen embeddings are what Dynamo's own settings would leave in torch."""
    PartialState(cpu=True)  # Or else it finds no GPU, and takes itself for the only rank.
    AcceleratorState._reset_state()
    plugin = DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2, gradient_clipping=1.0)
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 4
    accelerator = Accelerator(deepspeed_plugin=plugin, dynamo_backend="onnxrt" if on_ort else "no")
    model = seeded(lambda: tiny_model("llama", use_cache=False)).train()
    model.get_input_embeddings().requires_grad_(False)
    model.gradient_checkpointing_enable()
    start = weights(model)
    engine, _ = accelerator.prepare(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1))
    torch.manual_seed(accelerator.process_index)
    for length in (9, 12, 7, 10, 8, 11):
        tokens = torch.randint(2, 50, (4, length))
        accelerator.backward(engine(input_ids=tokens, labels=tokens).loss)
    return model, start


if __name__ == "__main__":
    train, stage = globals()[sys.argv[1]], int(sys.argv[2])
    (eager, start), (model, _) = train(stage, False), train(stage, True)
    assert_same_change(start, weights(eager), weights(model))
    assert_on_ort(model)
    work = report(model).arithmetic
    assert work.on_ort == work.total > 0, str(report(model))
    print(f"rank {os.environ['RANK']} passed with {report(model).exports} exports", flush=True)
