"""Tokens, noise, schedules and positions."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared
from measure import psnr

from iris_cli import IrisError, Request
from iris_cli.kernels.backends import open_backend
from iris_cli.kernels.contract import Wrap
from iris_cli.models.families.klein import model as klein
from iris_cli.models.positions import axis_table, grid_table
from iris_cli.models.sampling import noise, schedules
from iris_cli.models.text.tokenizer import Tokenizer


@needs_shared
def test_the_published_tokens():
    tokenizer = Tokenizer(SHARED / "tokenizer/tokenizer.json", klein.TEMPLATE, 512, 151936)
    golden = [row for row in json.loads((SHARED / "tokenizer/golden_ids.json").read_bytes()) if row["model"] == "klein"]
    assert (len(golden), tokenizer.pad) == (7, 151643)
    for row in golden:
        assert tokenizer.encode(row["prompt"]) == row["ids"]
    with pytest.raises(IrisError, match="523 tokens and this model's limit is 512"):
        tokenizer.encode("猫 " + "cat " * 506 + "one two three four")


def drawn(seed, channels, height, width):
    ops = open_backend("auto", None, "f32", print)
    return noise.draw(ops, "iris", seed, height, width, channels).cpu().permute(2, 0, 1)


@needs_shared
def test_iris_c_noise():
    for row in json.loads((SHARED / "noise.json").read_bytes()):
        values = drawn(row["seed"], *row["shape"]).flatten()
        assert [*values[:4], *values[-4:]] == pytest.approx(row["first"] + row["last"], abs=1e-5)


def one_at_a_time(seed, count):
    mask, state = 2**64 - 1, []
    for _ in range(4):
        seed = z = (seed + 0x9E3779B97F4A7C15) & mask
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ (z >> shift)) * factor & mask
        state.append(z ^ (z >> 31))

    def turn(word, bits):
        return ((word << bits) | (word >> (64 - bits))) & mask

    def uniform():
        a, b, c, d = state
        state[:] = a ^ d ^ b, b ^ c ^ a, c ^ a ^ (b << 17 & mask), turn(d ^ b, 45)
        return float(np.float32(((turn(b * 5 & mask, 7) * 9 & mask) >> 11) / 2**53))

    return np.array([math.sqrt(-2 * math.log(uniform())) * math.cos(math.tau * uniform()) for _ in range(count)])


def test_jumping_equals_stepping():
    grid = one_at_a_time(2**63 - 1, 2 * 112 * 112).reshape(2, 112, 112)
    picked = grid[:, np.arange(5) * 112 // 5][:, :, np.arange(37) * 112 // 37]
    np.testing.assert_allclose(drawn(2**63 - 1, 2, 5, 37), picked, atol=1e-5)
    direct = grid.ravel()[: 3 * 4 * 113].reshape(3, 4, 113)
    np.testing.assert_allclose(drawn(2**63 - 1, 3, 4, 113), direct, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "alpha", "want"),
    [
        ("sigmoid", None, [1, 0.96738, 0.90814, 0.76720, 0]),
        ("linear", None, [1, 0.75, 0.5, 0.25, 0]),
        ("power", None, [1, 15 / 16, 3 / 4, 7 / 16, 0]),
        ("power", 3, [1, 63 / 64, 7 / 8, 37 / 64, 0]),
        ("flowmatch", None, [1, 0.9, 0.75, 0.5, 0]),
    ],
)
def test_schedules(name, alpha, want):
    assert schedules.sigmas(name, 4, 4096, alpha) == pytest.approx(want, abs=1e-5)


def test_the_shift_at_every_size():
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

    for tokens in (16, 4300, 4301, 65536):
        for steps in (1, 50, 256):
            assert math.log(schedules.flux2_shift(tokens, steps)) == pytest.approx(compute_empirical_mu(tokens, steps))


def test_each_schedule_reaches_the_sampler(exact):
    def image(**settings):
        return exact.generate(Request("a cat", steps=2, seed=0, **settings)).image

    assert psnr(image(), image(schedule="sigmoid")) > 90
    assert psnr(image(schedule="linear"), image(schedule="power", power_alpha=1)) > 90
    assert psnr(image(schedule="flowmatch"), image(schedule="power")) > 90  # both pass through 0.75
    assert psnr(image(schedule="linear"), image(schedule="power")) < 50


def test_wrapped_positions_are_periodic_on_their_own_axis_only():
    table = axis_table(range(40), 32, 2000, period=20)
    torch.testing.assert_close(table[:20], table[20:])
    axes = ((10,), range(20), range(12), (0,))
    flat, wrapped = (grid_table(axes, (32,) * 4, 2000, wrap).view(20, 12, 4, 32) for wrap in (Wrap(), Wrap(y=True)))
    torch.testing.assert_close(wrapped[:, 0, 1], table[:20])
    assert not torch.allclose(wrapped[:, :, 1], flat[:, :, 1])
    assert torch.equal(wrapped[:, :, [0, 2, 3]], flat[:, :, [0, 2, 3]])
