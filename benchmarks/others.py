"""Other architectures, with sizes that are not round. No speed target is stated on them."""

from collections.abc import Callable

import torch
import transformers

from benchmarks.workloads import Classifier, TextModel, Workload

_CLASSES = 17
_VOCABULARY = 5003


def _images(net: torch.nn.Module) -> Workload:
    return Classifier(net), [(torch.randn(11, 3, 90, 106), torch.randint(_CLASSES, (11,)))]


def _tokens(length: int) -> torch.Tensor:
    return torch.randint(1, _VOCABULARY, (7, length))


def mobilenet() -> Workload:
    """Depthwise convolutions with batch norm."""
    config = transformers.MobileNetV2Config(depth_multiplier=0.5, num_labels=_CLASSES)
    return _images(transformers.MobileNetV2ForImageClassification(config))


def convnext() -> Workload:
    """Depthwise convolutions with layer norm."""
    config = transformers.ConvNextConfig(num_stages=3, hidden_sizes=[44, 88, 176], depths=[2] * 3, num_labels=_CLASSES)
    return _images(transformers.ConvNextForImageClassification(config))


def t5() -> Workload:
    """An encoder and a decoder, with a learnt bias in attention."""
    config = transformers.T5Config(
        vocab_size=_VOCABULARY, d_model=200, d_kv=40, d_ff=780, num_layers=2, num_heads=5, decoder_start_token_id=0
    )
    config.use_cache = False
    return TextModel(transformers.T5ForConditionalGeneration(config)), [(_tokens(101), _tokens(59))]


def qwen3() -> Workload:
    """Grouped heads, with a norm on queries and keys."""
    config = transformers.Qwen3Config(
        vocab_size=_VOCABULARY, hidden_size=216, intermediate_size=610, num_hidden_layers=3,
        num_attention_heads=6, num_key_value_heads=2, head_dim=36, use_cache=False,
    )  # fmt: skip
    ids = _tokens(117)
    return TextModel(transformers.Qwen3ForCausalLM(config)), [(ids, ids.clone())]


OTHERS: dict[str, Callable[[], Workload]] = {build.__name__: build for build in (mobilenet, convnext, t5, qwen3)}
