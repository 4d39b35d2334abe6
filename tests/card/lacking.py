"""Operations that PyTorch has on a CPU and lacks on CUDA.

The types are those by which the CPU and CUDA entries of PyTorch's own table of operators (OpInfo) differ in 2.11.
That table leaves out the wide unsigned types.
"""

import math

import torch

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
_HALVES = {torch.float16, torch.bfloat16}
_PRODUCTS = """matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner tensordot addmm addmm_ addmv addmv_ addbmm baddbmm
    baddbmm_ linear bilinear linalg_multi_dot"""
_FILTERS = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d avg_pool1d avg_pool2d avg_pool3d
    max_pool2d max_pool3d"""
_TYPES = dict.fromkeys([*_PRODUCTS.split(), *_FILTERS.split()], _INTEGERS)
_TYPES |= dict.fromkeys(["igamma", "igammac", "angle", "histc"], _HALVES)
_TYPES |= dict.fromkeys(["histogram", "histogramdd"], {torch.float32, torch.float64})  # noqa: RUF024
_SHARED_FLOATS = (48 << 10) // 4


def check(name, given, arguments, keywords):
    """Raise if CUDA cannot do this call. `given` are the tensors among its arguments."""
    dtype = given[0].dtype
    if dtype in _TYPES.get(name, ()) or _lacks_by_arguments(name, dtype, given, arguments, keywords):
        raise NotImplementedError(f"simulated: {name} is not implemented for {dtype} on CUDA")
    if name.startswith(("mkldnn", "_linear_pointwise")):
        raise NotImplementedError(f"simulated: {name} has no CUDA kernel")
    if name == "interpolate" and keywords.get("antialias") and _filter_floats(given[0], **keywords) > _SHARED_FLOATS:
        raise RuntimeError("simulated: Please reduce the scale factor. Too much shared memory required")


def _lacks_by_arguments(name, dtype, given, arguments, keywords):
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        return dtype in _WIDE_UNSIGNED and any(isinstance(one, list) or getattr(one, "ndim", 0) for one in index)
    if name == "interpolate":
        return dtype == torch.uint8 and keywords.get("mode") in ("bilinear", "bicubic")
    if name.startswith("scatter_reduce"):
        return dtype == torch.bool
    return name == "einsum" and dtype in _INTEGERS and len(given) > 1


def _filter_floats(x, size, mode, **_):
    """The shared memory of the smallest block of an antialiased resize, as in UpSampleBilinear2d.cu."""
    support = 2 if mode == "bicubic" else 1
    down, across = (2 * math.ceil(support * max(1, old / new)) + 1 for old, new in zip(x.shape[2:], size))
    return 33 * down + 32 * across
