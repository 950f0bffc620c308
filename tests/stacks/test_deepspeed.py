from importlib.util import find_spec
from pathlib import Path

import pytest
from launching import free_port, run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs the extra `stacks`")]


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_zero_on_two_ranks(framework, stage, tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    environment = {"DS_ACCELERATOR": "cpu", "HF_HOME": str(tmp_path)}
    output = run_python(*launcher, Path(__file__).with_name("zero.py"), framework, stage, cwd=tmp_path, env=environment)
    assert "rank 0 passed" in output and "rank 1 passed" in output, output
