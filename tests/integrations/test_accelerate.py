"""Accelerate and the transformers Trainer, through the real launcher."""

import pytest
from launching import ACCELERATE_LAUNCH, SCRIPTS, free_port, run_python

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
