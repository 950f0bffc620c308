"""The released fields of a report, and of the records in it."""

import pytest
import torch
from capture_kit import Net, wrapped

from ort_strategy import report

FIELDS = {
    "exports": int,
    "export_seconds": float,
    "ort_calls": int,
    "ort_nodes": int,
    "torch_nodes": int,
}
RECORDS = {
    "graphs": {"region": str, "cause": str, "seconds": float, "cached": bool, "ort_nodes": int, "torch_nodes": int},
    "fallbacks": {"op": str, "reason": str, "source": str, "deliberate": bool},
    "graph_breaks": {"reason": str, "source": str},
    "limits_reached": {"reason": str, "source": str},
}


def eventful(self, hidden):
    torch._dynamo.graph_break()
    return torch.special.bessel_j0(hidden + self.first.bias) * len(self.name)


@pytest.mark.filterwarnings("ignore")
def test_a_report_has_its_released_fields():
    model = wrapped(Net(eventful, name="x"))
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        model(torch.randn(5, 4))
        model.name = "xx"
        model(torch.randn(5, 4))
    found = report(model)
    for name, kind in FIELDS.items():
        assert isinstance(getattr(found, name), kind) and getattr(found, name) > 0, name
    for name, fields in RECORDS.items():
        records = getattr(found, name)
        assert isinstance(records, tuple) and records, name
        for field, kind in fields.items():
            assert isinstance(getattr(records[0], field), kind), f"{name}: {field}"
