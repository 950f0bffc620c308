"""`nox` runs the whole suite on the oldest and on the newest supported releases. Arguments after `--` go to pytest.

`tests/stacks` skips the training libraries that are missing. Only `nox -s stacks` installs those.
"""

import tomllib
from pathlib import Path

import nox
from packaging.requirements import Requirement

PROJECT = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["project"]
WHOLE_SUITE = "pytest", "-m", "", "--numprocesses", "auto"

nox.options.sessions = ["oldest", "newest"]
nox.options.error_on_missing_interpreters = True


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """Every lower bound of pyproject.toml."""
    extras = PROJECT["optional-dependencies"]
    requirements = map(Requirement, [*PROJECT["dependencies"], *extras["lightning"], *extras["accelerate"]])
    bounds = {each.name: bound.version for each in requirements for bound in each.specifier if bound.operator == ">="}
    bounds["pytorch-lightning"] = bounds["lightning"]
    session.install(".[test]", *(f"{name}=={version}" for name, version in bounds.items()))
    session.run(*WHOLE_SUITE, *session.posargs)


@nox.session(python="3.13")
def newest(session: nox.Session) -> None:
    """Whatever pip offers today."""
    session.install(".[test]")
    session.run(*WHOLE_SUITE, *session.posargs)


@nox.session(python="3.11")
def stacks(session: nox.Session) -> None:
    """The training libraries, with whichever release of torch they all accept."""
    session.install(".[test,stacks]")
    session.run(*WHOLE_SUITE, "tests/stacks", *session.posargs)


@nox.session(python="3.13")
def gpu(session: nox.Session) -> None:
    """The newest releases with onnxruntime-gpu. Without a GPU, this still checks symbols and provider options."""
    session.install(".[test]")
    session.run_install("pip", "uninstall", "--yes", "onnxruntime", "onnxruntime-gpu", silent=True)
    session.install("onnxruntime-gpu")
    session.run(*WHOLE_SUITE, *session.posargs)
