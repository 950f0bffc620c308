"""Real processes, over gloo on loopback."""

import pytest
from launching import SCRIPTS, free_port, output_of, run_script, started

SCENARIOS = [
    "plain",
    "accumulation_and_tiny_buckets",
    "unused_parameters",
    "whole_step",
    "manual_optimization",
    "callbacks_under_ddp",
    "fabric",
    "fsdp2",
    "tensor_parallelism_is_refused",
]


def assert_passed(output, scenario):
    assert all(f"rank {rank} passed {scenario}" in output for rank in (0, 1)), output


@pytest.mark.slow
def test_two_devices(tmp_path):
    """One launch for all the scenarios, since starting the ranks is most of the cost."""
    output = run_script("two_ranks.py", *SCENARIOS, cwd=tmp_path)
    for scenario in SCENARIOS:
        assert_passed(output, scenario)


@pytest.mark.slow
def test_two_nodes_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [SCRIPTS / "two_ranks.py", "plain"]
    with (
        started(*torchrun, "--node-rank=0", *script, cwd=tmp_path) as first,
        started(*torchrun, "--node-rank=1", *script, cwd=tmp_path) as second,
    ):
        assert_passed(output_of(first) + output_of(second), "plain")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spawn", "notebook"])
def test_workers_started_by_the_trainer(kind, tmp_path):
    output = run_script("workers.py", kind, cwd=tmp_path)
    assert "rank 0 ran on ORT" in output and "rank 1 ran on ORT" in output


@pytest.mark.slow
def test_the_job_ends_with_the_error_of_a_failing_rank(tmp_path):
    output = run_script("two_ranks.py", "one_rank_fails", cwd=tmp_path, succeeds=False)
    assert "OSError: the disk of rank 1 is full" in output
