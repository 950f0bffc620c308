"""One training step of many kinds of model gives eager's loss and gradients, and runs on ONNX Runtime."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from capture_kit import Pair, products_in_torch
from torch import nn

WORDS, CLASSES, BATCH = 53, 5, 3
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = TOKENS | LAYERS
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 24)]
}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
IMAGE = {"num_labels": CLASSES, "image_size": 32}
STAGES = IMAGE | {"hidden_sizes": [8, 16], "depths": [1, 1]}


def tokens(length=7):
    ids = torch.randint(3, WORDS, (BATCH, length))
    mask = torch.arange(length) < torch.tensor([[length], [4], [6]])
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def classified(name, *shape):
    return lambda: {name: torch.randn(BATCH, *shape), "labels": torch.randint(CLASSES, (BATCH,))}


def transcribed(name, *shape):
    return lambda: {name: torch.randn(BATCH, *shape), "labels": torch.randint(3, WORDS, (BATCH, 4))}


def segmented():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "labels": torch.randint(CLASSES, (BATCH, 32, 32))}


def captioned():
    return {"input_ids": tokens()["input_ids"], "pixel_values": torch.randn(BATCH, 3, 32, 32), "return_loss": True}


images = classified("pixel_values", 3, 32, 32)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=4, bias=False),
            nn.InstanceNorm2d(16, affine=True),
            nn.PReLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(16, 8, 2, stride=2, groups=2),
        )
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, pixel_values, labels):
        skip = self.down(pixel_values)
        return {"loss": F.cross_entropy(self.head(torch.cat([skip, self.middle(skip)], 1)), labels)}


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8, padding_idx=0), nn.Linear(12, WORDS)
        self.layer = layer(8, 6, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": F.cross_entropy(self.head(self.layer(self.embedding(input_ids))[0]).mT, labels)}


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.body = nn.Transformer(16, 2, 1, 1, 24, dropout=0.0, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        x, causal = self.embedding(input_ids), nn.Transformer.generate_square_subsequent_mask(input_ids.shape[1])
        y = self.body(x, x, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=attention_mask == 0)
        return {"loss": F.cross_entropy((y @ self.embedding.weight.T).flatten(0, 1), labels.flatten())}


def hub(name, batch, **settings):
    """A model of transformers. Dropout is off, since its masks are not eager's."""

    def build():
        model = getattr(tf, name)
        config = model.config_class(**settings)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return model(config)

    return build, batch


CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), "num_conv_pos_embeddings": 4}
CONVOLUTIONS |= {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2}
SEGFORMER = {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8}
ARCHITECTURES = {
    "roberta": hub("RobertaForMaskedLM", tokens, **TEXT),
    "albert": hub("AlbertForMaskedLM", tokens, **TEXT, embedding_size=8),
    "deberta": hub(
        "DebertaV2ForMaskedLM", tokens, **TEXT, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": hub("ModernBertForMaskedLM", tokens, **TEXT, cls_token_id=1, sep_token_id=2),
    "gpt_neox": hub("GPTNeoXForCausalLM", tokens, **TEXT),
    "opt": hub("OPTForCausalLM", tokens, **TEXT, ffn_dim=24),
    "bloom": hub("BloomForCausalLM", tokens, **TOKENS, hidden_size=16, n_layer=1, n_head=2),
    "qwen3": hub("Qwen3ForCausalLM", tokens, **DECODER),
    "gemma2": hub("Gemma2ForCausalLM", tokens, **DECODER, sliding_window=4),
    "mixtral": hub("MixtralForCausalLM", tokens, **DECODER, num_local_experts=4, output_router_logits=True),
    "mamba": hub("MambaForCausalLM", tokens, **TOKENS, hidden_size=16, num_hidden_layers=1, state_size=4),
    "t5": hub(
        "T5ForConditionalGeneration",
        tokens,
        **TOKENS,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": hub("BartForConditionalGeneration", tokens, **SEQ2SEQ),
    "transformer": (TorchTransformer, tokens),
    "lstm": (lambda: Recurrent(nn.LSTM), tokens),
    "gru": (lambda: Recurrent(nn.GRU), tokens),
    "vit": hub("ViTForImageClassification", images, **IMAGE, **LAYERS, patch_size=8),
    "swin": hub("SwinForImageClassification", images, **IMAGE, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
    "convnext": hub("ConvNextForImageClassification", images, **STAGES, num_stages=2, layer_scale_init_value=0.5),
    "resnet": hub("ResNetForImageClassification", images, **STAGES, embedding_size=8, layer_type="basic"),
    "segformer": hub("SegformerForSemanticSegmentation", segmented, **STAGES, **SEGFORMER),
    "unet": (UNet, segmented),
    "clip": hub("CLIPModel", captioned, text_config=TEXT, vision_config=LAYERS | {"image_size": 32, "patch_size": 8}),
    "wav2vec2": hub("Wav2Vec2ForCTC", transcribed("input_values", 200), **TEXT, **CONVOLUTIONS),
    "whisper": hub(
        "WhisperForConditionalGeneration",
        transcribed("input_features", 6, 20),
        **SEQ2SEQ,
        num_mel_bins=6,
        max_source_positions=10,
    ),
    "ast": hub(
        "ASTForAudioClassification",
        classified("input_values", 36, 26),
        **LAYERS,
        num_labels=CLASSES,
        max_length=36,
        num_mel_bins=26,
    ),
}
BY_DEFAULT = random.Random(0).sample(list(ARCHITECTURES), 2)


def train_step(model, batch):
    torch.manual_seed(1)
    np.random.seed(1)
    model.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(actual, expected):
    """Each against its own size. Some, like that of a key's bias, are nothing but the rounding of larger ones."""
    noise = 1e-6 * max(gradient.abs().max().item() for gradient in expected.values() if gradient is not None)
    for name, gradient in expected.items():
        tolerance = 0 if gradient is None else 1e-4 * gradient.abs().max().item() + noise
        torch.testing.assert_close(actual[name], gradient, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in BY_DEFAULT else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_one_training_step(name):
    torch.manual_seed(0)
    build, make_batch = ARCHITECTURES[name]
    pair, batch = Pair(build().train()), make_batch()
    expected_loss, expected = train_step(pair.eager, batch)
    loss, gradients = train_step(pair.ort, batch)

    torch.testing.assert_close(loss, expected_loss)
    assert_same_gradients(gradients, expected)
    torch.testing.assert_close(dict(pair.model.named_buffers()), dict(pair.eager.named_buffers()))

    report = pair.report
    on_purpose = sum(fallback.deliberate for fallback in report.fallbacks)
    assert report.ort_calls >= 2
    assert report.ort_nodes >= 0.95 * (report.ort_nodes + report.torch_nodes - on_purpose), report
    # Mixtral's experts are an operator of transformers' own.
    assert all(fallback.deliberate or "grouped_mm" in fallback.op for fallback in report.fallbacks), report
    if not report.fallbacks:  # Code that was never captured is in no count.
        assert products_in_torch(lambda: train_step(pair.ort, batch)) == 0
