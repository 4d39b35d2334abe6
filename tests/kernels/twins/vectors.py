import torch
from torch.nn.functional import pad

import gpuret
from gpuret.kernels import vectors
from gpuret.search.engine import Request
from tests.kernels.twins import Case, fused, unfused
from tests.pictures import assert_close, textures
from tests.vectors import assert_exact, brute_force, engine_of, random_vectors, table_of


def by_group(values):
    return pad(values, (0, -values.shape[1] % vectors.GROUP), value=torch.inf).unflatten(1, (-1, vectors.GROUP))


def check_group_bounds(device):
    from gpuret.kernels.fused import vectors as kernels

    cases = [(259, 70, 64, True), (3, 2113, 65, True), (1, 1, 3, True), (5, 130, 90, True), (5, 130, 101, True)]
    for rows, columns, dims, coarse in [*cases, (131, 65, 33, False)]:
        x, y = (1000 + 30 * random_vectors(n, dims, seed).to(device) for seed, n in enumerate((rows, columns)))
        squares = by_group(brute_force(x, y).square()).amin(2)
        bounds, twin = kernels.group_minima(x, y, True, coarse), vectors.group_minima.__wrapped__(x, y, True, coarse)
        longest = (torch.cat([x, y]) - vectors.centre_of(x)).square().sum(1).max()
        assert (bounds < squares).all() and (twin < squares).all()
        assert (bounds - twin).abs().max() <= 4 * kernels.slack(dims, coarse) * longest


def check_bounds_hold_for_degenerate_rows(device):
    from gpuret.kernels.fused import vectors as kernels

    plain = random_vectors(70, 20).to(device)
    scales = torch.logspace(-30, 30, 70, device=device)[:, None]
    rounded_down = torch.zeros_like(plain)  # each number loses as much in float16 as one can
    rounded_down[-9:] = 1 + 2**-11
    for x in (plain * scales, plain * scales.clamp(1e-3, 1e9), plain * 1e-20, plain * 0, rounded_down):
        y = x.repeat_interleave(vectors.GROUP, 0)[: 20 * vectors.GROUP] if x is rounded_down else x.flip(0)
        squares = by_group(brute_force(x, y).square()).amin(2)
        for operation in (kernels.group_minima, vectors.group_minima.__wrapped__):
            assert all((operation(x, y, True, coarse) < squares).all() for coarse in (True, False))


def check_group_products(device):
    from gpuret.kernels.fused import vectors as kernels

    x, y = random_vectors(7, 380).to(device), random_vectors(67, 380, 1).to(device)
    expected = by_group(x.double() @ y.double().T).amin(2)
    for operation in (kernels.group_minima, vectors.group_minima.__wrapped__):
        assert_close(operation(x, y, False, True), expected, 1e-4)  # plain TF32 would be wrong by 1e-2


def check_group_members(device):
    from gpuret.kernels.fused import vectors as kernels

    rows, groups = torch.tensor([[2, 0, 2], [1, 1, 0]], device=device)
    for dims in (3, 64, 65):
        x, y = random_vectors(3, dims).to(device), random_vectors(67, dims, 1).to(device)
        y[5], y[6] = x[2], 1e30
        assert (kernels.group_members(x, y, rows, groups, True)[2] < brute_force(x, y)[2, :64].square()).all()
        y[6] = 0
        for squares in (True, False):
            arguments = (x, y, rows, groups, squares)
            assert_close(kernels.group_members(*arguments), vectors.group_members.__wrapped__(*arguments), 1e-5)


def check_float64_is_centred_before_it_is_rounded(device):
    from gpuret.kernels.fused import vectors as kernels

    far = [1e9 + random_vectors(n, 70, n).to(device).double() for n in (5, 130)]
    near = [random_vectors(n, 70, n).to(device) for n in (5, 130)]
    rows, groups = torch.tensor([[2, 0], [1, 0]], device=device)
    for x, y in (far, (near[0].double(), near[1]), (near[0], near[1].double())):
        squares = by_group(brute_force(x, y).square())
        for coarse in (True, False):
            gap = squares.amin(2) - kernels.group_minima(x, y, True, coarse)
            assert gap.min() > 0 and gap.max() < 0.5
        assert_close(kernels.group_members(x, y, rows, groups, True), squares[rows, groups], 1e-4)
        assert_close(kernels.exact_distances(x, y), brute_force(x, y), 1e-6)


def check_exact_distances(device):
    from gpuret.kernels.fused import vectors as kernels

    for scale in (1e-25, 1e25):
        x, y = scale * random_vectors(33, 7).to(device), scale * random_vectors(35, 7, 1).to(device)
        torch.testing.assert_close(kernels.exact_distances(x, y), brute_force(x, y).float(), rtol=2e-7, atol=0)


def check_whole_searches(device):
    x = 50 + random_vectors(1200, 65).to(device)
    index = gpuret.Index.build(textures(3, 2), gpuret.Copula(samples=32), gray=True, device=device)
    with unfused():
        expected = index.knn(2, shortlist=3)
    with fused():
        for request in (Request(2), Request(radius=8.5)):
            assert_exact(engine_of(x).search(table_of(x[:2] + 0.1), request), x[:2] + 0.1, x, request)
        assert torch.equal(index.knn(2, shortlist=3).indices, expected.indices)


def compile_cases():
    from gpuret.kernels.fused import vectors as kernels

    cases = [Case(kernels.exact_kernel, {"DIMS": 65, "SIDE": kernels.EXACT_SIDE}, {}, {})]
    coarse = [(dims, True, True) for dims in (8, 64, 65, 96, 1024)]
    for dims, squares, half in [*coarse, (65, True, False), (380, False, False)]:
        kind = "*fp16" if half else "*fp32"
        minima = kernels.minima_constants(dims, squares, half)
        cases.append(
            Case(
                kernels.minima_kernel,
                minima,
                kernels.minima_options(minima, half, 90),
                {"x": kind, "y": kind},
                not half,
            )
        )
        if dims in (64, 65, 380):
            cases.append(Case(kernels.pack_kernel, kernels.pack_constants(dims, squares, half), {}, {"packed": kind}))
    longs = {"rows": "*i64", "groups": "*i64"}
    for dims, squares in [(64, True), (65, True), (1024, True), (380, False)]:
        cases.append(Case(kernels.members_kernel, kernels.members_constants(dims, squares), {}, longs))
    doubles = dict.fromkeys(["source", "centre", "x", "y", "a", "b"], "*fp64")
    return [
        *cases,
        Case(kernels.pack_kernel, kernels.pack_constants(384, True, True), {}, doubles | {"packed": "*fp16"}),
        Case(kernels.members_kernel, kernels.members_constants(384, True), {}, doubles | longs),
        Case(kernels.exact_kernel, {"DIMS": 65, "SIDE": kernels.EXACT_SIDE}, {}, doubles),
    ]
