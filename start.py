"""Runs the example or the tests, after setting up .venv/ if that has not been done for this source.

python3 start.py example [ARGUMENTS OF examples/masked_lm.py]
python3 start.py tests [ARGUMENTS OF PYTEST]
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
ENVIRONMENT = CHECKOUT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
TORCH = "torch==2.13.0"

TASKS = {
    "example": [str(CHECKOUT / "examples" / "masked_lm.py"), "--compare"],
    "tests": ["-m", "pytest", "-n", "2"],
}


def python(*arguments: str) -> None:
    """Runs the environment's Python, and ends this one if that fails."""
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", os.defpath)])
    variables = {"ORT_DISABLE_TELEMETRY": "1", **os.environ, "PATH": path}
    if status := subprocess.call([str(PROGRAMS / "python"), *arguments], env=variables):
        sys.exit(status)


def build_digest() -> str:
    """Of the files that an editable install does not follow, and of the compiler, which may come later."""
    compiler = f"{os.environ.get('CXX')} {shutil.which('c++')}".encode()
    files = [CHECKOUT / "pyproject.toml", CHECKOUT / "CMakeLists.txt", *sorted(CHECKOUT.glob("csrc/**/*.*"))]
    return hashlib.sha256(compiler + b"".join(file.read_bytes() for file in files)).hexdigest()


def set_up() -> None:
    stamp, digest = ENVIRONMENT / "installed-source", build_digest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing into {ENVIRONMENT} and compiling the kernels, which takes a few minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")
    # The release that CI uses, where pip would take the newest. One that is there already stays.
    if not any(ENVIRONMENT.glob("**/site-packages/torch-*.dist-info")):
        python("-m", "pip", "install", "--quiet", TORCH)
    python("-m", "pip", "install", "--quiet", "--editable", f"{CHECKOUT}[test]")
    stamp.write_text(digest)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ort-strategy needs Python 3.11 or later.")
    set_up()
    python(*TASKS[sys.argv[1]], *sys.argv[2:])


if __name__ == "__main__":
    main()
