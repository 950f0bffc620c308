"""Starting real processes from a test. They talk to each other on loopback only."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

TESTS = Path(__file__).parent
SCRIPTS = TESTS / "integrations" / "scripts"
EXAMPLES = TESTS.parent / "examples"
ACCELERATE_LAUNCH = ("-m", "accelerate.commands.launch")
TIMEOUT = 600


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(*arguments, cwd, env=None):
    """`python *arguments`, with its output piped. Nothing that it starts outlives the block."""
    environment = {
        **{name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "PL_GLOBAL_SEED")},
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONWARNINGS": "ignore:Guards may run slower on Python 3.13.0",  # torch's advice, whatever is tested.
        **(env or {}),
    }
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process, succeeds=True):
    output, _ = process.communicate(timeout=TIMEOUT)
    assert (process.returncode == 0) == succeeds, output
    return output


def run_python(*arguments, cwd, env=None, succeeds=True):
    with started(*arguments, cwd=cwd, env=env) as process:
        return output_of(process, succeeds)


def run_script(name, *arguments, **keywords):
    return run_python(SCRIPTS / name, *arguments, **keywords)
