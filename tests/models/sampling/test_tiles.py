import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from iris_cli.kernels.contract import FLAT, Wrap
from iris_cli.models.sampling.tiles import Tiles


@given(st.integers(4, 40), st.integers(4, 40), st.integers(6, 24), st.booleans(), st.booleans(), st.integers(1, 2))
def test_the_tiles_blend_back_into_their_canvas(rows, cols, side, wrap_y, wrap_x, scale):
    tiles, canvas = Tiles((rows, cols), side, Wrap(wrap_y, wrap_x)), torch.rand(rows * scale, cols * scale, 1)
    blended = torch.zeros_like(canvas)
    for tile in tiles.each(scale):
        assert tile.take(canvas).shape == (tiles.shape[0] * scale, tiles.shape[1] * scale, 1)
        tile.add(blended, tile.take(canvas))
    torch.testing.assert_close(blended, canvas)
    assert math.prod(tiles.shape) <= side**2


@given(st.integers(65, 512), st.booleans())
def test_a_tile_has_next_to_no_say_at_an_edge_inside_the_picture(cols, wraps):
    tiles = Tiles((64, cols), 64, Wrap(wraps, wraps))
    edges = [float(tile.x.weights[end]) for tile in tiles.each() for end in (0, -1)]
    assert max(edges if wraps else edges[1:-1]) < 0.01
    assert tiles.wrap == Wrap(y=wraps)


def test_the_work_grows_with_the_area():
    layouts = {side: Tiles((side // 16, side // 16), 64, FLAT) for side in (1024, 2048, 4096, 8192)}
    assert [(len(each), 16 * each.shape[0]) for each in layouts.values()] == [
        (1, 1024),
        (9, 768),
        (25, 928),
        (81, 1024),
    ]
    assert len(Tiles((48, 84), 64, FLAT)) == 1
