"""Training libraries with their defaults, each with the one line changed. They are in the extra `stacks`."""

import functools
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import ort_strategy
from benchmarks import worker

STEPS = 10
_WARM_UP_STEPS = 3
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Stack = Callable[[bool], tuple[nn.Module, Callable[[], object]]]
"""Given whether to use ONNX Runtime, gives a model and the function that trains it."""


def _trl(
    kind: str, on_ort: bool, rows: list[dict[str, str]], **settings: Any
) -> tuple[nn.Module, Callable[[], object]]:
    """The first four layers of a pretrained model, with LoRA. TRL's default of bfloat16 is off, as a CPU needs."""
    import datasets
    import peft
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL, num_hidden_layers=4, dtype=torch.float32)
    arguments = getattr(trl, f"{kind}Config")(
        tempfile.mkdtemp(),
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        save_strategy="no",
        disable_tqdm=True,
        **({"torch_compile_backend": "onnxrt"} if on_ort else {}),
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(_LANGUAGE_MODEL),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return trainer.model, trainer.train


def _paragraphs() -> list[str]:
    from pydoc_data.topics import topics

    words = (text.split() for text in "\n\n".join(topics.values()).split("\n\n"))
    return [" ".join(each[:40]) for each in words if len(each) >= 30][:200]


def trl_sft(on_ort: bool) -> tuple[nn.Module, Callable[[], object]]:
    return _trl("SFT", on_ort, [{"text": text} for text in _paragraphs()])


def trl_dpo(on_ort: bool) -> tuple[nn.Module, Callable[[], object]]:
    texts = _paragraphs()
    rows = [{"prompt": a[:40], "chosen": a[40:], "rejected": b[40:]} for a, b in itertools.pairwise(texts)]
    return _trl("DPO", on_ort, rows, per_device_train_batch_size=4)


def _forecaster(name: str, on_ort: bool) -> tuple[nn.Module, Callable[[], object]]:
    import lightning
    import pytorch_forecasting as forecasting
    from pytorch_forecasting.data.examples import generate_ar_data

    series = forecasting.TimeSeriesDataSet(
        generate_ar_data(seasonality=10.0, timesteps=200, n_series=20, seed=0),
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=60,
        max_prediction_length=20,
    )
    model = getattr(forecasting, name).from_dataset(series)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ort" if on_ort else "auto", max_steps=STEPS, **quiet)
    return model, lambda: trainer.fit(model, series.to_dataloader(train=True, batch_size=128))


def _loop(model: nn.Module, on_ort: bool, loss_of: Callable[[Any], Any]) -> tuple[nn.Module, Callable[[], object]]:
    model = ort_strategy.ORTModule(model) if on_ort else model
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

    return model, train


def geometric_sage(on_ort: bool) -> tuple[nn.Module, Callable[[], object]]:
    from torch_geometric.nn import GraphSAGE

    x, edges, labels = torch.randn(10_000, 128), torch.randint(10_000, (2, 100_000)), torch.randint(7, (10_000,))
    return _loop(GraphSAGE(128, 128, 3, 7), on_ort, lambda model: F.cross_entropy(model(x, edges), labels))


def monai_unet(on_ort: bool) -> tuple[nn.Module, Callable[[], object]]:
    import monai

    images, masks = monai.data.MetaTensor(torch.randn(4, 1, 96, 96)), torch.rand(4, 1, 96, 96).round()
    model, dice = monai.networks.nets.UNet(2, 1, 1, (16, 32, 64), (2, 2), num_res_units=2), monai.losses.DiceLoss()
    return _loop(model, on_ort, lambda model: dice(model(images).sigmoid(), masks))


STACKS: dict[str, Stack] = {
    "TRL, SFT": trl_sft,
    "TRL, DPO": trl_dpo,
    **{
        f"pytorch-forecasting, {name}": functools.partial(_forecaster, name)
        for name in ("NHiTS", "TemporalFusionTransformer", "DeepAR")
    },
    "torch_geometric, GraphSAGE": geometric_sage,
    "MONAI, UNet": monai_unet,
}


@dataclass(frozen=True)
class Outcome:
    speeds: list[float]
    """Eager's time over ORT's, for each step after the first few."""
    error: float
    """How far the change of the weights lies from eager's, relative to its size."""
    report: Any


def race(name: str) -> Outcome:
    """The two sides take turns, a step at a time."""
    with (
        tempfile.TemporaryDirectory() as caches,
        worker.fresh_process(Path(caches)) as eager,
        worker.fresh_process(Path(caches)) as ort,
    ):
        eager(_start, name, False)
        ort(_start, name, True)
        speeds = [eager(_step) / ort(_step) for _ in range(STEPS)][_WARM_UP_STEPS:]
        (expected, _), (actual, report) = eager(_finish), ort(_finish)
    return Outcome(speeds, float((actual - expected).norm() / expected.norm()), report)


class _Training:
    """Runs a library's own loop in a thread, which waits for its turn after each step of the optimizer."""

    def __init__(self, name: str, on_ort: bool) -> None:
        os.environ["ORT_STRATEGY_TORCH_RNG"] = "1"  # Both sides then draw the same dropout masks.
        torch.manual_seed(0)
        self.model, self._train = STACKS[name](on_ort)
        self.before = _trained_weights(self.model)
        self._turns, self._steps = threading.Semaphore(0), threading.Semaphore(0)
        self._ended = ThreadPoolExecutor(1).submit(self._run)
        self._ended.add_done_callback(lambda _: self._steps.release())

    def step(self) -> float:
        start = time.perf_counter()
        self._turns.release()
        self._steps.acquire()
        if self._ended.done():
            self._ended.result()
        return time.perf_counter() - start

    def _run(self) -> None:
        register_optimizer_step_post_hook(self._give_way)
        self._turns.acquire()
        self._train()

    def _give_way(self, *_: Any) -> None:
        self._steps.release()
        self._turns.acquire()


_training: _Training


def _start(name: str, on_ort: bool) -> None:
    global _training
    _training = _Training(name, on_ort)


def _step() -> float:
    return _training.step()


def _finish() -> tuple[torch.Tensor, Any]:
    _training.step()  # What the library does after its last step.
    return _trained_weights(_training.model) - _training.before, ort_strategy.report()


def _trained_weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])
