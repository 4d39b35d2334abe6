"""What a target picture has where it does not show its source: plain borders and corners, or more of the scene."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpuret.tasks.duplicates.planes import (
    CORNERS,
    Size,
    beyond_edges,
    from_the_edges,
    grid,
    luminance,
    on_device,
    resampled,
    widened,
)
from gpuret.tasks.duplicates.sketches import PLAIN, Sketches

_EDGE = 2.0  # pixels on either side of a picture's edge that may be blended with a border
_LEAST_SHARE = 0.002  # of the target, for anything to count


Share = TypeVar("Share", Tensor, float)


class Borders(NamedTuple):
    """A target's plain colours, each (3, 1, 1). One border may lie inside another."""

    inner: Tensor
    """Just beyond the source's edges."""
    outer: Tensor
    """At the target's corners."""
    masks: Tensor
    """(2, h, w) over the whole target: 1 where it may have the inner colour, and where the outer."""

    def around(self, planes: Tensor, wanted: Tensor, warp: np.ndarray, placing: np.ndarray) -> Tensor:
        """The source's `planes` (C, h, w) in these borders, for the window of the target that shows `wanted`.

        `placing` leads from that window to the target, and `warp` on to the source.
        """
        size = wanted.shape[1], wanted.shape[2]
        beyond = beyond_edges(warp @ placing, size, wanted.device)
        has_inner, has_outer = resampled(self.masks, grid(placing, size, wanted.device), "nearest") > 0
        inner, outer = self.inner[: len(wanted)], self.outer[: len(wanted)]
        planes = _blended(torch.where(beyond > _EDGE, inner, planes), inner, wanted, has_inner | (beyond > -_EDGE))
        return _blended(planes, outer, wanted, has_outer)


class Outline(NamedTuple):
    """How a target's outline relates to its source's."""

    borders: Borders | None
    shared: float
    """The share of the target that shows the source."""
    is_framed: bool
    """Whether it has a border that stands out from the picture."""
    is_wider: bool
    """Whether it shows more of the scene, though that may be only sky."""
    overhangs: bool
    """Whether it reaches past the source's edges, with nothing to mark them."""


def outlines(
    targets: Sketches, drawn: Tensor, beyond: Tensor, in_source: Tensor, warps: np.ndarray, sources: Sequence[Size]
) -> list[Outline]:
    """The outlines of B targets against sources of those sizes. `warps` (B, 3, 3) lead from the ones to the others.

    The tensors (B, ..., S, S) lie over the targets: the source in the target's tones, `beyond_edges`, and where
    the source is not itself a border.
    """
    wanted, outer, is_outer, near_outer = targets
    gray, ring = luminance(wanted), (beyond > 1) & (beyond < 3)
    is_tilted = on_device(list(map(_is_tilted, warps)), gray.device)[:, None, None] > 0
    inner = _inner_colours(targets, ring, is_tilted)
    from_inner, from_outer = ((gray - luminance(colour)).abs_() for colour in (inner, outer))
    is_inner = from_inner < PLAIN
    is_inner &= from_the_edges((near_outer > 0) | is_inner) & is_tilted
    is_unlike, is_inside = (drawn - wanted).abs_().amax(1) > 1.5 * PLAIN, beyond < 0
    hidden, ring_of_picture = (is_outer | is_inner) & is_inside, ring & in_source
    masks = _Shares(
        *(is_inside, hidden, hidden & is_unlike, hidden & in_source, hidden & in_source & is_unlike),
        *(ring_of_picture, ring_of_picture & is_unlike & (is_outer | (from_inner < PLAIN / 2)), ring & ~is_unlike),
        (beyond > 2) & (near_outer == 0) & (from_inner > 2 * PLAIN),
        ~(is_inside | is_unlike) & (from_outer > 2),
    )
    shares = torch.stack(masks, 1).flatten(2).float().mean(2).tolist()
    verdicts = [_outline(_Shares(*row), warp, source) for row, warp, source in zip(shares, warps, sources)]

    hides = on_device([hides for _, hides, _ in verdicts], gray.device)[:, None, None] > 0
    # The blank corners of a rotation end in slivers, along a border or along the edges.
    slivers = widened(near_outer) * (~is_outer & is_tilted & hides)
    allowed = torch.stack([widened(is_inner).add_(slivers), near_outer], 1).mul_((hides | (beyond > -_EDGE))[:, None])
    for edge in (allowed[:, :, :2], allowed[:, :, -2:], allowed[..., :2], allowed[..., -2:]):
        edge += is_tilted[:, None]
    borders = map(Borders, inner, outer, allowed)
    return [one._replace(borders=found) if is_needed else one for (one, _, is_needed), found in zip(verdicts, borders)]


