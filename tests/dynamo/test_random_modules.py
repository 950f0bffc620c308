import pytest
from eager_kit import assert_as_eager, under_strategy
from random_modules import program

from ort_strategy import ORTModule

pytestmark = pytest.mark.filterwarnings("ignore")


def marks(seed):
    rounding = pytest.mark.xfail(reason="a batch norm of two rows magnifies rounding, eager's too", strict=False)
    return [pytest.mark.slow] * (seed not in (0, 29, 171)) + [rounding] * (seed in (94, 118))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks(seed)) for seed in range(200)])
def test_a_random_module_does_what_it_does_in_eager(seed):
    description, build, script = program(seed)
    print(description)
    assert_as_eager(build, script, wrap=under_strategy if seed % 2 else ORTModule)
