"""Published architectures at their real sizes, with random weights, and the CPU's smallest workloads."""

from collections.abc import Callable

import torch
import transformers

from benchmarks import workloads
from benchmarks.workloads import IGNORED, Batch, Classifier, TextModel, Workload


def _images(count: int) -> list[Batch]:
    return [(torch.randn(count, 3, 224, 224), torch.randint(1000, (count,)))]


def _language_model(net: transformers.PreTrainedModel, rows: int, length: int) -> Workload:
    ids = torch.randint(net.config.vocab_size, (rows, length))
    return TextModel(net), [(ids, ids.clone())]


def bert_base() -> Workload:
    """Masked-language training on 16 x 512 tokens, 15% of them labelled."""
    model, [(ids, labels)] = _language_model(transformers.BertForMaskedLM(transformers.BertConfig()), 16, 512)
    return model, [(ids, labels.masked_fill(torch.rand(ids.shape) > 0.15, IGNORED))]


def bert_base_padded() -> Workload:
    """Classifying 32 sentences at a time, padded to the longest, which has up to 160 tokens."""
    batches: list[Batch] = []
    for _ in range(4):
        ids, mask = workloads._padded(32)
        batches.append((ids, torch.randint(2, (32,)), mask))
    return TextModel(transformers.BertForSequenceClassification(transformers.BertConfig())), batches


def vit_base() -> Workload:
    return Classifier(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))), _images(64)


def gpt2_124m() -> Workload:
    return _language_model(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), 8, 1024)


def llama_1b() -> Workload:
    """The sizes of Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return _language_model(transformers.LlamaForCausalLM(config), 4, 1024)


def resnet_50() -> Workload:
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return Classifier(net), _images(128)


LARGE = [llama_1b, bert_base, bert_base_padded, vit_base, resnet_50, gpt2_124m]
SMALL = [workloads.mlp, workloads.llama]
"""Their kernels take less time than launching them does."""
WORKLOADS: dict[str, Callable[[], Workload]] = {build.__name__: build for build in [*LARGE, *SMALL]}
