"""Reading settings as people type them: any letter case, spaces, quotes, commas or bars."""

import os
import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_PADDING = " \t\r\n'\""
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def unquote(text: str) -> str:
    return text.strip(_PADDING)


def variable(name: str) -> str:
    """An environment variable's text. Empty means unset."""
    return unquote(os.environ.get(name, ""))


def split(text: str) -> list[str]:
    return [word for part in re.split(r"[\s,|]+", text) if (word := unquote(part))]


def choose(word: str, meanings: Mapping[str, T], setting: str) -> T:
    """What `word` means, or an error that lists the words that `setting` takes."""
    word = unquote(word)
    for known, meaning in meanings.items():
        if known.lower() == word.lower().replace("-", "_"):
            return meaning
    raise ValueError(f"{setting}: unknown word {word!r}. Choose from {', '.join(meanings)}.")


def truth(value: object, setting: str) -> bool:
    return choose(unquote(str(value)) or "false", _TRUTHS, setting)