class _Shares(NamedTuple, Generic[Share]):
    """Parts of a target. The ring is just beyond the source's edges. The picture is the source less its border."""

    inside: Share
    hidden: Share
    """Plain, and over the source."""
    hidden_unlike: Share
    hidden_picture: Share
    hidden_picture_unlike: Share
    ring: Share
    ring_plain_unlike: Share
    ring_alike: Share
    not_plain: Share
    """Beyond the source, and in neither border's colour."""
    going_on: Share
    """Beyond the source, like its edge, and not quite flat."""


def _outline(share: _Shares[float], warp: np.ndarray, source: Size) -> tuple[Outline, bool, bool]:
    """An outline without its borders, whether these hide part of the source, and whether there are any."""
    overshoot = (abs(warp[:2] @ CORNERS) - 1) * np.array(source[::-1])[:, None] / 2  # in the source's pixels
    farthest, is_tilted = float(overshoot.max()), _is_tilted(warp)
    is_framed = share.ring_plain_unlike > max(share.ring / 2, _LEAST_SHARE)
    # A border may hide part of the source, which is then unlike it. But a page's blank margin is no border, since
    # the source is mostly blank there too; and on one canvas every pixel counts.
    hides = (is_framed or 3 * share.hidden_unlike > share.hidden) and bool(abs(overshoot).max() >= 1)
    is_framed |= hides and share.hidden_picture_unlike > max(share.hidden_picture / 2, _LEAST_SHARE)
    # The blurred edges between two borders are not plain either.
    is_wider = share.not_plain > (0.03 if is_framed else _LEAST_SHARE)
    is_wider |= share.going_on > max(_LEAST_SHARE, 0.3 * (1 - share.inside))
    overhangs = farthest > 1.5 and not (is_framed or is_tilted) and 2 * share.ring_alike >= share.ring
    outline = Outline(None, share.inside - hides * share.hidden, is_framed, is_wider, overhangs)
    return outline, hides, hides or is_tilted or farthest > 0.25


def _inner_colours(targets: Sketches, ring: Tensor, is_tilted: Tensor) -> Tensor:
    """(B, 3, 1, 1): the colour in the `ring` (B, S, S), or else the corners'. After a rotation it may be black."""
    other = ring & ~targets.plain
    share = (other.sum((1, 2)) / ring.sum((1, 2)).clamp(min=1))[:, None, None, None]
    # The pixel of the median luminance is one of the border's own, where a mean would be a blend.
    middle = torch.where(other, luminance(targets.planes), torch.nan).flatten(1).nanmedian(1).indices
    found = targets.planes.flatten(2).gather(2, middle[:, None, None].expand(-1, 3, 1))[..., None]
    is_black = (is_tilted & (luminance(targets.corner) > PLAIN))[:, None] & (share <= 0.8)
    return torch.where(share > 0.2, found, targets.corner).masked_fill_(is_black, 0)


def _is_tilted(warp: np.ndarray) -> bool:
    """Whether a warp rotates by more than about a tenth of a degree, besides any quarter turns."""
    return all(min(map(abs, row)) > 0.001 * max(map(abs, row)) for row in warp[:2, :2].tolist())


def _blended(planes: Tensor, colour: Tensor, wanted: Tensor, where: Tensor) -> Tensor:
    """Planes (C, h, w), mixed `where` (h, w) allows with as much of a colour as brings them nearest to `wanted`."""
    toward = colour - planes
    share = ((wanted - planes) * toward).sum(0).div_(toward.square().sum(0).add_(1e-3)).clamp_(0, 1).mul_(where)
    return toward.mul_(share).add_(planes)
