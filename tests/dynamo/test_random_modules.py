import pytest
from eager_kit import assert_as_eager, under_strategy
from random_modules import program

from ort_strategy import ORTModule

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 200))])
def test_a_random_module_does_what_it_does_in_eager(seed):
    description, build, script = program(seed)
    print(description)
    assert_as_eager(build, script, wrap=under_strategy if seed % 2 else ORTModule)
