"""The `ort-strategy` command."""

import argparse
from collections.abc import Sequence

from ort_strategy.cli import bench, cache, doctor

# Each module has a docstring, `add_arguments(parser)` and `run(args) -> int`, and imports torch only when run.
_COMMANDS = {"doctor": doctor, "bench": bench, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(prog="ort-strategy", description="Train PyTorch models on ONNX Runtime.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    return _COMMANDS[args.command].run(args)
