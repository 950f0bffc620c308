"""Tells the user's source files from those of libraries."""

import os
import sysconfig
from pathlib import Path

import torch


def folder_of(file: str) -> str:
    """What the names of all files beside and below it start with."""
    return f"{Path(file).parent}{os.sep}"


OUR_FOLDER, TORCH_FOLDER = folder_of(__file__), folder_of(torch.__file__)
_PYTHON = sysconfig.get_path("stdlib"), "<frozen"


def is_installed(file: str) -> bool:
    """Whether it is a library's, and not the user's own."""
    return "-packages" in file


def is_library(file: str) -> bool:
    """Whether it is torch's, ours or Python's own."""
    return file.startswith((TORCH_FOLDER, OUR_FOLDER)) or (file.startswith(_PYTHON) and not is_installed(file))
