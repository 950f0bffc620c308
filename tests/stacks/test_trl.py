"""TRL's own trainer with its defaults, on a tiny model that is given to it in each of the ways."""

import pytest
import torch
from accelerate.state import AcceleratorState
from capture_kit import products_in_torch
from lightning_kit import assert_same_change, seeded, weights
from tiny_language_models import tiny_model

from ort_strategy import ORTModule, report

pytestmark = pytest.mark.slow
trl = pytest.importorskip("trl", reason="needs the extra `stacks`")


def fit(folder, way, lora):
    import datasets
    import peft
    import tokenizers
    import transformers

    AcceleratorState._reset_state(reset_partial_state=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(50)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    model, adapters = seeded(lambda: tiny_model("llama")), peft.LoraConfig(task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters) if lora == "given" else model
    rows = [{"input_ids": torch.randint(2, 50, (5 + i % 7,)).tolist()} for i in range(32)]
    settings = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.5, "max_steps": 4, "save_steps": 2}
    trainer = trl.SFTTrainer(
        ORTModule(model) if way == "wrapped" else model,
        trl.SFTConfig(folder, torch_compile_backend="onnxrt" if way == "flag" else None, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapters if lora == "by the trainer" else None,
    )
    start = weights(trainer.model)
    trainer.train()
    trainer.save_model()
    return trainer.model, start


@pytest.mark.parametrize("lora", [None, "given", "by the trainer"])
@pytest.mark.parametrize("way", ["flag", "wrapped"])
def test_sft(way, lora, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    eager, start = fit(tmp_path / "eager", "plain", lora)
    model, _ = fit(tmp_path / "ort", way, lora)
    assert_same_change(start, weights(eager), weights(model))
    found = report(model)
    assert found.arithmetic.on_ort >= 0.9 * found.arithmetic.total > 0 and found.exports <= 2, str(found)
    assert found.graphs[0].region.endswith("ForCausalLM") and not found.graph_breaks
    tokens = torch.randint(2, 50, (4, 9))
    steps = [
        products_in_torch(lambda: model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss.backward())
        for _ in range(2)
    ]
    assert steps[1] == 0  # The first shows tracing too.
    expected, actual = (load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("eager", "ort"))
    torch.testing.assert_close(actual, expected)
