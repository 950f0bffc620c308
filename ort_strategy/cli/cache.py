"""Show the cache of compiled graphs, or clear it."""

import argparse
import sys
from pathlib import Path

from ort_strategy.compiler.cache.folder import MAX_BYTES, Folder
from ort_strategy.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--dir", type=Path, help="the folder, if it is not the one that training would use here")


def run(args: argparse.Namespace) -> int:
    folder = Folder.at(args.dir or Options().cache_dir)
    try:
        files = folder.files()
        content = f"{len(files)} entries, {sum(status.st_size for status in files.values()) / 2**20:.1f} MiB"
        if args.action == "clear":
            folder.shrink_to(0)
            print(f"{folder.path}: removed {content}")
        else:
            print(f"{folder.path}: {content} of at most {MAX_BYTES // 2**20} MiB")
            folder.check()
    except OSError as error:
        print(f"The cache cannot be used: {error}", file=sys.stderr)
        return 1
    return 0
