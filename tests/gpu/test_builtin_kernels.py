import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from corpus import assert_matches

import cubin_launcher as cl

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, *FLOATS]

LAYOUTS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 3:],
    "broadcast": lambda x: x[:, :1].expand(-1, 5, -1),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
}

EXACT = {
    "fills": lambda x, y: (torch.zeros_like(x), x.new_ones(3, 5), torch.full_like(x, 0.1)),
    "copies": lambda x, y: (x.clone(), x.contiguous(), x.reshape(-1), torch.empty_like(y).copy_(x)),
    "tensors": lambda x, y: (x + y, x - y, x * y, x / y, -x, torch.add(x, y, alpha=0.3)),
    "scalars": lambda x, y: (x + 0.1, 2 - x, x * 1.7, x / 3, x / 0.7, 0.3 / x),
    "in_place": lambda x, y: x.clone().mul_(y).add_(1).div_(y).sub_(y, alpha=2),
}


def sample(dtype, shape=(7, 33, 130)):
    return (torch.rand(shape, device="cuda") * 100 + 1).to(dtype)


def check(function, *args, exact=True):
    assert_matches(cl.jit(function)(*args), function(*args), exact=exact)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.memcheck
def test_bits_and_strides_are_torchs_in_any_layout(name, layout):
    check(EXACT[name], *(LAYOUTS[layout](sample(torch.bfloat16)) for _ in "xy"))


@pytest.mark.parametrize("name", ["tensors", "scalars"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_float_arithmetic_is_torchs(name, dtype):
    check(EXACT[name], sample(dtype), -sample(dtype))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_are_torchs(source):
    x = sample(source)
    x[0] = 0
    check(lambda x: [x.to(dtype) for dtype in DTYPES], x)


@pytest.mark.parametrize(
    ("a", "b"),
    list(itertools.combinations([torch.bool, torch.uint8, torch.int32, torch.half], 2)),
    ids=str,
)
def test_mixed_dtypes_promote_and_broadcast(a, b):
    check(lambda x, y: (x + y[0], x * y[:, :1], x / y, x * 3, x + 0.5, x + x), sample(a), sample(b))


def test_dtypes_that_are_only_moved():
    x = sample(torch.float32).to(torch.float8_e4m3fn)
    check(lambda x: (x.transpose(0, 2).contiguous(), torch.zeros_like(x)), x)


@pytest.mark.memcheck
def test_assignment_to_slices():
    def assign(x, y):
        out = torch.zeros_like(x)
        out[1:, ..., :5] = y[0, :, :5]
        out[0, 3] = 2.5
        out[2] += y[1]
        return out

    check(assign, sample(torch.float32), sample(torch.float16))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "scalar"])
@pytest.mark.memcheck
def test_sums_over_any_dimensions(layout):
    def sums(x):
        return (
            x.sum(),
            x.sum(0),
            x.sum(-1, keepdim=True),
            x.sum((0, 2)),
            x.sum(1, dtype=torch.int32),
        )

    check(sums, LAYOUTS[layout](sample(torch.int32)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 1_000_003), (100_001, 40)], ids=str)
def test_long_sums_and_means(dtype, shape):
    x = sample(dtype, shape) / 10_000
    actual = cl.jit(lambda x: (x.sum(), x.mean(0), x.mean(1), torch.mean(x)))(x)
    torch.testing.assert_close(actual, (x.sum(), x.mean(0), x.mean(1), x.mean()))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(5, 33), (100_001, 3)], ids=str)
