"""What happens when a release of torch moves a private name."""

from pathlib import Path

import pytest
import torch
from capture_kit import Net, Pair

import ort_strategy
from ort_strategy import ORTModule, callbacks
from ort_strategy.dynamo import exporting
from ort_strategy.torch_compat.check import check_private_api, private_names
from ort_strategy.torch_compat.patches import older_releases, speedups


def test_only_torch_compat_has_private_names():
    files = [file for package in (ort_strategy, callbacks) for file in Path(package.__file__).parent.rglob("*.py")]
    users = {file.as_posix() for file in files if private_names(file)}
    assert users and [file for file in users if "/torch_compat/" not in file] == []


@pytest.mark.parametrize(
    "name",
    [
        "torch._dynamo.eval_frame.skip_code",
        "torch._C._len_torch_dispatch_stack",
        "torch._functorch.aot_autograd.prepare_aot_module_simplified",
    ],
)
def test_a_private_name_that_torch_has_moved_is_named(monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=f"lacks {name}, .* pip install"):
        patch.delattr(name)
        check_private_api()


@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("torch._dynamo.symbolic_convert.get_funcname", speedups.quick_tracing),
        ("torch._dynamo.guards.profile_guard_manager", speedups.quick_tracing),
        ("torch.fx.experimental.sym_node.SymNode.sym_min", speedups.quick_tracing),
        ("torch._dynamo.bytecode_transformation.create_call_function", speedups.sizes_read_directly),
        ("torch._dynamo.utils._get_dynamo_config_for_logging", older_releases.functions_allowed_in_config),
    ],
)
def test_a_name_that_only_an_optional_patch_needs_may_be_missing(monkeypatch, name, patch):
    with monkeypatch.context() as missing:
        missing.delattr(name)
        check_private_api()
        without_it = patch()
        without_it.__enter__()
    try:
        Pair(Net()).check()
    finally:
        without_it.__exit__(None, None, None)


def test_a_changed_signature_is_put_down_to_an_untested_torch(monkeypatch):
    monkeypatch.setattr(exporting, "adjust_guards", lambda: None)
    with pytest.raises(Exception, match="takes 0 positional") as on_tested:
        ORTModule(Net())(torch.randn(5, 4))
    assert "seems to have changed" not in str(on_tested.value)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(Exception, match=r"torch 2\.99\.0 seems to have changed .* pip install"):
        ORTModule(Net())(torch.randn(5, 4))
