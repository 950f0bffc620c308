"""Accelerate and the transformers Trainer. Whole scripts go through the real launcher."""

import os
from unittest import mock

import pytest
import torch
from launching import ACCELERATE_LAUNCH, SCRIPTS, free_port, run_python
from tiny_language_models import tiny_model
from torch.nn.utils import parameters_to_vector

from ort_strategy import report

SCENARIOS = [
    "plain",
    "mixed_precision",
    "regional_compilation",
    "ort_module",
    "save_and_load_state",
    "transformers_trainer",
]


def launch(folder, processes, *flags, env=None):
    environment = {"HF_HOME": str(folder), **(env or {})}  # so that no default config of the user's is read
    output = run_python(*ACCELERATE_LAUNCH, *flags, SCRIPTS / "accelerated.py", *SCENARIOS, cwd=folder, env=environment)
    for process in range(processes):
        for scenario in SCENARIOS:
            assert f"process {process} of {processes} passed {scenario}" in output, output


@pytest.mark.slow
def test_one_process(tmp_path):
    launch(tmp_path, 1, "--cpu", "--num_processes=1", "--dynamo_backend", "onnxrt")


@pytest.mark.slow
def test_two_processes(tmp_path):
    """The launcher starts several processes only for `--multi_gpu` or under MPI. The variable keeps them on the CPU."""
    flags = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launch(tmp_path, 2, *flags, "--dynamo_backend", "onnxrt", env={"ACCELERATE_USE_CPU": "true"})


@pytest.mark.parametrize("with_lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_trainer_treats_the_model_by_its_class(with_lora, tmp_path):
    """To smooth labels, it computes the loss itself, and shifts them if the class is a causal language model's."""
    import peft
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    def changes(**backend):
        torch.manual_seed(0)
        model = tiny_model("llama", dropout=0.0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if with_lora else model
        settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "label_smoothing_factor": 0.1, **backend}
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 50, (8, 7))]
        before = parameters_to_vector(model.parameters())
        try:
            with mock.patch.dict(os.environ):
                arguments = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **settings)
                Trainer(model, arguments, train_dataset=rows).train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
        return parameters_to_vector(model.parameters()) - before, report(model).ort_calls

    (expected, _), (actual, calls) = changes(), changes(torch_compile_backend="onnxrt")
    assert (actual - expected).norm() < 1e-4 * expected.norm() and calls > 0
