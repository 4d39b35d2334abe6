import gpuret
from tests.pictures import assert_close, textures
from tests.twins import fused, unfused


def check_dispatch(device):
    """Whole searches give the same with and without the kernels."""
    for method in (gpuret.Copula(samples=32), gpuret.WC()):
        with unfused():
            expected = gpuret.Index.build(textures(3, 1), method, gray=True, device=device).pairwise()
        with fused():
            assert_close(gpuret.Index.build(textures(3, 1), method, gray=True, device=device).pairwise(), expected)


def compile_cases():
    return []
