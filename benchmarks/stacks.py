"""Training libraries with their defaults, each with the one line changed. They are in the extra `stacks`.

litgpt is not, since it would hold the others back. Install it with `pip install --no-deps litgpt`.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import nn

import ort_strategy

STEPS = 10
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCRATCH = tempfile.TemporaryDirectory()

Training = tuple[nn.Module, Callable[[], object]]
"""A model, and the function that trains it."""


def _trainer_settings(on_ort: bool) -> dict[str, Any]:
    quiet = {"output_dir": _SCRATCH.name, "save_strategy": "no", "disable_tqdm": True}
    return {"use_cpu": True, "max_steps": STEPS, "torch_compile_backend": "onnxrt" if on_ort else None, **quiet}


def _trl(
    kind: str, on_ort: bool, rows: list[dict[str, str]], extras: dict[str, Any] | None = None, **settings: Any
) -> Training:
    """The first four layers of a pretrained model, with LoRA. TRL's default of bfloat16 is off unless asked for."""
    import datasets
    import peft
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL, num_hidden_layers=4, dtype=torch.float32)
    arguments = getattr(trl, f"{kind}Config")(**_trainer_settings(on_ort), **{"bf16": False} | settings)
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(_LANGUAGE_MODEL),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        **(extras or {}),
    )
    return trainer.model, trainer.train


def _paragraphs() -> list[str]:
    from pydoc_data.topics import topics

    words = (text.split() for text in "\n\n".join(topics.values()).split("\n\n"))
    return [" ".join(each[:40]) for each in words if len(each) >= 30][:200]


def trl_sft(on_ort: bool) -> Training:
    return _trl("SFT", on_ort, [{"text": text} for text in _paragraphs()])


def trl_sft_bfloat16(on_ort: bool) -> Training:
    return _trl("SFT", on_ort, [{"text": text} for text in _paragraphs()], bf16=True)


def trl_dpo(on_ort: bool) -> Training:
    texts = _paragraphs()
    rows = [{"prompt": a[:40], "chosen": a[40:], "rejected": b[40:]} for a, b in itertools.pairwise(texts)]
    return _trl("DPO", on_ort, rows, per_device_train_batch_size=4)


def trl_grpo(on_ort: bool) -> Training:
    def shorter(completions: list[str], **_: Any) -> list[float]:
        return [-len(text) for text in completions]

    rows = [{"prompt": text} for text in _paragraphs()]
    return _trl("GRPO", on_ort, rows, {"reward_funcs": shorter}, max_completion_length=16)


def _lightning_trainer(on_ort: bool) -> Any:
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", strategy="ort" if on_ort else "auto", max_steps=STEPS, **quiet)


def _forecaster(name: str, on_ort: bool) -> Training:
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
    return model, lambda: _lightning_trainer(on_ort).fit(model, series.to_dataloader(train=True, batch_size=128))


def _loop(model: nn.Module, on_ort: bool, loss_of: Callable[[Any], Any]) -> Training:
    model = ort_strategy.ORTModule(model) if on_ort else model
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

    return model, train


def geometric_sage(on_ort: bool) -> Training:
    from torch_geometric.nn import GraphSAGE

    x, edges, labels = torch.randn(10_000, 128), torch.randint(10_000, (2, 100_000)), torch.randint(7, (10_000,))
    return _loop(GraphSAGE(128, 128, 3, 7), on_ort, lambda model: F.cross_entropy(model(x, edges), labels))


def monai_unet(on_ort: bool) -> Training:
    import monai

    images, masks = monai.data.MetaTensor(torch.randn(4, 1, 96, 96)), torch.rand(4, 1, 96, 96).round()
    model, dice = monai.networks.nets.UNet(2, 1, 1, (16, 32, 64), (2, 2), num_res_units=2), monai.losses.DiceLoss()
    return _loop(model, on_ort, lambda model: dice(model(images).sigmoid(), masks))


def monai_lightning(on_ort: bool) -> Training:
    """A loader collates images and labels, both `MetaTensor`s, and the loss is part of the step."""
    import monai

    class Segmenter(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2, norm="batch")
            self.dice = monai.losses.DiceLoss(to_onehot_y=True, softmax=True)

        def training_step(self, batch: dict[str, Any]) -> Any:
            return self.dice(self.net(batch["image"]), batch["label"])

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    def case() -> dict[str, Any]:
        volumes = {"image": torch.randn(1, 48, 48, 48), "label": torch.rand(1, 48, 48, 48).round()}
        return {name: monai.data.MetaTensor(x, meta={"kind": name}) for name, x in volumes.items()}

    model, loader = Segmenter(), monai.data.DataLoader([case() for _ in range(2 * STEPS)], batch_size=2)
    return model, lambda: _lightning_trainer(on_ort).fit(model, loader)