def test_step_fused_into_a_sum_rounds_as_it_does_apart(dtype, shape):
    def finish(sums):
        return [sums() / 7, sums().to(torch.float64), sums().mul_(3), sums() - 0.3, -sums()]

    x = sample(dtype, shape)
    fused = cl.jit(lambda x: finish(lambda: x.sum(0)))
    assert_matches(fused(x), finish(cl.jit(lambda x: x.sum(0))(x).clone), exact=True)
    assert "elementwise" not in fused.explain()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mean_is_rounded_before_the_fused_step(dtype):
    check(lambda x: x.mean(1) - 1, torch.ones(8, 3, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("layout", ["dense", "permuted", "sliced", "broadcast"])
@pytest.mark.parametrize("target", [torch.bool, torch.bfloat16], ids=str)
@pytest.mark.memcheck
def test_two_copies_in_one_launch(layout, target):
    def copies(x, y):
        return [t.to(target, copy=True, memory_format=torch.contiguous_format) for t in (x, y)]

    x, y = sample(torch.bfloat16), sample(torch.float32, (3, 40, 131))
    x[1], y[2] = 0, 0
    x, y, jitted = LAYOUTS[layout](x), LAYOUTS[layout](y), cl.jit(copies)
    assert_matches(jitted(x, y), copies(x, y), exact=True)
    assert "two_copies" in jitted.explain()


@pytest.mark.memcheck
def test_clearing_touches_nothing_beside_its_bytes():
    jitted = cl.jit(lambda x, start, count: x[start : start + count].zero_())
    for start, count in itertools.product([0, 3], [1, 7, 1024, 1025]):
        x = torch.ones(2000, dtype=torch.uint8, device="cuda")
        jitted(x, start, count)
        assert x.tolist() == [not start <= i < start + count for i in range(len(x))]


@pytest.mark.parametrize(
    "wrapper",
    [
        *(lambda x: x.sum(0), lambda x: 2 / x, lambda x: x.cumsum(0), lambda x: x.exp()),
        *(lambda x: x.log(), lambda x: x.rsqrt(), lambda x: x.sqrt(), lambda x: x.sigmoid()),
    ],
)
def test_operation_follows_autocast(wrapper):
    jitted, x = cl.jit(wrapper, strict=True), sample(torch.bfloat16)
    assert jitted(x).dtype == torch.bfloat16
    with torch.autocast("cuda"):
        torch.testing.assert_close(jitted(x), wrapper(x))


@pytest.mark.parametrize("count", [2**31 - 1, 2**31 + 5])
def test_around_two_to_the_31_elements(count):
    x = torch.ones(count, dtype=torch.int8, device="cuda")
    assert cl.jit(lambda x: (x + 1).sum())(x).item() == 2 * len(x)


CHAIN_LINKS = [
    "{new} = {a} + {b}",
    "{new} = {a} * 3 - {b}[:1]",
    "{new} = torch.where({a} > {b}, {a}, 2)",
    "{new} = -{a}.t()",
    "{new} = {a}[:, :1] * {b}",
    "{new} = ({a}[0] + 1)[:, None] - {b}",
    "{new} = {a}.clone()",
    "{new} = {a}[order]",
    "{new} = {a}[:, order - 1] + {b}",
    "{new} = {a}.gather(1, {b}.abs().long() % len({a}))",
    "{new} = torch.zeros_like({a})",
    "{new} = {a}.half().to({a}.dtype)",
    "{new} = F.pad({a}, (1, -1, -2, 2), value=3)",
    "{new} = torch.cat([{a}[2:] * 2, {b}[:2]])",
    "{new} = torch.arange(len({a}), device={a}.device) + {b}",
    "{new} = {a} + ({b}.long().sum(0) % 7)[:, None]",
    "{new} = {a}.long().cumsum(1).to({a}.dtype)",
    "{new} = {a}.t()",
    "{a}.add_(1)",
    "{a}.mul_({b} + 1)",
    "{a}.copy_({b}.t() * 2)",
    "{a}[1:] = {b}[:-1] + 1",
    "{a}.clamp_(-9, 9)",
    "{a}[0].fill_(4)",
    "{a}.copy_({a}[order])",
    "{a}.sub_({a}[:1] * 2)",
    "{a}.t().add_({b} - 1)",
    "{a}[:, 1] *= 2",
]


def random_chain(draw):
    names, lines = ["x", "y"], []
    for number in range(draw.randint(2, 7)):
        link = draw.choice(CHAIN_LINKS)
        a, b = (draw.choice([names[-1], *names[-2:], *names]) for _ in "ab")
        lines.append(link.format(new=f"t{number}", a=a, b=b))
        names += [f"t{number}"] * link.startswith("{new}")
    lines.append(f"return {', '.join([names[-1], *draw.sample(names, draw.randint(0, 2))])},")
    return "\n    ".join(["def wrapper(x, y, order):", *lines])


@pytest.mark.parametrize("seed", range(8))
def test_merged_steps_give_what_they_give_apart(seed):
    draw = random.Random(seed)
    for _ in range(15):
        namespace = {"torch": torch, "F": F}
        exec(source := random_chain(draw), namespace)
        size, dtype = draw.choice([3, 70]), draw.choice([torch.int64, torch.float32])
        memory = torch.randint(-20, 20, (2 * size, size), device="cuda").to(dtype)
        order, start = torch.randperm(size, device="cuda"), draw.choice([size, size, 1])

        def outcome(function, own, start=start, size=size, order=order):
            return *function(own[:size], own[start : start + size], order), own

        expected = outcome(namespace["wrapper"], memory.clone())
        actual = outcome(cl.jit(namespace["wrapper"], strict=True), memory)
        assert [x.dtype for x in actual] == [x.dtype for x in expected], source
        assert all(
            x.nan_to_num().equal(y.nan_to_num()) for x, y in zip(actual, expected, strict=True)
        ), source


@pytest.mark.parametrize("shape", [(300_001,), (3, 150_001), (20_001, 40), (7, 33, 130)], ids=str)
@pytest.mark.memcheck
def test_long_running_sums_and_extremes(shape):
    def along_each(x):
        functions = (torch.cumsum, torch.amax, torch.amin)
        return [function(x, dim) for function in functions for dim in (0, -1)]

    x = sample(torch.int32, shape) * 1000 - 50_000
    check(along_each, x)
    assert_matches(cl.jit(along_each, strict=True)(x.double()), along_each(x.double()), exact=True)


def test_extremes_of_floats_keep_a_nan():
    x = sample(torch.bfloat16, (5, 5000))
    x[1, 4999], x[2] = torch.nan, -torch.inf
    actual = cl.jit(lambda x: (x.amax(1), x.amin(1), x.max()), strict=True)(x)
    torch.testing.assert_close(
        actual, (x.amax(1), x.amin(1), x.max()), equal_nan=True, rtol=0, atol=0
    )


@pytest.mark.memcheck
def test_dtypes_that_are_only_moved_are_joined_and_indexed():
    def wrapper(x, index):
        return x[index], x.index_select(1, index), torch.cat([x, x], 1), F.pad(x, (1, 2))

    x, index = sample(torch.uint8), torch.tensor([3, 0, 6], device="cuda")
    actual = cl.jit(wrapper, strict=True)(x.view(torch.float8_e4m3fn), index)
    assert_matches(tuple(each.view(torch.uint8) for each in actual), wrapper(x, index), exact=True)
