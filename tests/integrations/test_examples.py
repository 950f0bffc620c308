"""Each example, against the same example in eager."""

import re
import runpy
import sys
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers
from launching import ACCELERATE_LAUNCH, EXAMPLES, run_python
from tiny_language_models import VOCABULARY, tiny_model

from ort_strategy import report


@pytest.fixture
def run_both(tmp_path, monkeypatch, capsys):
    """Runs an example in eager and then on ORT, and gives the figures of its `Validation ...` line for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone

    def run(name, *arguments):
        figures = []
        for strategy in ("auto", "ort"):
            calls = report().ort_calls
            monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--strategy", strategy])
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
            output = capsys.readouterr().out
            assert (report().ort_calls > calls) == ("ORT nodes" in output) == (strategy == "ort")
            figures.append(validation_figures(output))
        return figures

    return run


def validation_figures(output):
    [line] = re.findall(r"Validation (?:loss|accuracy): .*", output)
    return [float(figure) for figure in re.findall(r"\d+\.\d+", line)]


def save_pretrained(family, folder):
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    learner = tokenizers.trainers.WordLevelTrainer(vocab_size=VOCABULARY, special_tokens=list(special.values()))
    words.train_from_iterator(topics.values(), learner)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    torch.manual_seed(0)
    tiny_model(family).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_masked_lm(run_both, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(topics["assignment"], encoding="utf-8")
    model = save_pretrained("bert", tmp_path / "model")
    eager, ort = run_both("masked_lm.py", text, "--model", model, "--steps", 12, "--learning-rate", 1e-2)
    assert ort == pytest.approx(eager, rel=1e-3) and ort[1] < ort[0]
    checkpoint = torch.load(tmp_path / "runs" / "masked_lm" / "model.ckpt")
    assert checkpoint["state_dict"].keys() == {f"model.{name}" for name in tiny_model("bert").state_dict()}


def test_masked_lm_prints_its_speed_beside_eagers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    model = save_pretrained("bert", tmp_path / "model")
    monkeypatch.setattr(sys, "argv", ["masked_lm.py", "--model", str(model), "--steps", "7", "--compare"])
    runpy.run_path(str(EXAMPLES / "masked_lm.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "ORT nodes" in output
    rows = re.findall(r"^(eager|ort) .* s +([\d.]+) ms +([\d.]+)x$", output, re.MULTILINE)
    (first, eager_step, one), (second, ort_step, speed) = rows
    assert (first, second, one) == ("eager", "ort", "1.00")
    assert float(speed) == pytest.approx(float(eager_step) / float(ort_step), rel=0.1, abs=0.01)


@pytest.mark.slow
def test_lora(run_both, tmp_path):
    eager, ort = run_both("lora.py", "--model", save_pretrained("gpt2", tmp_path / "model"), "--steps", 10)
    assert ort[0] - ort[1] == pytest.approx(eager[0] - eager[1], rel=0.02) and ort[1] < ort[0]
    assert (tmp_path / "runs" / "lora" / "adapter_model.safetensors").is_file()


@pytest.mark.slow
def test_digits(run_both, tmp_path):
    eager, ort = run_both("digits.py", "--epochs", 2)
    assert ort == pytest.approx(eager, abs=0.01) and ort[0] > 0.9
    assert (tmp_path / "runs" / "digits" / "digits.onnx").is_file()


@pytest.mark.slow
def test_accelerate_loop(tmp_path, monkeypatch, capsys):
    script, config = [EXAMPLES / "accelerate_loop.py", "--epochs", "3"], EXAMPLES / "accelerate_config.yaml"
    output = run_python(*ACCELERATE_LAUNCH, "--config_file", config, *script, cwd=tmp_path)
    assert re.search(r"session runs: [1-9]", output)

    monkeypatch.setattr(sys, "argv", list(map(str, script)))
    runpy.run_path(str(script[0]), run_name="__main__")
    eager, ort = validation_figures(capsys.readouterr().out), validation_figures(output)
    assert ort == pytest.approx(eager, abs=0.01) and ort[0] > 0.5