def litgpt(on_ort: bool) -> Training:
    """The loop of its fine-tuning scripts, on a small Llama."""
    import litgpt

    fabric = lightning.Fabric(accelerator="cpu", strategy="ort" if on_ort else "auto")
    model = litgpt.GPT(litgpt.Config.from_name("micro-llama-300M", n_layer=4, n_embd=512, intermediate_size=1408))
    prepared, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))

    def train() -> None:
        for _ in range(STEPS):
            tokens = torch.randint(32_000, (4, int(torch.randint(96, 160, ()))))
            logits = prepared(tokens, lm_head_chunk_size=128)
            logits[-1] = logits[-1][..., :-1, :]
            fabric.backward(litgpt.utils.chunked_cross_entropy(logits, tokens[..., 1:]))
            optimizer.step()
            optimizer.zero_grad()

    return model, train


def mixtral(on_ort: bool) -> Training:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=4096, num_hidden_layers=4, use_cache=False, **sizes)
    tokens = torch.randint(config.vocab_size, (8, 128))
    return _loop(transformers.MixtralForCausalLM(config), on_ort, lambda model: model(tokens, labels=tokens).loss)


def retinanet(on_ort: bool) -> Training:
    """Each batch has images of other sizes, with other numbers of objects."""
    from torchvision.models import detection

    def target(objects: int) -> dict[str, torch.Tensor]:
        corners = 100 * torch.rand(objects, 2)
        boxes = torch.cat([corners, corners + 20 + 40 * torch.rand(objects, 2)], 1)
        return {"boxes": boxes, "labels": torch.randint(5, (objects,))}

    def loss_of(model: Any) -> Any:
        images = [torch.rand(3, *torch.randint(160, 240, (2,)).tolist()) for _ in range(2)]
        return sum(model(images, [target(objects) for objects in torch.randint(1, 8, (2,)).tolist()]).values())

    model = detection.retinanet_resnet50_fpn(weights_backbone=None, num_classes=5, min_size=160, max_size=240)
    return _loop(model, on_ort, loss_of)


def sentence_transformers(on_ort: bool) -> Training:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    rows = datasets.Dataset.from_list([{"anchor": text[:80], "positive": text[80:]} for text in _paragraphs()])
    arguments = library.SentenceTransformerTrainingArguments(**_trainer_settings(on_ort))
    loss = MultipleNegativesRankingLoss(model)
    return model, library.SentenceTransformerTrainer(model, arguments, train_dataset=rows, loss=loss).train


def diffusers_unet(on_ort: bool) -> Training:
    import diffusers

    def loss_of(model: Any) -> Any:
        noise = torch.randn(4, 3, 32, 32)
        return F.mse_loss(model(noise, torch.randint(1000, (4,))).sample, noise)

    return _loop(diffusers.UNet2DModel(32, block_out_channels=(32, 64, 64, 128), layers_per_block=1), on_ort, loss_of)


def whisper(on_ort: bool) -> Training:
    import transformers

    def loss_of(model: Any) -> Any:
        return model(torch.randn(1, 80, 3000), labels=torch.randint(50_000, (1, int(torch.randint(10, 30, ()))))).loss

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return _loop(model.train(), on_ort, loss_of)


STACKS: dict[str, Callable[[bool], Training]] = {
    "TRL, SFT": trl_sft,
    "TRL, SFT in bfloat16": trl_sft_bfloat16,
    "TRL, DPO": trl_dpo,
    "TRL, GRPO": trl_grpo,
    **{
        f"pytorch-forecasting, {name}": functools.partial(_forecaster, name)
        for name in ("NHiTS", "TemporalFusionTransformer", "DeepAR")
    },
    "torch_geometric, GraphSAGE": geometric_sage,
    "MONAI, UNet": monai_unet,
    "MONAI, 3-D UNet under Lightning": monai_lightning,
    "transformers, Mixtral": mixtral,
    "transformers, Whisper": whisper,
    "torchvision, RetinaNet": retinanet,
    "sentence-transformers": sentence_transformers,
    "diffusers, UNet": diffusers_unet,
    "litgpt": litgpt,
}
"""Each is told whether to use ONNX Runtime."""
