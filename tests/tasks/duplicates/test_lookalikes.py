"""Pictures that look alike and are not copies: none may be dropped, and they are listed for review."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from gpuret import duplicates
from tests.pictures import textures
from tests.tasks.duplicates import encoded, form, scene, text


def assert_only_similar(*pictures):
    found = duplicates(list(pictures))
    assert (found.groups, found.similar) == ([], [list(map(str, range(len(pictures))))])


SAVINGS = {
    "as it is": lambda image: image,
    "compressed": lambda image: encoded(image, quality=70),
    "shrunk": lambda image: image.resize((image.width * 4 // 5, image.height * 4 // 5)),
    "cropped": lambda image: image.crop((7, 5, image.width - 3, image.height)),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("amounts", [("1358.00", "1368.00"), ("13.58", "13 58"), ("1358", "")])
def test_one_character_of_a_form_tells_it_from_its_copy(saving, amounts):
    first, second = map(form, amounts)
    assert_only_similar(first, SAVINGS[saving](second))
    if saving != "as it is":
        assert duplicates([SAVINGS[saving](first), first]).groups == [["1", "0"]]


@pytest.mark.slow
def test_one_digit_on_a_full_page():
    first, second = (form(amount, (2480, 3508), 30) for amount in ("1358.00", "1368.00"))
    found = duplicates([encoded(page, quality=quality) for page, quality in [(first, 90), (second, 80), (first, 70)]])
    assert (found.groups, found.similar) == ([["0", "2"]], [["0", "1"]])


def test_a_longer_receipt_is_not_a_shorter_one_in_a_border():
    short = form("", (400, 420))
    longer = text(ImageOps.expand(short, (0, 0, 0, 24), "white"), (30, 400), "Discount 12.00")
    assert_only_similar(short, longer)


def test_captions_on_a_photo_and_in_its_border():
    photo = scene(0, 200, 260)
    assert_only_similar(photo, *(text(photo, (90, 170), f"12:07:3{second}", colour="white") for second in (5, 6)))
    barred = ImageOps.expand(photo, (0, 24), "black")
    assert_only_similar(photo, *(text(barred, (90, 230), f"caption {number}", 11, "white") for number in (5, 6)))


def test_a_time_stamp_on_a_photo_of_half_the_size():
    first, second = (text(scene(0, 200, 260), (90, 170), f"12:07:3{second}", colour="white") for second in (5, 6))
    assert_only_similar(first, second.reduce(2))
    assert duplicates([first.reduce(2), first]).groups == [["1", "0"]]


def test_bars_of_other_colours_on_one_canvas():
    assert_only_similar(*(ImageOps.expand(form("38"), (0, 30), colour) for colour in ("red", "green")))


@pytest.mark.parametrize(
    "change", [(14, 14, 14), (40, -20, 0)], ids=["a faint stain", "a colour of the same luminance"]
)
def test_a_small_patch(change):
    pixels = np.asarray(scene(0)).astype(int)
    pixels[50:62, 70:82] += change
    assert_only_similar(scene(0), pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("saving", [np.asarray, encoded, lambda image: encoded(image, quality=97)])
def test_shots_by_a_fixed_camera_differ_in_their_noise(saving):
    random, still = np.random.default_rng(0), np.asarray(scene(0).resize((320, 240)), float)
    shots = [(still + random.normal(0, 2.5, (240, 320, 1))).clip(0, 255).astype(np.uint8) for _ in range(3)]
    assert_only_similar(*(saving(Image.fromarray(one)) for one in shots))


def test_a_second_exposure_is_no_brightened_crop():
    random, still = np.random.default_rng(0), np.asarray(scene(0).resize((320, 240)).convert("L"), float)
    first, second = (
        (gain * still + random.normal(0, 2, still.shape)).clip(0, 255).astype(np.uint8) for gain in (1, 0.7)
    )
    assert_only_similar(first, second[6:, 4:])


def test_one_product_in_three_colours():
    gray = scene(0).convert("L")
    colours = [ImageOps.colorize(gray, "black", "white", colour) for colour in ("red", "blue", "green")]
    assert_only_similar(*colours)
    assert_only_similar(*(ImageOps.colorize(gray, "black", "white", colour) for colour in ("#908070", "#708090")))
    assert duplicates([colours[0].convert("L"), colours[0]]).groups == [["1", "0"]]
    assert_only_similar(colours[0], colours[0].convert("L").point(lambda level: 0.7 * level))


def test_masks_of_0_and_1_are_judged_in_their_own_range():
    masks = [(np.asarray(scene(seed).convert("L")) > 120).astype(np.uint8) for seed in range(4)]
    assert duplicates(masks).groups == []
    labels = np.where(np.arange(160) < 20, 255, masks[0]).astype(np.uint8)
    for mask in (masks[0], labels):
        changed = mask.copy()
        changed[60:66, 80:86] ^= 1
        assert duplicates([mask, changed]).groups == []


@pytest.mark.parametrize("saving", [np.asarray, encoded])
def test_a_turned_or_scaled_sign_is_another_sign(saving):
    signs = [Image.new("RGB", (96, 96), "white") for _ in range(2)]
    for sign, scale in zip(signs, (1, 0.8)):
        corners = 48 + scale * np.array([(-30, -8), (5, -8), (5, -24), (34, 0), (5, 24), (5, 12), (-30, 12)])
        ImageDraw.Draw(sign).polygon(corners.ravel().tolist(), "blue")
    signs += [ImageOps.mirror(signs[0]), signs[0].rotate(90)]
    assert duplicates(list(map(saving, signs))).groups == []


def test_one_mark_in_two_places():
    masks = [Image.new("L", (128, 128)) for _ in range(2)]
    for mask, left in zip(masks, (30, 42)):
        ImageDraw.Draw(mask).polygon([(left, 30), (left + 50, 45), (left + 20, 90), (left + 25, 50)], 255)
    assert duplicates(masks).groups == []


@pytest.mark.parametrize("box", [(0, 0, 128, 192), (64, 48, 192, 144), (90, 20, 218, 116), (20, 30, 196, 164)])
def test_a_crop_to_a_half_is_similar(box):
    assert_only_similar(scene(0, 192, 256), scene(0, 192, 256).crop(box))


def test_two_copies_that_each_have_something_are_both_kept():
    image = scene(0, 180, 240)
    assert_only_similar(image.resize((160, 120)), image.crop((30, 20, 240, 180)))
    assert_only_similar(image.convert("L"), image.crop((30, 20, 240, 180)))
    assert_only_similar(image.crop((0, 0, 220, 180)), image.crop((20, 0, 240, 180)))


def test_patches_of_one_material_are_not_even_similar():
    random = np.random.default_rng(0)
    stripes = 128 + 60 * np.sin(np.arange(64) * 0.7) + 6 * random.standard_normal((12, 64, 64))
    ramps = [np.tile(np.linspace(low, 200, 64), (64, 1)) for low in (0, 100)]
    found = duplicates([*textures(3, 12), *stripes.astype(np.uint8), *np.uint8(ramps)])
    assert (found.groups, found.similar) == ([], [])


def test_a_faint_texture_is_found_after_compression_has_taken_its_detail():
    random = np.random.default_rng(0)
    grains = [ndimage.gaussian_filter(random.standard_normal((128, 128)), (1.5, 30)) for _ in range(4)]
    woods = [
        Image.fromarray((150 + 5 * one / one.std() + random.normal(0, 2, one.shape)).astype(np.uint8)) for one in grains
    ]
    found = duplicates([*woods, *(encoded(one.resize((90, 90)), quality=35) for one in woods)])
    assert sorted(found.groups + found.similar) == [[str(number), str(number + 4)] for number in range(4)]


def test_a_slow_pan_drops_nothing():
    wide = scene(0, 120, 300)
    found = duplicates([wide.crop((left, 0, left + 120, 120)) for left in range(0, 180, 12)])
    assert found.groups == [] and sum(map(len, found.similar)) == 15


def test_real_second_shots_are_kept(data):
    """KTH-TIPS shows one piece of a material from nine distances, and under three lights."""
    found = duplicates(data / "kth_tips_gray" / "sponge")
    assert found.groups == [] and found.similar
