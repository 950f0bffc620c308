"""Sends models to a Python of another platform. Torch and the references stay here, where they are quick."""

import os
import pickle
import shlex
import subprocess
import threading
from typing import Any

import node_session
import pytest


class EmulatedPython:
    def __init__(self, command: str) -> None:
        self._command = [*shlex.split(command), node_session.__file__]
        self._process: subprocess.Popen[bytes] | None = None

    def run_model(self, *request: Any) -> list[Any]:
        if self._process is None:
            # It ends when this process does, and so closes its input. Under Wine, its stderr cannot be a file.
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            self._process = subprocess.Popen(self._command, **pipes)
            threading.Thread(target=_pass_on, args=[self._process.stderr.fileno()], daemon=True).start()
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            status, self._process = self._process.wait(), None
            pytest.fail(f"the emulated Python ended with status {status}")
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer


def _pass_on(errors: int) -> None:
    while text := os.read(errors, 4096):
        os.write(2, text)
