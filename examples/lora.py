"""Fine-tune DistilGPT-2 with LoRA on ONNX Runtime, and sample from it during validation.

    python examples/lora.py [TEXT_FILE]

With no file, the text is Python's own language reference.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import ort_strategy

BATCH_SIZE = 4
BLOCK_LENGTH = 64
PROMPT_LENGTH = 8
VALIDATION_BLOCKS = 16


class LoRATuner(L.LightningModule):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        base = AutoModelForCausalLM.from_pretrained(model_name)
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=base.config.model_type == "gpt2")
        self.model = get_peft_model(base, lora).train()

    def training_step(self, ids: Tensor) -> Tensor:
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, ids: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.model(input_ids=ids, labels=ids).loss, prog_bar=True)
        if batch_idx == 0:
            prompt = ids[:1, :PROMPT_LENGTH]
            sample = self.model.generate(
                input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, pad_token_id=0
            )
            self.print(f"Sample: {self.tokenizer.decode(sample[0])!r}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--strategy", default="ort")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("runs/lora"), help="folder for the adapter")
    args = parser.parse_args()

    L.seed_everything(0)
    tuner = LoRATuner(args.model)
    text = args.text.read_text(encoding="utf-8") if args.text else " ".join(topics.values())
    ids = torch.tensor(tuner.tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    if len(ids) < (needed := (VALIDATION_BLOCKS + BATCH_SIZE) * BLOCK_LENGTH):
        parser.error(f"the text has {len(ids)} tokens, and needs {needed}")
    blocks = ids.unfold(0, BLOCK_LENGTH, BLOCK_LENGTH)
    blocks = blocks[torch.randperm(len(blocks))]
    validation = DataLoader(blocks[:VALIDATION_BLOCKS], BATCH_SIZE)
    train = DataLoader(blocks[VALIDATION_BLOCKS:], BATCH_SIZE, shuffle=True)

    trainer = L.Trainer(
        strategy=args.strategy,
        devices=1,
        max_steps=args.steps,
        val_check_interval=args.steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        logger=False,
    )
    before = trainer.validate(tuner, validation, verbose=False)[0]["val_loss"]
    trainer.fit(tuner, train, validation)
    tuner.model.save_pretrained(args.output)

    print(f"Validation loss: {before:.4f} before, {trainer.callback_metrics['val_loss']:.4f} after")
    print(f"Adapter: {args.output}")
    print(ort_strategy.report(tuner))


if __name__ == "__main__":
    main()
