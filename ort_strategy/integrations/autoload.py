"""The `torch.backends` entry point, which runs at the end of every `import torch`."""


def install() -> None:
    """Make the strategy's names known to Lightning when it loads."""
