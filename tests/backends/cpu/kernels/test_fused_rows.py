import math

import pytest
import torch
from native_nodes import each_library, run_node, strided

pytestmark = each_library

SHAPES = [(0, 5), (5, 0), (1, 1), (3, 1), (1031, 3), (7, 67), (131, 257), (3, 1031), (2, 40009)]


def run(library, program, sizes, views=(), outputs=1, **attributes):
    inputs = [torch.tensor(sizes), *(tensor for view in views for tensor in strided(view))]
    outputs = [torch.float32] * outputs if isinstance(outputs, int) else outputs
    program = program.replace("load", "load_view").replace("; ", "\n")
    return run_node(library, "FusedRows", inputs, outputs, program=program, **attributes)


def apply(library, function, *operands):
    count = len(operands)
    arguments = " ".join(f"%{line}" for line in range(count))
    program = "load; " * count + f"{function} {arguments}; store %{count} 1"
    return run(library, program, [1, operands[0].numel()], operands)[0]


def all_kinds_of_float():
    spread = torch.arange(-(2**31), 2**31, 65521).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, -103.0, 65519.0, 65520.0])
    return torch.cat([special, torch.linspace(-20, 20, 20011), spread])


@pytest.mark.parametrize(
    "function", ["neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor"]
)
def test_functions_are_within_a_few_ulp_of_float64(library, function):
    x = all_kinds_of_float()
    expected = getattr(torch, function)(x.double()).float()
    tiny = torch.finfo(torch.float32).tiny if function == "sigmoid" else 2**-149
    torch.testing.assert_close(apply(library, function, x), expected, rtol=3 * 2**-23, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("function", ["tanh", "sigmoid", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(library, function):
    assert apply(library, function, all_kinds_of_float()).nan_to_num().abs().max() == 1


@pytest.mark.parametrize("function", ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "eq", "ne", "lt", "le"])
def test_binary_functions_on_special_values(library, function):
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -3.0, 2.0, 1e30, math.inf, -math.inf, math.nan])
    a, b = torch.meshgrid(values, values, indexing="ij")
    expected = getattr(torch, function)(a, b).float().flatten()
    torch.testing.assert_close(apply(library, function, a, b), expected, rtol=2**-22, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_rounding_to_half_precision_is_torchs(library, name):
    ties = (torch.arange(2**19) << 12).int().view(torch.float32)
    x = torch.cat([all_kinds_of_float(), ties])
    expected = x.to(getattr(torch, name)).float()
    torch.testing.assert_close(apply(library, f"round_to_{name}", x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_broadcasts_and_several_outputs(library, shape):
    torch.manual_seed(0)
    x, gain = torch.randn(shape), torch.randn(shape[1]).expand(shape)
    program = (
        "load; row_max %0; sub %0 %1; exp %2; row_sum %3; div %3 %4; load; mul %5 %6; "
        "store %7 0 1; store %4 0; column_sum %7 1; column_sum %5"
    )
    results = run(library, program, shape, [x, gain], outputs=4)
    soft = x.double().softmax(1)
    denominator = (x - x.amax(1, keepdim=True) if shape[1] else x).exp().sum(1)
    for result, expected in zip(results, [soft * gain, denominator, (soft * gain).sum(0), soft.sum()], strict=True):
        torch.testing.assert_close(result, expected.float())


@pytest.mark.parametrize("shape", SHAPES)
def test_programs_without_row_reductions_are_cut_anywhere(library, shape):
    torch.manual_seed(0)
    x, scale = torch.randn(shape), torch.randn(shape[0], 1).expand(shape)
    head = "load; load; mul %0 %1; constant 0; add %2 %3; store %4 0 1; "
    expected = x * scale + 0.5
    for tail, sums in [("column_sum %4 1", expected.double().sum(0)), ("column_sum %4", expected.double().sum())]:
        results = run(library, head + tail, shape, [x, scale], outputs=2, constants=[0.5])
        torch.testing.assert_close(results, [expected, sums.float()], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 2), (5, 3), (67, 66), (3, 2053)])
def test_slices_and_concatenation(library, shape):
    rows, width = shape
    x, half = torch.randn(shape), width // 2
    program = "load; neg %0; slice %1 2 3; slice %0 4 2; constant 0; broadcast %4 5; concat %2 %5 %3; store %6 0 1"
    sizes = [rows, width + 3, half, width - half, 0, rows * 3]
    expected = torch.cat([-x[:, half:], torch.full((rows, 3), 7.0), x[:, :half]], 1)
    assert torch.equal(run(library, program, sizes, [x], constants=[7.0])[0], expected)


VIEWS = {
    "permuted": lambda x: x.permute(1, 0, 2),
    "transposed": lambda x: x.transpose(1, 2),
    "sliced": lambda x: x[1:, 2:, 3:40],
    "stepped": lambda x: x[::2, :, ::3],
    "rows repeated": lambda x: x[:, :1].expand(-1, 23, -1),
    "columns repeated": lambda x: x[:, :, :1].expand(-1, -1, 37),
    "one element": lambda x: x[1, 2, 3].expand(5, 3, 41),
}


@pytest.mark.parametrize("view", VIEWS)
def test_loads_any_view_of_any_type(library, view):
    numbers = torch.randint(100, (5, 19, 67))
    dtypes = [
        torch.float32,
        torch.float64,
        torch.float16,
        torch.int64,
        torch.int32,
        torch.int8,
        torch.uint8,
        torch.bool,
    ]
    views = [VIEWS[view](numbers.to(dtype)) for dtype in dtypes]
    shape = views[0].shape
    sizes = [shape[0] * shape[1], *shape]
    copies = "load; " * len(views) + "; ".join(f"store %{line} 1 2 3" for line in range(len(views)))
    for result, expected in zip(run(library, copies, sizes, views, len(views)), views, strict=True):
        assert torch.equal(result, expected.float())
    assert torch.equal(run(library, "load; row_sum %0; store %1 1 2", sizes, views[:1])[0], views[0].sum(2))


@pytest.mark.parametrize("count", [0, 1, 17, 4099])
def test_stores_booleans_and_halves(library, count):
    x = torch.randn(count).relu()
    program = "load; store_bool %0 1; store_float16 %0 1"
    flags, halves = run(library, program, [1, count], [x], [torch.bool, torch.float16])
    assert torch.equal(flags, x.bool())
    assert torch.equal(halves, x.half())


@pytest.mark.parametrize("shape", [(1, 4_000_000), (2_000_000, 2), (4096, 768)])
def test_long_sums_do_not_drift(library, shape):
    program = "load; row_sum %0; store %1 0; column_sum %0 1; column_sum %0"
    tenth = torch.tensor(0.1)
    results = run(library, program, shape, [tenth.expand(shape)], outputs=3)
    for result, terms in zip(results, [shape[1], shape[0], math.prod(shape)], strict=True):
        assert (result / (tenth.item() * terms) - 1).abs().max() < 5e-7


def test_sums_do_not_depend_on_the_number_of_threads(library):
    x = torch.randn(1999, 131)
    program = "load; column_sum %0 1; column_sum %0"
    one, three = (run(library, program, x.shape, [x], outputs=2, threads=threads) for threads in (1, 3))
    torch.testing.assert_close(one, three, rtol=0, atol=0)


def test_a_maximum_keeps_a_nan_from_any_column(library):
    x = torch.randn(71, 71).fill_diagonal_(math.nan)
    assert run(library, "load; row_max %0; store %1 0", [71], [x])[0].isnan().all()


@pytest.mark.parametrize(
    ("program", "sizes", "message"),
    [
        ("load; frobnicate %0", [2, 3], "unknown instruction"),
        ("load; add %0; store %1 0 1", [2, 3], "wrong number of arguments"),
        ("load; neg %1; store %1 0 1", [2, 3], "no earlier instruction"),
        ("load; store %0 0 1; neg %1", [2, 3], "no earlier instruction"),
        ("load; store %0 0 -1", [2, 3], "malformed"),
        ("load; constant 0; store %0 0 1", [2, 3], "constant that it was not given"),
        ("load; load; store %0 0 1", [2, 3], "does not match the inputs"),
        ("load; store %0 0 2", [2, 3], "missing or negative"),
        ("load; store %0 0 1", [2, -3], "missing or negative"),
        ("load; store %0 0 1", [2, 2], "do not fit"),
        ("load; store %0 1", [4, 6], "do not fit"),
        ("load; store %0 1", [0, 6], "do not fit"),
        ("load; slice %0 0 0; store %1 0 0", [2], "do not fit"),
        ("load; slice %0 1 0; add %0 %1; store %2 0 0", [2, 0], "do not fit"),
        ("load; broadcast %0 1; store %1 1", [2, 6], "do not fit"),
        ("load; column_sum %0 0", [2], "do not fit"),
        ("load; store_bool %0 0 1", [2, 3], "wrong element type"),
    ],
)
def test_a_bad_program_or_shape_is_an_error(library, program, sizes, message):
    with pytest.raises(Exception, match=message):
        run(library, program, sizes, [torch.ones(2, 3)])


@pytest.mark.parametrize("shape", [(1031, 131), (3, 40009)])
def test_many_threads_cover_every_element(library, shape):
    x = torch.randn(shape)
    assert torch.equal(run(library, "load; neg %0; store %1 0 1", shape, [x], threads=64)[0], -x)
