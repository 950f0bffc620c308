"""Run by `accelerate launch`: `accelerated.py SCENARIO...`. Nothing imports ort_strategy before the first step."""

import os
import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        return x + self.layer(x).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def prepare(wrap=lambda model: model, **arguments):
    AcceleratorState._reset_state()
    accelerator, model = Accelerator(**arguments), Model()
    batches = DataLoader(TensorDataset(torch.randn(16, 6), torch.randint(3, (16,))), batch_size=4)
    return accelerator, *accelerator.prepare(wrap(model), torch.optim.SGD(model.parameters(), 0.1, 0.5), batches)


def train(accelerator, model, optimizer, batches):
    for x, y in batches:
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    assert type(getattr(plain, "module", plain)) is Model
    return list(plain.parameters())


def ort_calls():
    return sys.modules["ort_strategy"].report().ort_calls if "onnxruntime" in sys.modules else 0


def compare(start, run_eager, run_ort, tolerance=1e-4):
    calls = ort_calls()
    expected = run_eager()
    assert ort_calls() == calls
    actual = run_ort()
    assert ort_calls() > calls
    start, expected, actual = map(nn.utils.parameters_to_vector, (start.parameters(), expected, actual))
    assert (actual - expected).norm() < tolerance * (expected - start).norm()


def plain():
    """The backend comes from the launcher."""
    compare(Model(), lambda: train(*prepare(dynamo_backend="no")), lambda: train(*prepare()))


def mixed_precision():
    eager, ort = {"mixed_precision": "bf16", "dynamo_backend": "no"}, {"mixed_precision": "bf16"}
    compare(Model(), lambda: train(*prepare(**eager)), lambda: train(*prepare(**ort)), tolerance=3e-2)


def regional_compilation():
    regional = TorchDynamoPlugin(use_regional_compilation=True)
    compare(Model(), lambda: train(*prepare(dynamo_backend="no")), lambda: train(*prepare(dynamo_plugin=regional)))


def ort_module():
    from ort_strategy import ORTModule

    plain = {"dynamo_backend": "no", "mixed_precision": "bf16"}
    compare(Model(), lambda: train(*prepare(**plain)), lambda: train(*prepare(ORTModule, **plain)), tolerance=3e-2)


def save_and_load_state():
    def uninterrupted():
        parts = prepare(dynamo_backend="no")
        train(*parts)
        return train(*parts)

    def resumed():
        parts = prepare()
        train(*parts)
        parts[0].save_state("state")
        parts[0].wait_for_everyone()
        parts = prepare()
        parts[0].load_state("state")
        return train(*parts)

    compare(Model(), uninterrupted, resumed)


def transformers_trainer():
    from tiny_language_models import tiny_model
    from transformers import AutoModelForMaskedLM, Trainer, TrainingArguments

    def build():
        torch.manual_seed(0)
        return tiny_model("bert")

    def fit(**backend):
        AcceleratorState._reset_state()
        settings = {"per_device_train_batch_size": 4, "max_steps": 3, "optim": "sgd", "learning_rate": 0.5}
        arguments = TrainingArguments("output", use_cpu=True, save_strategy="no", **settings, **backend)
        model = build()
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 50, (24, 7))]
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        return list(AutoModelForMaskedLM.from_pretrained("output").parameters())

    del os.environ["ACCELERATE_DYNAMO_BACKEND"]
    compare(build(), fit, lambda: fit(torch_compile_backend="onnxrt"))


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
        state = Accelerator().state
        print(f"process {state.process_index} of {state.num_processes} passed {scenario}\n", end="", flush=True)
