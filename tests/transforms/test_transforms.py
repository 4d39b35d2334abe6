import numpy as np
import pytest
import pywt
import torch
from pytorch_wavelets import DTCWTForward
from scipy import ndimage

from gpuret.transforms.dtcwt import dtcwt, dtcwt_log_magnitudes
from gpuret.transforms.dwt import dwt
from gpuret.transforms.gabor import GaborBank

SIZES = [(128, 128), (37, 51), (16, 18), (250, 331), (601, 34), (33, 1022)]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def relative_error(actual, expected):
    expected = torch.as_tensor(expected)
    return float((actual.cpu() - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("size", SIZES)
def test_dtcwt_equals_pytorch_wavelets(size, device):
    x = noise(2, 3, *size)
    for level, expected in enumerate(DTCWTForward(J=4, biort="near_sym_b", qshift="qshift_b")(x)[1], 1):
        assert relative_error(torch.stack(dtcwt(x.to(device), level), -1), expected) < 1e-5
        power = (2 * dtcwt_log_magnitudes(x.to(device), level)).exp()
        assert relative_error(power, expected.square().sum(-1)) < 1e-5


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("wavelet", ["haar", "db2", "bior4.4"])
@pytest.mark.parametrize("size", SIZES)
def test_dwt_equals_pywavelets(size, wavelet, device):
    x = noise(2, *size)
    for level in (1, 2, 3):
        expected = np.stack(pywt.wavedec2(x.numpy(), wavelet, level=level)[1], 1)
        assert relative_error(dwt(x.to(device), wavelet, level), expected) < 1e-5


def test_a_lone_float64_plane_is_transformed_in_float64(device):
    x = noise(37, 51).double()
    expected = np.stack(pywt.wavedec2(x.numpy(), "db2", level=2)[1])
    assert relative_error(dwt(x.to(device), "db2", 2), expected) < 1e-13
    power = sum(part.square() for part in dtcwt(x.to(device), 2))
    assert relative_error((2 * dtcwt_log_magnitudes(x.to(device), 2)).exp(), power.cpu()) < 1e-13


@pytest.mark.parametrize("size", [(32, 45), (70, 61)])
def test_gabor_responses_equal_direct_filtering(size, device):
    bank, x = GaborBank(), noise(1, *size)
    for scale in range(bank.scales):
        expected = [ndimage.correlate(x[0].double().numpy(), kernel, mode="mirror") for kernel in bank.kernels(scale)]
        assert relative_error(bank.responses(x.to(device), scale)[0], np.stack(expected)) < 1e-5


def test_gabor_filters_peak_at_their_frequencies_and_touch_at_half_peak():
    bank = GaborBank(scales=3, low=0.05, high=0.2)
    frequencies = np.fft.rfftfreq(4096)
    gains = [abs(np.fft.rfft(bank.kernels(scale)[0].sum(0), 4096)) for scale in range(3)]
    assert [frequencies[gain.argmax()] for gain in gains] == pytest.approx([0.2, 0.1, 0.05], rel=0.02)
    assert np.minimum(gains[0], gains[1]).max() / gains[0].max() == pytest.approx(0.5, abs=0.02)
    assert GaborBank().ratio == pytest.approx(3.13, abs=0.01)
    assert abs(bank.kernels(1).sum((1, 2))).max() < 1e-12
