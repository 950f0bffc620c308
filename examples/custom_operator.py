"""Run an operator of your own on ONNX Runtime, forward and backward."""

import torch
from torch import Tensor, nn

from ort_strategy import Options, ORTModule, register_gradient, register_symbolic, report


@torch.library.custom_op("example::softsign", mutates_args=())
def softsign(x: Tensor) -> Tensor:
    array = x.numpy(force=True)
    return torch.from_numpy(array / (1 + abs(array)))


@softsign.register_fake
def softsign_type(x: Tensor) -> Tensor:
    return torch.empty_like(x)


@register_symbolic(softsign)
def softsign_in_onnx(g, x):
    return g.op("Softsign", x)


@register_gradient(softsign)
def softsign_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad / (1 + x.abs()) ** 2


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(1, 32), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(softsign(self.hidden(x)))


def main() -> None:
    torch.manual_seed(0)
    model = ORTModule(Net(), Options(strict=True))  # strict: an operator left in torch would be an error
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    x = torch.linspace(-3, 3, 256).unsqueeze(1)
    for step in range(301):
        loss = nn.functional.mse_loss(model(x), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(report(model))


if __name__ == "__main__":
    main()
