"""The generated C++ against torch: each rule, in many layouts, and random programs for fusion and memory."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from rl.compile import graph
from rl.compile.accelerator import Accelerator
from rl.compile.cpp import blas, cache, elementwise, products, rules, source
from rl.compile.cpp.program import Builds, Program
from rl.compile.trace import GuardedTrace
from tests.commands import slow

INF, NAN = float("inf"), float("nan")


@pytest.fixture
def programs(monkeypatch):
    built, kind = [], graph.Program
    monkeypatch.setattr(graph, "Program", lambda *given: built.append(kind(*given)) or built[-1])
    return built


def with_gradient(function):
    def both(x, y):
        with torch.enable_grad():
            x, y = x.requires_grad_(), y.requires_grad_()
            result = function(x, y)
            weights = torch.arange(result.numel(), dtype=result.dtype)
            slopes = torch.autograd.grad(result, (x, y), weights.view(result.shape).cos(), allow_unused=True)
        return [result.detach(), *(slope for slope in slopes if slope is not None)]

    return both


def places(x, count, *shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % count).view(shape)


_UNARY = "exp expm1 log log1p sqrt sin cos tanh erf floor ceil abs neg reciprocal rsqrt round sign sgn"
_UNARY += " sigmoid relu isnan"
_BINARY = "add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or remainder"
# Of two float tensors of one shape, which hold NaN and the infinities too.
SINGLE = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in _UNARY.split()},
    **{name: lambda x, y, name=name: getattr(x, name)(y) for name in _BINARY.split()},
    "numbers": lambda x, y: [
        x + 2,
        3 - x,
        x / 3,
        x > 0.1,
        x.add(y, alpha=0.5),
        torch.rsub(x, y, alpha=2),
        x % 1.5,
    ],
    "powers": lambda x, y: [x**0, x**1, x**2, x**3, x.abs() ** 0.5, x.abs() ** 1.7, 0.9**x, x.abs() ** y],
    "clamps": lambda x, y: [x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(max=0), x.clamp_min(0), x.clamp_max(y)],
    "three": lambda x, y: [x.addcmul(y, y, value=2), x.addcdiv(y, x, value=-1), x.tanh().lerp(y.tanh(), 0.7)],
    "choices": lambda x, y: [
        x.where(y > 0, y),
        x.masked_fill(y > 0, -INF),
        x.where(y > 0, 0.0),
        x.logical_not(),
    ],
    "flags": lambda x, y: [
        ~(x > 0),
        (x > 0) & (y > 0),
        (x > 0) | (y > 0),
        (x > 0) ^ (y > 0),
        (x > 0) + (y > 0),
    ],
    "integers": lambda x, y: [
        whole := (3 * x.nan_to_num(0, 0, 0)).long(),
        whole % 3,
        whole % -2,
        whole // 2,
        whole // -1,
        whole // (2 * whole.T.flatten()[0] - 3),
        ~whole,
        whole / 2,
        whole > 0.5,
        whole * 0.5,
        whole.int() * whole,
        whole.abs(),
        whole.clamp(-1, 2),
        whole.bool(),
        whole.abs().byte() / 255,
        whole.exp(),
        (whole.char() * 100).float(),
        (whole.short() * 20_000).amax(0),
        whole.char().amin(1) % 3,
    ],
    "promotion": lambda x, y: [
        x.double() * y,
        x * y.double()[0, 0],
        x.clone().add_(y.double()),
        (x > 0) * 0.3,
    ],
    "bfloat16": lambda x, y: x.bfloat16().float(),
    "fills": lambda x, y: [
        torch.zeros(3),
        torch.ones(2, dtype=torch.bool),
        torch.full((2,), -INF),
        x.new_zeros(2),
        x.new_ones(2),
        x.new_full((2,), 3),
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, 2),
        x.clone().zero_(),
        x.clone().fill_(y[0, 0]),
        x.clone().copy_(y[0]),
        torch.arange(5).add_(1),
        torch.tensor([1.0, 2]).mul_(2),
    ],
    "highest": lambda x, y: x.scatter_reduce(1, places(x, 2, 2, 3), y, "amax", include_self=False),
    "extremes": lambda x, y: [
        x.amax(0),
        x.amin(1),
        x.max(),
        x.min(),
        x.argmax(1),
        x.argmin(0),
        *x.max(1),
        *x.min(0, True),
        *x.cummax(1),
        x.floor().argmax(0),
        x.argmax(1, True),
        (x > 0).any(1),
        (x > -2).all(0),
        (x > 9).any(),
        (x < 9).all(),
        (x > 0).any((0, 1)),
        (x > 0).all((0, 1)),
        (x > 0).sum(0),
        (x > 0).cumsum(1),
        (x > 0).amax(0),
    ],
}
# Of finite ones, with their gradients.
SMOOTH = {
    **{name: lambda x, y, name=name: getattr(functional, name)(x) for name in ("relu", "silu", "leaky_relu")},
    "elu": lambda x, y: functional.elu(x, 0.7) + functional.elu(y * 1, inplace=True) + functional.selu(x),
    "softplus": lambda x, y: functional.softplus(15 * x) + functional.softplus(y, 2, 3),
    "squashes": lambda x, y: x.tanh() * y.sigmoid(),
    "losses": lambda x, y: (
        functional.mse_loss(x, y, reduction="none")
        + functional.smooth_l1_loss(x, y, reduction="none", beta=0.6)
    ),
    "sums": lambda x, y: (
        x.sum(0) + y.mean(0) + x.sum(1, keepdim=True) + x.mean() + y.sum() / 99 + x.cumsum(0)
    ),
    "norm": lambda x, y: torch.linalg.vector_norm(x) + torch.linalg.vector_norm(y, dim=1),
    "softmax": lambda x, y: (30 * x).softmax(0) + (30 * y).log_softmax(1),
    "layer norm": lambda x, y: (
        functional.layer_norm(x, x.shape[1:], y[0], y[1]) + functional.layer_norm(y, y.shape)
    ),
    "products": lambda x, y: torch.addmm(x[:, 0], x, y.T) + torch.baddbmm(x[:1, :1], x[None], y.T[None])[0],
    "skinny": lambda x, y: (x @ y.T[:, :2]) @ y[:2] + x.mv(y[0])[:, None] + x[0].dot(y[1]),
    "joins": lambda x, y: torch.cat([torch.stack([x, y], 1).flatten(1), x.repeat(1, 2), y[:, 1::2]], -1),
    "pieces": lambda x, y: x[-1] * y[1:, -2:].mean() * x[:, 1].mean(),
    "gather": lambda x, y: x.gather(1, places(x, x.shape[1], len(x), 3)),
}
PLACES = {
    "index": lambda x, y: [
        x[places(x, 3, 2, 4) - 2],
        x[:, places(x, 3, 5)],
        x.index_select(1, places(x, 3, 4)),
    ],
    "put": lambda x, y: [
        x.index_copy(0, places(x, 3, 2), y[:2]),
        x.clone().scatter_(1, places(x, 3, 2, 2), y),
    ],
}
LAYOUTS = {
    "dense": lambda x: x[:19, :70].clone(),
    "transposed": lambda x: x[:64, :33].clone().T,
    "strided": lambda x: x[3:9, 1:20:2],
    "broadcast": lambda x: x[0, :64].expand(64, -1),
    "double": lambda x: x[:17, :5].double(),
}


def every_rule(layout, x, y):
    odd_x, odd_y = x.clone(), y.clone()
    odd_x[3:7, 1], odd_y[4:8, 1], odd_x[0, 3] = *(torch.tensor([NAN, INF, -INF, 0]),) * 2, 0
    results = {name: rule(layout(odd_x), layout(odd_y)) for name, rule in SINGLE.items()}
    results |= {
        name: with_gradient(rule)(layout(x.clone()), layout(y.clone())) for name, rule in SMOOTH.items()
    }
    return results | {name: rule(layout(x), layout(y)) for name, rule in PLACES.items()}


@pytest.mark.parametrize("layout", ["dense", *map(slow, list(LAYOUTS)[1:])])
def test_each_rule_gives_what_torch_does(layout, programs, monkeypatch, caplog):
    used = set()
    for name, rule in rules.RULES.items():
        monkeypatch.setitem(rules.RULES, name, lambda *a, name=name, rule=rule: (rule(*a), used.add(name)))
    lower = elementwise.lower
    monkeypatch.setattr(elementwise, "lower", lambda *a: (lower(*a), used.add(a[1])))
    torch.manual_seed(0)
    step = partial(every_rule, LAYOUTS[layout])
    compiled = Accelerator(compiles=True)(step)
    for inputs in torch.randn(2, 2, 80, 80):
        torch.testing.assert_close(compiled(*inputs), step(*inputs), equal_nan=True, rtol=2e-4, atol=2e-4)
    assert len(programs) == 1, caplog.text
    unused = {*rules.RULES, *elementwise.EXPRESSIONS} - used
    assert not unused


def random_program(seed):
    """Views, writes in place and broadcasts, which decide what may be fused, dropped or overwritten."""
    pick = random.Random(seed).randrange
    return [(pick(13), pick(known), pick(known), pick(15)) for known in range(3, 63)]


def run_program(steps, state, x):
    pool = [x.clone(), state, x.T * 2]
    for kind, a, b, row in steps:
        a, b = pool[a], pool[b]
        if kind < 4:
            result = (a + b, a * b.T, a.tanh(), a - b[row])[kind].clamp(-3, 3)
        elif kind == 4:
            result = a.T
        elif kind == 5:
            result = a.mul_(0.5).add_(b.sin())
        elif kind == 6:
            a[row].add_(a[row + 1], alpha=0.5)
            result = a
        elif kind == 7:
            a[:, row : row + 2] = b[row : row + 2].T.cos()
            result = a
        elif kind == 8:
            result = (a @ b / 16).tanh()
        elif kind == 9:
            result = a - b.mean(row % 2, keepdim=True)
        elif kind == 10:
            result = a.sort(row % 2).values  # Torch runs this one.
        elif kind == 11:
            result = torch.cat([a[row:], b[:row]])
        else:
            result = a.copy_(b * 0.5 + 0.1)
        pool.append(result)
    return pool[3::5]


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 40))])
def test_a_random_program_gives_what_torch_does(seed, programs):
    torch.manual_seed(seed)
    inputs, results = torch.randn(3, 16, 16), []
    steps = random_program(seed)
    for compiles in (False, True):
        state = torch.ones(16, 16).tril()
        step = Accelerator(compiles)(partial(run_program, steps, state))
        results.append([[own.clone() for own in (*step(x), state)] for x in inputs])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(programs) == 1


@pytest.mark.parametrize("library", [blas.of_torch, blas.of_numpy, lambda: blas.Blas("none")])
def test_each_library_multiplies_as_numpy_does(library, monkeypatch, programs):
    if (found := library()) is None:
        pytest.skip("this build lacks it")
    monkeypatch.setattr(blas, "chosen", lambda: found)
    monkeypatch.setattr(products, "_MOST_CACHED", 0)
    torch.manual_seed(0)
    left, right = torch.randn(2, 150, 150)

    def factors(x, y):
        sides = [(z[:70, :40], z.T[:70, :40], z[1:141:2, :80:2], z[0, :40].expand(70, -1)) for z in (x, y)]
        return [(x, y), *((a, b.T) for a in sides[0] for b in sides[1])]

    results = Accelerator(compiles=True)(lambda x, y: [a @ b for a, b in factors(x, y)])(left, right)
    for result, (a, b) in zip(results, factors(left, right), strict=True):
        assert abs(result.numpy() - a.double().numpy() @ b.double().numpy()).max() < 1e-4
    assert bool(programs[0].in_torch) == (found.name == "none")


# Rows, inner size and columns, on each side of a vector's width, a tile's, and the limit for a thin product.
SHAPES = [(1, 5, 64), (3, 33, 70), (67, 20, 12), (21, 1, 17), (70, 37, 2), (9, 9, 9), (66, 18, 131)]


def assert_products_are_right(shapes, programs):
    def layouts(z, rows, columns):
        return z[1 : rows + 1, 1 : columns + 1], z.mT[:rows, :columns]

    def step(x, y):
        return [
            (a @ b + y[0, :columns]).relu()
            for rows, inner, columns in shapes
            for a, b in zip(layouts(x, rows, inner), layouts(y, inner, columns)[:: (-1) ** rows], strict=True)
        ]

    left, right = torch.randn(2, 140, 140, generator=torch.Generator().manual_seed(0))
    results = Accelerator(compiles=True)(step)(left, right)
    for result, wanted in zip(results, step(left.double(), right.double()), strict=True):
        assert (result - wanted).abs().max() < 1e-4
    assert programs[0].in_torch == []


def test_products_in_registers_are_right_at_the_edges_of_their_tiles(programs):
    assert_products_are_right(SHAPES, programs)


@pytest.mark.slow
@pytest.mark.skipif("-march=native" not in cache._FLAGS, reason="these flags are x86's")
@pytest.mark.parametrize("flag", ["-mavx2", "-mno-avx512f", "-mno-avx"])
def test_products_of_any_shape_are_right_for_each_width_of_vector(flag, programs, monkeypatch):
    monkeypatch.setattr(cache, "_FLAGS", [*cache._FLAGS, flag])
    monkeypatch.setenv("CXX", f"c++ -DVARIANT{flag.replace('-', '_')}")
    pick = random.Random(flag).choice
    sizes = [1, 2, 4, 7, 8, 9, 15, 16, 17, 24, 31, 48, 63, 64, 65, 80, 128, 139]
    assert_products_are_right([(pick(sizes), pick(sizes), pick(sizes)) for _ in range(30)], programs)


def test_a_loop_after_a_product_may_overwrite_a_factor(programs):
    def step(x, y):
        left, right = x.clone(), y.clone()
        return [right.add_(x @ right), left.mul_(left.T @ y)]

    x, y = torch.randn(2, 18, 18)
    torch.testing.assert_close(Accelerator(compiles=True)(step)(x, y), step(x, y), rtol=1e-4, atol=1e-4)
    assert len(programs) == 1


def test_tanh_is_within_five_units_of_the_last_place_and_never_past_one():
    sizes = torch.cat([torch.logspace(-30, 30, 50_000), torch.linspace(0, 12, 200_000), torch.tensor([INF])])
    x = torch.cat([sizes, -sizes])
    found, wanted = Accelerator(compiles=True)(torch.tanh)(x), x.double().tanh()
    unit = wanted.abs().float().nextafter(torch.tensor(INF)) - wanted.abs().float()
    assert ((found - wanted).abs() <= 5 * unit).all() and found.abs().max() == 1
    assert torch.equal(found.signbit(), x.signbit())


def test_steps_that_differ_only_in_floats_share_a_build(monkeypatch):
    sources, build = [], cache.library
    monkeypatch.setattr(cache, "library", lambda source: sources.append(source) or build(source))

    def step(a, b, x):
        return (x * a).clamp(-b, b), x.double().lerp(x.double() ** 2, b), x > a

    x = torch.linspace(-3, 3, 40)
    for a, b in ((0.5, 0.5), (0.1, 1.0), (1e39, 0.0)):
        torch.testing.assert_close(Accelerator(compiles=True)(partial(step, a, b))(x), step(a, b, x))
    assert len({source for source in sources if "KERNEL" in source}) == 1


@pytest.mark.skipif(not blas.thread_pool(), reason="this torch has no OpenMP")
def test_threads_share_large_kernels_and_change_only_what_blas_computes(monkeypatch):
    sources, build = [], cache.library
    monkeypatch.setattr(cache, "library", lambda source: sources.append(source) or build(source))

    def step(x, y):
        own = [
            (x * 1e-20 * 1e-20).exp() + x.sin(),
            x * 1e-20 * 1e-20,
            (x + y[0]).sum(1),
            (x @ y[:, :70]).tanh(),
        ]
        return own, [x @ y, y.T @ y]

    x, y = torch.randn(2, 301, 301, generator=torch.Generator().manual_seed(0))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(Accelerator(compiles=True)(step)(x, y))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    torch.testing.assert_close(results[1], step(x, y), rtol=1e-4, atol=1e-3)
    counts = [source.count("\nshare(") for source in sources if "KERNEL" in source]
    assert counts[0] == 0 and counts[1] >= 6


def test_a_bad_index_or_divisor_raises_as_in_torch():
    step = Accelerator(compiles=True)(lambda x, places, divisor: x[places % divisor])
    x, places, five = torch.arange(3.0), torch.tensor([2, 4]), torch.tensor(5)
    assert step(x, places // 2, five).tolist() == [1, 2]
    with pytest.raises(IndexError):
        step(x, places, five)
    with pytest.raises(ZeroDivisionError):
        step(x, places, five * 0)


def test_draws_are_those_of_eager_code_and_an_argument_is_changed_in_place():
    def step(generator, x):
        x.add_(torch.randn(3) + torch.rand_like(x) + torch.randint(2, 9, (3,)) + functional.dropout(x))
        own = torch.randint(2**62, (3,), generator=generator), torch.randn(20, generator=generator)
        return [
            *own,
            torch.multinomial(x.softmax(0), 2),
            torch.rand(2, dtype=torch.float64),
            torch.randperm(9),
        ]

    results = []
    for compiles in (False, True):
        torch.manual_seed(0)
        x, wrap = torch.zeros(3), Accelerator(compiles)
        wrapped = wrap(partial(step, torch.Generator().manual_seed(1)))
        results.append([wrapped(x), wrapped(x), x, torch.rand(1)])
    torch.testing.assert_close(*results)
    assert [history["eager"] for history in wrap.histories.values()] == [None]


def test_compiled_code_leaves_tiny_numbers_to_other_code():
    Accelerator(compiles=True)(torch.neg)(torch.ones(1))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_operations_in_place_that_read_what_they_write_and_ranges_with_tensors_as_ends(programs):
    def step(x):
        shifted, square = x.clone(), x[:, :4].clone()
        shifted[:, :-1] = shifted[:, 1:]
        products = (
            square.clone().addmm_(square, square),
            square[None].clone().baddbmm_(square[None], square[None]),
        )
        return [shifted, *products, x.clone().cumsum_(1), square.mul_(square), torch.linspace(0, x.max(), 5)]

    compiled = Accelerator(compiles=True)(step)
    for x in torch.randn(2, 4, 70):
        torch.testing.assert_close(compiled(x), step(x))
    assert len(programs) == 1


def test_programs_share_a_build_only_if_their_operations_and_numbers_are_the_same():
    builds, x = Builds(), torch.tensor([1.0, -2.0, 3.0])

    def step(weights, generator, number, x):
        return 1 / (x * number) + weights * torch.rand(3, generator=generator)

    for seed, (number, count) in enumerate([(2.0, 1), (2.0, 1), (0.0, 2), (-0.0, 3), (2.0, 3)]):
        own, twin = (partial(step, x + seed, torch.Generator().manual_seed(seed), number) for _ in range(2))
        trace = GuardedTrace(own, ((x,), {}), {}, False).recording.trace
        torch.testing.assert_close(Program(trace, builds=builds)(), [twin(x)])
        assert len(builds) == count


def test_blocks_of_rows_give_the_bits_of_single_tiles(monkeypatch):
    def step(x, y):
        return (x[:70, :200] @ y[:200, :171]).tanh(), x[:, :130].T @ y[:, :149], x[:64] @ y[:, :145]

    x, y = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    in_blocks = Accelerator(compiles=True)(step)(x, y)
    torch.testing.assert_close(in_blocks, step(x, y), rtol=1e-4, atol=1e-3)
    monkeypatch.setattr(source, "_LARGE_FACTOR", 2**30)
    torch.testing.assert_close(in_blocks, Accelerator(compiles=True)(step)(x, y), rtol=0, atol=0)
