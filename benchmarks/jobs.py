"""Whole fine-tuning jobs with pretrained models, from `Trainer.fit` being called to its return."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks import worker
from benchmarks.contenders import EAGER, ORT, Contender

STEPS = 40
BATCH_SIZE = 8
MAX_LENGTH = 128

Job = Callable[[], tuple[Any, transformers.DataCollatorForLanguageModeling]]


def distilbert_masked_lm() -> tuple[Any, transformers.DataCollatorForLanguageModeling]:
    name = "distilbert/distilbert-base-uncased"
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(name))
    return transformers.AutoModelForMaskedLM.from_pretrained(name), collator


def distilgpt2_lora() -> tuple[Any, transformers.DataCollatorForLanguageModeling]:
    import peft

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.05)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False), lora)
    return model, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


JOBS: dict[str, Job] = {"DistilBERT, masked LM": distilbert_masked_lm, "DistilGPT-2, LoRA": distilgpt2_lora}


def fit_seconds(job: Job) -> list[float]:
    """For eager, ORT, and ORT again with the cache that it has just filled."""
    seconds = []
    with tempfile.TemporaryDirectory() as caches:
        for contender in (EAGER, ORT, ORT):
            with worker.fresh_process(Path(caches)) as process:
                seconds.append(process(_fit, job, contender))
    return seconds


def _fit(job: Job, contender: Contender) -> float:
    import lightning

    class FineTuning(lightning.LightningModule):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=5e-5, fused=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model, collator = job()
    paragraphs = dict.fromkeys(text for text in "\n\n".join(topics.values()).split("\n\n") if len(text.split()) >= 8)
    rows: Any = [collator.tokenizer(" ".join(p.split()), truncation=True, max_length=MAX_LENGTH) for p in paragraphs]
    loader = DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=collator, generator=torch.Generator().manual_seed(0))
    module = FineTuning(model.train())
    start = time.perf_counter()
    strategy = "ort" if contender == ORT else "auto"
    lightning.Trainer(accelerator="cpu", strategy=strategy, max_steps=STEPS, barebones=True).fit(module, loader)
    return time.perf_counter() - start
