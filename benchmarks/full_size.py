"""Published architectures at their real sizes, with random weights. The whole-step targets are stated on these."""

import itertools
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import IGNORED, Batch, Classifier, TextModel, Workload

_CLASSES = 100


class Adapted(nn.Module):
    """A frozen linear layer with a low-rank adapter."""

    def __init__(self, frozen: nn.Linear, rank: int = 16, scale: int = 2) -> None:
        super().__init__()
        self.frozen, self.scale = frozen, scale
        sides = itertools.pairwise([frozen.in_features, rank, frozen.out_features])
        self.adapter = nn.Sequential(*(nn.Linear(*each, bias=False) for each in sides))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.scale * self.adapter(x)


class Level(nn.Module):
    """A U-Net from one resolution down, with two convolutions on either side of the next."""

    def __init__(self, inputs: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.encode, self.below = _two_convolutions(inputs, width), None
        if deeper:
            upsample = nn.ConvTranspose2d(deeper[0], width, 2, stride=2)
            self.below = nn.Sequential(nn.MaxPool2d(2), Level(width, *deeper), upsample)
            self.decode = _two_convolutions(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return x if self.below is None else self.decode(torch.cat([self.below(x), x], 1))


class LastState(nn.Module):
    """Two LSTM layers and a GRU, of which the last position is classified."""

    def __init__(self, inputs: int, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.LSTM(inputs, width, 2, batch_first=True), nn.GRU(width, width, batch_first=True)]
        )
        self.classify = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x, _ = layer(x)
        return self.classify(x[:, -1])


def _two_convolutions(inputs: int, width: int) -> nn.Module:
    stages = [(nn.Conv2d(each, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for each in (inputs, width)]
    return nn.Sequential(*itertools.chain(*stages))


def _sentences(count: int, median: int, longest: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. The lengths are log-normal, and the batch is padded to the longest."""
    lengths = (torch.empty(count, 1).log_normal_(0, 0.5) * median).clamp(8, longest).long()
    mask = (lengths > torch.arange(int(lengths.max()))).long()
    return mask * torch.randint(1, vocabulary, mask.shape), mask


def _photos(net: nn.Module) -> Workload:
    return Classifier(net), [(torch.randn(8, 3, 224, 224), torch.randint(_CLASSES, (8,)))]


def bert_base() -> Workload:
    """Classifying 16 padded sentences."""
    config = transformers.BertConfig()
    model, batches = TextModel(transformers.BertForSequenceClassification(config)), list[Batch]()
    for _ in range(2):
        ids, mask = _sentences(16, 32, 128, config.vocab_size)
        batches.append((ids, torch.randint(config.num_labels, (len(ids),)), mask))
    return model, batches


def gpt2_small() -> Workload:
    """2 x 256 tokens, with no padding."""
    config = transformers.GPT2Config(use_cache=False)
    ids = torch.randint(config.vocab_size, (2, 256))
    return TextModel(transformers.GPT2LMHeadModel(config)), [(ids, ids.clone())]


def smollm_lora() -> Workload:
    """The sizes of SmolLM 135M, frozen, with adapters on attention. The second half of each of 4 texts is labelled."""
    config = transformers.LlamaConfig(
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
        use_cache=False,
    )
    net, batches = transformers.LlamaForCausalLM(config).requires_grad_(False), list[Batch]()
    for layer, name in itertools.product(net.model.layers, "qkvo"):
        layer.self_attn.add_module(f"{name}_proj", Adapted(layer.self_attn.get_submodule(f"{name}_proj")))
    for _ in range(2):
        ids, mask = _sentences(4, 96, 256, config.vocab_size)
        is_prompt = torch.arange(ids.shape[1]) < mask.sum(1, keepdim=True) // 2
        batches.append((ids, ids.masked_fill(is_prompt | (mask == 0), IGNORED), mask))
    return TextModel(net), batches


def resnet50() -> Workload:
    return _photos(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=_CLASSES)))


def vit_small() -> Workload:
    config = transformers.ViTConfig(num_labels=_CLASSES, hidden_size=384, intermediate_size=1536, num_attention_heads=6)
    return _photos(transformers.ViTForImageClassification(config))


def unet() -> Workload:
    """Segmenting 4 images of 128 x 128 into 4 classes."""
    net = nn.Sequential(Level(3, 32, 64, 128, 256), nn.Conv2d(32, 4, 1))
    return Classifier(net), [(torch.randn(4, 3, 128, 128), torch.randint(4, (4, 128, 128)))]


def recurrent() -> Workload:
    model = Classifier(LastState(32, 256, 10))
    return model, [(torch.randn(32, steps, 32), torch.randint(10, (32,))) for steps in (96, 80)]


FULL_SIZE: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (bert_base, gpt2_small, smollm_lora, resnet50, vit_small, unet, recurrent)
}
