"""Generated textures, and helpers that many tests share."""

import numpy as np
import torch
from PIL import Image
from scipy import ndimage


def texture(kind, seed=0, height=64, width=64):
    """A uint8 RGB texture. Those of one `kind` share their statistics."""
    style, random = np.random.RandomState(kind), np.random.RandomState(1000 * kind + seed + 7)
    noise = random.standard_normal((height, width, 3))
    smooth = ndimage.gaussian_filter(noise, (0.5 + kind % 3 * 0.8, 2.1 - kind % 4 * 0.5, 0), mode="wrap")
    mixed = smooth / smooth.std() @ (0.6 + 0.4 * style.standard_normal((3, 3)))
    return np.clip(128 + (10 + kind % 5 * 6) * mixed + 2 * noise, 0, 255).astype(np.uint8)


def textures(kinds=3, each=4, **size):
    return np.stack([texture(kind, seed, **size) for kind in range(kinds) for seed in range(each)])


def write_folder(root, kinds=3, each=4, **size):
    for kind in range(kinds):
        (root / f"kind{kind}").mkdir(parents=True)
        for seed in range(each):
            Image.fromarray(texture(kind, seed, **size)).save(root / f"kind{kind}" / f"{seed}.png")
    return root


def assert_close(actual, expected, tolerance=1e-3):
    actual, expected = (torch.as_tensor(x).cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_index(actual, expected, tolerance=1e-3):
    assert actual.keys == expected.keys
    assert_close(actual.pairwise(), expected.pairwise(), tolerance)


def assert_same_rows(actual, expected):
    """The same keys with the same features, in any order."""
    assert sorted(actual.keys) == sorted(expected.keys)
    order = [actual.keys.index(key) for key in expected.keys]
    assert_close(actual.pairwise().cpu()[order][:, order], expected.pairwise())
