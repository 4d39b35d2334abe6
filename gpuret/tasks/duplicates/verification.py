"""Proposed pairs -> verdicts. The workers read a block of pairs again while the block before it is compared."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch

from gpuret.pipeline.batching import Uploader, on_stream
from gpuret.pipeline.first_look import BACKGROUNDS
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.memory import retry_in_parts
from gpuret.runtime.progress import progress
from gpuret.runtime.threads import single_core_pool
from gpuret.tasks.duplicates.comparison import EACH_HOLDS_MORE, NOT_COMPARED, AlignedPair, Verdict
from gpuret.tasks.duplicates.picture import Picture
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.ranking import File, holds_more
from gpuret.tasks.duplicates.registration import on_whole_pixels, registered
from gpuret.tasks.duplicates.rendering import Rendering, fitted
from gpuret.tasks.duplicates.sketches import Sketches, sketch_side, sketched

Question = tuple[int, int, np.ndarray]
"""Two pictures, and the likely warp from the second to the first."""

_PIXEL_BYTES = 8  # of a decoded picture, twice over, since two blocks are held
_BLOCK_PIXELS = 1 << 25
_SKETCH_BYTES = 400  # for each pixel of a pair's sketches, with their temporaries
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1 << 17, 1 << 22  # of sketches


class _Case(NamedTuple):
    """A question whose pixels must be compared."""

    side: int
    """Of its sketches."""
    position: int
    files: tuple[File, File]
    warp: np.ndarray


def verify(pictures: PictureSet, questions: Sequence[Question], resources: Resources) -> list[Verdict]:
    """A verdict for each question. Those about one picture should be near each other, so that it is read once."""
    device, stream = resources.device, Uploader(resources.device).stream
    threads = 1 if stream else min(torch.get_num_threads(), resources.cores)
    pool = single_core_pool("extract", threads)
    batch_pixels = min(
        _GPU_BATCH_PIXELS if stream else _CPU_BATCH_PIXELS, resources.count("batches", _SKETCH_BYTES * threads)
    )
    verdicts: list[Verdict | None] = [None] * len(questions)

    def work(batch: list[_Case]) -> None:
        with true_float32(), on_stream(stream):
            for case, verdict in zip(batch, _judged(batch, device)):
                verdicts[case.position] = verdict

    def cases(block: range) -> Iterator[_Case]:
        """Those of the questions that the files' inventories leave open."""
        for position in block:
            first, second = map(files.get, questions[position][:2])
            if first and second and holds_more(first, second) and holds_more(second, first):
                verdicts[position] = Verdict(None, EACH_HOLDS_MORE)
            elif first and second and first.holds.pixels is not None and second.holds.pixels is not None:
                side = sketch_side(first.holds.pixels.shape[:2], second.holds.pixels.shape[:2])
                yield _Case(side, position, (first, second), questions[position][2])

    files: dict[int, File] = {}
    running: deque[tuple[int, Future[None]]] = deque()
    most_pixels = min(_BLOCK_PIXELS, resources.count("decoded files", _PIXEL_BYTES))
    with progress("verifying", len(questions), "pairs") as bar:

        def finish(count: int) -> None:
            for _ in range(count):
                running[0][1].result()
                bar.update(running.popleft()[0])

        try:
            for numbers, block in _blocks(questions, pictures.sizes.prod(1), most_pixels):
                files = {number: files[number] for number in numbers & files.keys()}
                files |= pictures.files(sorted(numbers - files.keys()), with_pixels=True)
                earlier = len(running)
                for side, alike in groupby(sorted(cases(block), key=lambda case: case.side), lambda case: case.side):
                    while batch := list(islice(alike, max(1, batch_pixels // side**2))):
                        running.append((len(batch), pool.submit(retry_in_parts, work, batch, _halves)))
                finish(earlier)
            finish(len(running))
        finally:
            wait([batch for _, batch in running if not batch.cancel()])
    return [verdict or Verdict(None, NOT_COMPARED) for verdict in verdicts]


def _judged(cases: list[_Case], device: torch.device) -> Iterator[Verdict]:
    """A verdict for each of some cases with one side. A pair with transparency is tried on each background."""
    files = {file.number: file for case in cases for file in case.files}
    pixels = {number: torch.tensor(file.holds.pixels, device=device) for number, file in files.items()}
    picture = cache(lambda number, background: Picture(pixels[number], background))
    clear = [sum(file.holds.has_transparency for file in case.files) for case in cases]
    tried = [(case, background) for case, count in zip(cases, clear) for background in BACKGROUNDS[: 1 + bool(count)]]
    firsts, seconds = ([picture(case.files[side].number, background) for case, background in tried] for side in (0, 1))

    count, sketches = len(tried), sketched(firsts + seconds, cases[0].side)
    rough = np.stack([case.warp for case, _ in tried])
    warps = registered(sketches.take(slice(count)), sketches.take(slice(count, None)), rough)
    forward, backward = [], []
    for first, second, warp in zip(firsts, seconds, warps):
        exact = on_whole_pixels(warp, first.size, second.size)
        forward.append(Rendering(first, warp if exact is None else exact, is_resampled=exact is None))
        backward.append(forward[-1]._replace(source=second, warp=np.linalg.inv(forward[-1].warp)))
    # Each first picture is made from its second, and then each second from its first.
    fits = fitted(backward + forward, Sketches(*(column.roll(count, 0) for column in sketches)), sketches)

    found = (AlignedPair(case.files, both).verdict() for (case, _), both in zip(tried, zip(fits, fits[count:])))
    for transparent in clear:
        verdicts = list(islice(found, 1 + bool(transparent)))
        # A flattened copy has one of the backgrounds. Two cut-outs are copies only if they agree on both.
        yield (max if transparent == 2 else min)(verdicts, key=lambda verdict: verdict.kept is None)


def _halves(batch: list[_Case]) -> list[list[_Case]]:
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]] if len(batch) > 1 else []


def _blocks(questions: Sequence[Question], areas: np.ndarray, most_pixels: int) -> Iterator[tuple[set[int], range]]:
    """Runs of questions, each with its pictures, whose `areas` (N,) stay within `most_pixels` unless it is one pair."""
    numbers, start, pixels = set[int](), 0, 0
    for position, (first, second, _) in enumerate(questions):
        if numbers and pixels + sum(areas[number] for number in {first, second} - numbers) > most_pixels:
            yield numbers, range(start, position)
            numbers, start, pixels = set(), position, 0
        pixels += sum(areas[number] for number in {first, second} - numbers)
        numbers |= {first, second}
    yield numbers, range(start, len(questions))
