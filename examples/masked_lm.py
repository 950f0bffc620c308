"""Fine-tune DistilBERT as a masked language model on ONNX Runtime.

    python examples/masked_lm.py [TEXT_FILE]

Paragraphs are separated by blank lines. With no file, the text is Python's own language reference.
The only line that differs from plain Lightning is `strategy=`; `--compare` also times the steps without it.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import ort_strategy

MIN_WORDS = 8
MAX_VALIDATION_PASSAGES = 64
WARM_UP_STEPS = 3  # These export the model, and allocate the memory that later steps reuse.
MAX_COMPARED_STEPS = 20


class MaskedLM(L.LightningModule):
    def __init__(self, model_name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForMaskedLM.from_pretrained(model_name).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("val_loss", self.model(**batch).loss, prog_bar=True, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate, fused=True)


class Stopwatch(L.Callback):
    """Times whole steps: forward, backward and the optimizer."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.start = self.now()

    def on_train_batch_end(self, *_: object) -> None:
        self.seconds.append(self.now() - self.start)

    @staticmethod
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def read_passages(path: Path | None, max_words: int) -> list[str]:
    """The distinct paragraphs of the text, with long ones cut into pieces."""
    text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    paragraphs = [paragraph.split() for paragraph in re.split(r"\n\s*\n", text)]
    pieces = [words[start : start + max_words] for words in paragraphs for start in range(0, len(words), max_words)]
    return list(dict.fromkeys(" ".join(words) for words in pieces if len(words) >= MIN_WORDS))


def make_loaders(args: argparse.Namespace) -> tuple[DataLoader, DataLoader]:
    passages = read_passages(args.text, max_words=max(MIN_WORDS, args.max_length * 3 // 4))
    if len(passages) < 2:
        raise SystemExit(f"{args.text} needs at least two paragraphs of {MIN_WORDS} words or more.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = [tokenizer(passage, truncation=True, max_length=args.max_length) for passage in passages]
    held_out = min(MAX_VALIDATION_PASSAGES, max(1, len(rows) // 10))
    train, validation = random_split(rows, [len(rows) - held_out, held_out])
    mask_and_pad = DataCollatorForLanguageModeling(tokenizer)  # pads to the longest passage of each batch

    def collate(rows: list[dict]) -> dict[str, torch.Tensor]:
        while True:  # A batch with nothing masked has no loss.
            batch = dict(mask_and_pad(rows))
            if (batch["labels"] != -100).any():
                return batch

    # Validation is masked once, so that the losses before and after training compare.
    validation_batches = list(DataLoader(validation, args.batch_size, collate_fn=collate))
    order = torch.Generator().manual_seed(0)  # Its own, so that the timed runs get the same passages in each step.
    train_batches = DataLoader(train, args.batch_size, shuffle=True, collate_fn=collate, generator=order)
    return train_batches, DataLoader(validation_batches, None)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a Hub name or a folder")
    parser.add_argument("--strategy", default="ort")
    parser.add_argument("--compare", action="store_true", help="repeat the first steps in eager, and print both speeds")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, default=Path("runs/masked_lm"), help="folder for the checkpoint")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.compare and args.steps <= WARM_UP_STEPS:
        parser.error(f"--compare needs more than {WARM_UP_STEPS} steps")
    return args


def fine_tune(args: argparse.Namespace) -> list[float]:
    """Gives the seconds of each step."""
    L.seed_everything(0)
    train, validation = make_loaders(args)
    model = MaskedLM(args.model, args.learning_rate)
    checkpoint = ModelCheckpoint(args.output, "model", save_weights_only=True, enable_version_counter=False)
    stopwatch = Stopwatch()
    trainer = L.Trainer(
        strategy=args.strategy,
        devices=1,
        max_steps=args.steps,
        val_check_interval=args.steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[stopwatch, checkpoint],
        logger=False,
    )

    before = trainer.validate(model, validation, verbose=False)[0]["val_loss"]
    trainer.fit(model, train, validation)

    print(f"Validation loss: {before:.4f} before, {trainer.callback_metrics['val_loss']:.4f} after")
    print(f"Checkpoint: {checkpoint.best_model_path}")
    print(ort_strategy.report(model))
    return stopwatch.seconds


def time_eager(args: argparse.Namespace) -> list[float]:
    L.seed_everything(0)
    train, _ = make_loaders(args)
    stopwatch = Stopwatch()
    extras = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = L.Trainer(devices=1, max_steps=min(args.steps, MAX_COMPARED_STEPS), callbacks=[stopwatch], **extras)
    trainer.fit(MaskedLM(args.model, args.learning_rate), train)
    return stopwatch.seconds


def print_speeds(eager: list[float], strategy: str, seconds: list[float]) -> None:
    """Batches differ in length, so both means are over the same steps."""
    steady = slice(WARM_UP_STEPS, len(eager))
    print(f"\n{'':8}{f'first {WARM_UP_STEPS} steps':>15}{'each later step':>18}{'speed':>9}")
    for name, each in [("eager", eager), (strategy, seconds)]:
        start, step = sum(each[:WARM_UP_STEPS]), fmean(each[steady])
        print(f"{name:8}{start:>13.1f} s{step * 1e3:>15.1f} ms{fmean(eager[steady]) / step:>8.2f}x")


def main() -> None:
    args = parse_args()
    seconds = fine_tune(args)
    if args.compare:
        print("\nTiming the same steps in eager PyTorch...")
        print_speeds(time_eager(args), args.strategy, seconds)


if __name__ == "__main__":
    main()
