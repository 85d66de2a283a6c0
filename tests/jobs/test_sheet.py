"""The drawing of --sheet."""

from pathlib import Path

import numpy as np
import pytest
from helpers import photo
from PIL import Image

from iris_cli.errors import UsageError
from iris_cli.jobs import sheet
from iris_cli.jobs.sheet import Caption, Cell, draw_sheet


def flat(number, size=(128, 128)):
    Image.new("RGB", size, (number, 200, 0)).save(path := Path(f"{number}.png"))
    return path


def box(image, number):
    """Where that flat picture is: left, top, right, bottom."""
    ys, xs = np.nonzero((np.asarray(image) == (number, 200, 0)).all(axis=2))
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


def inked(image, *edges):
    return np.asarray(image.crop(edges)).max(axis=2).min() < 100


def test_a_grid_has_its_cells_in_order_under_their_headings():
    cells = [Cell(flat(number), "label" * (number == 4)) for number in range(6)]
    image = draw_sheet(cells, ["a", "", "c"], ["", "second"])
    boxes = [box(image, number) for number in range(6)]
    lefts, tops = (sorted({each[side] for each in boxes}) for side in (0, 1))
    assert boxes == [(x, y, x + 128, y + 128) for y in tops for x in lefts] and len(lefts) == 3
    assert [inked(image, x, 0, x + 128, tops[0]) for x in lefts] == [True, False, True]
    assert [inked(image, 0, y, lefts[0], y + 128) for y in tops] == [False, True]
    assert [inked(image, x, tops[1] + 128, x + 128, image.height) for x in lefts] == [False, True, False]


@pytest.mark.parametrize(("across", "down"), [(2, 2), (2, 1), (1, 2)])
def test_a_circular_image_is_repeated(across, down):
    (tile := photo(128, 96)).save("tile.png")
    image = np.asarray(draw_sheet([Cell(Path("tile.png"), "", across == 2, down == 2)]))
    assert np.array_equal(image[6:-6, 6:-6], np.tile(tile, (down, across, 1)))


def test_pictures_keep_their_shapes_and_missing_ones_their_places():
    Path("damaged.png").write_bytes(flat(9).read_bytes()[:60])
    paths = flat(1, (1536, 384)), None, Path("damaged.png"), Path("gone.png"), flat(2, (100, 200))
    image = draw_sheet([Cell(path) for path in paths], [""] * 5)
    (left, top, right, bottom), last = box(image, 1), box(image, 2)
    assert (right - left, bottom - top, last[2] - last[0], last[3] - last[1]) == (768, 192, 100, 200)
    assert last[0] > 4 * 768


@pytest.mark.parametrize("count", [1, 7, 1000, sheet.MAX_CELLS])
@pytest.mark.parametrize("size", [(768, 768), (768, 12), (12, 768), (64, 64)])
def test_any_number_of_images_fits_a_sensible_size(count, size):
    for across in (sheet._across(count, size), min(count, sheet.MAX_GRID)):
        width, height = sheet._cell_size(size, across, down := -(-count // across))
        assert width >= sheet.NARROWEST and max(across * width, down * height) <= sheet.MAX_SIDE
        assert count * width * height <= sheet.MAX_PIXELS


def test_a_grid_that_is_too_long_is_wrapped_and_too_many_images_are_refused():
    cells = [Cell(None)] * (sheet.MAX_GRID + 1)
    image = draw_sheet(cells, [str(number) for number in range(len(cells))], ["a"])
    assert 0.5 < image.width / image.height < 2 and inked(image, 0, image.height - 20, 100, image.height)
    with pytest.raises(UsageError, match="at most 2,500"):
        sheet.check_count(2501)


def test_a_long_label_keeps_its_start_and_its_end():
    caption = Caption("first " + "and so on " * 9000 + "last", 128, 12)
    assert len(caption.lines) == 3 and caption.lines[0].startswith("first") and caption.lines[2].endswith("on last")
    assert all(caption.font.getlength(line) <= 128 for line in caption.lines)
    assert Caption("a\nb\x1b", 128, 12).lines == [r"a b\x1b"]


def test_characters_that_no_font_has_stay_distinct(monkeypatch):
    monkeypatch.setattr(sheet, "FONTS", ("no-such-font.ttf",))
    assert Caption("a 猫", 128, 12).lines == ["a [U+732B]"]


@pytest.mark.skipif(not any(map(sheet._is_installed, sheet.FONTS[:4])), reason="no system font")
def test_other_alphabets_take_a_system_font():
    assert Caption("кошка γάτα café", 256, 12).lines == ["кошка γάτα café"]
