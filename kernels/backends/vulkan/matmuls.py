"""The Vulkan ops that are matmuls with a weight: linear layers with their LoRAs, and convolutions."""

from collections.abc import Iterator

import torch

from iris_cli.kernels.backends.vulkan.device import spans
from iris_cli.kernels.backends.vulkan.fused import FusedOps, each
from iris_cli.kernels.contract import F32, FLAT, Operand, Packed, Tensor, Weight, Wrap
from iris_cli.kernels.quant.blocks import IQ4_LEVELS
from iris_cli.kernels.quant.formats import FORMATS, rotation_matrix
from iris_cli.kernels.weights import Lokr, Lora

TILE = 128  # a workgroup's rows and columns, in matmul.wgsl
DEQUANTIZED = 128 << 20  # bytes at a time, of a weight in a format that matmul.wgsl can't read


def _reader(fetch: str, decode: str) -> str:
    return (
        f"fn fetch(row: i32, quad: i32) -> vec4u {{ return {fetch}; }}\n"
        f"fn decode(bits: vec4u) -> vec4f {{ return {decode}; }}"
    )


# How matmul.wgsl reads four neighbouring weights.
PAIRS = "vec4u(weight(row, quad), 0u, 0u)"
DENSE = {
    F32: _reader("weight(row, quad)", "bitcast<vec4f>(bits)"),
    torch.float16: _reader(PAIRS, "from_halves(bits.xxyy >> vec4u(0u, 16u, 0u, 16u))"),
    torch.bfloat16: _reader(PAIRS, "bitcast<vec4f>((bits.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u))"),
}
CONSTANTS = "".join(f"const {name.upper()} = {number};\n" for number, name in enumerate(FORMATS))
CONSTANTS += f"const IQ4_LEVELS = array<f32, 16>{IQ4_LEVELS};"
SCALE_COLUMNS = each("set_out(row, col, out(row, col) * scales(0, col));")
# The left factor of a Kronecker product. Row y holds x's runs, each already multiplied by the right factor.
LOKR = each("""
  let at = p.first + col;
  var sum = 0.0;
  for (var run = 0; run < p.runs; run++) {
    sum += left(0, at / p.size * p.runs + run) * y(row, run * p.size + at % p.size);
  }
  set_out(row, col, out(row, col) + sum * by_row(0, col));
""")


def _words(x: Tensor) -> Tensor:
    """A placed matrix of bytes, with the padding of its rows."""
    return x.as_strided((len(x), x.shape[1] + -x.shape[1] % 4), x.stride()).view(torch.int32)


class MatmulOps(FusedOps):
    def _quads(self, x: Tensor, size: int, *, compact: bool = False) -> Tensor:
        """x as aligned vectors of 4, each run of `size` columns padded with zeros to whole ones."""
        if compact or (size | x.stride(0) | int(x.storage_offset())) % 4:
            runs = x.unflatten(1, (-1, size))
            padded = self.empty(*runs.shape[:2], size + -size % 4)
            x = self.copy(self.zero, padded.flatten(1)) if size % 4 else padded.flatten(1)
            self._weave(runs, padded[..., :size])
        return torch.unflatten(x, 1, (-1, 4))

    def _most_rows(self, depth: int, *views: Tensor) -> int:
        limits = self.device.limits
        return min(
            self.device.rows_that_fit(*views), TILE * limits.groups, max(TILE, limits.work // (2 * TILE * depth))
        )

    def dequantize(self, packed: Packed, out: Tensor) -> Tensor:
        form, size, data = FORMATS[packed.format], packed.rotation, _words(packed.data)
        own = f"const F = {packed.format.upper()}; const VALUES = {form.values}u; const BYTES = {form.size}u;"
        read = {"data": data, "scales": self._or(packed.scales, 1)}
        read["run_scales"] = data if packed.run_scales is None else _words(packed.run_scales)
        plain = self.empty(*out.shape) if size else out
        self._by_rows(("each.wgsl", "halves.wgsl", CONSTANTS, own, "dequantize.wgsl"), {"out": plain}, read)
        if size:
            turned = self.linear(plain.view(-1, size), Weight((self.upload(rotation_matrix(size)),)))
            self.copy(turned.view(out.shape), out)
        if packed.column_scales is not None:
            self._by_rows(SCALE_COLUMNS, {"out": out}, {"scales": packed.column_scales})
        return out

    def _readable(self, weight: Weight) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The parts as matmul.wgsl takes them: the code that reads each, its words, and the scales of its rows."""
        for part in weight.parts:
            if not isinstance(part, Packed):
                yield DENSE[part.dtype], part.flatten(1).view(torch.int32).unflatten(1, (-1, part.itemsize)), None
            elif part.format == "Q8_0" and not part.rotation and part.column_scales is None:
                yield "q8_0.wgsl", _words(part.data), part.scales
            else:
                for rows in spans(len(part), min(DEQUANTIZED, self.device.limits.buffer) // (4 * part.shape[1]), TILE):
                    yield from self._readable(Weight((self.dequantize(part[rows], self.empty(*part[rows].shape)),)))

    def _matmul(
        self,
        source: str,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        *,
        residual: Tensor | None = None,
        adds: bool = False,
        **numbers: int,
    ) -> None:
        """The rows of x, out and residual fit one launch. This divides the columns."""
        start, limits, quads = 0, self.device.limits, x.shape[1] * numbers.get("size", 1) ** 2
        affordable = max(TILE, limits.work // (8 * len(out) * quads))
        for reader, words, scales in self._readable(weight):
            for span in spans(
                len(words), min(self.device.rows_that_fit(words), TILE * limits.groups, affordable), TILE
            ):
                cols, count = slice(start + span.start, start + span.stop), span.stop - span.start
                terms = {"bias": weight.bias, "residual": residual}
                read = {name: self.zero if term is None else term[:, cols] for name, term in terms.items()}
                read["scales"] = self.one if scales is None else scales[span].view(1, -1)
                self.device.launch(
                    ("tiles.wgsl", "halves.wgsl", "matmul.wgsl", source, reader),
                    (-(-len(out) // TILE), -(-count // TILE)),
                    {"out": out[:, cols]},
                    read | {"x": x.view(torch.int32), "weight": words[span]},
                    numbers | {"rows": len(out), "cols": count, "quads": quads, "adds": adds},
                )
            start += len(words)

    def _linear(self, x: Tensor, weight: Weight, out: Tensor, *, adds: bool = False) -> Tensor:
        quads = self._quads(x, x.shape[1])
        for rows in spans(len(x), self._most_rows(x.shape[1], quads, out), TILE):
            self._matmul("linear.wgsl", quads[rows], weight, out[rows], adds=adds)
        return out

    def linear(self, x: Operand, weight: Weight, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        out = self.empty(len(x), weight.rows) if out is None else out
        x = self._apart(x, out)
        if weight.gains:
            self.gained_matmul(x, weight, out)
            if weight.bias is not None:
                self.add(out, weight.bias)
        else:
            self._linear(x, weight, out)
        for lora in weight.loras:
            self._adapt(x, lora, out[:, lora.start : lora.start + lora.shape[0]])
        return out

    def _adapt(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        if not isinstance(lora, Lokr):
            inner = x if lora.right is None else self.linear(x, Weight((lora.right,)))
            self._linear(inner, Weight((lora.left,)), out, adds=True)
            return
        left, right, runs = lora.left, Weight((lora.right,)), lora.left.shape[1]
        if lora.by_column is not None:
            self._by_rows(SCALE_COLUMNS, {"out": (x := self.copy(x, self.empty(*x.shape)))}, {"scales": lora.by_column})
        y = self.linear(self._quads(x, x.shape[1] // runs, compact=True).view(len(x) * runs, -1), right)
        read = {"y": y.view(len(x), -1), "left": left.view(1, -1), "by_row": self._or(lora.by_row, 1)}
        self._by_rows(LOKR, {"out": out}, read, first=lora.window.start, runs=runs, size=right.rows)

    def conv2d(
        self,
        x: Tensor,
        weight: Weight,
        *,
        stride: int = 1,
        pad: tuple[int, int] | None = None,
        wrap: Wrap = FLAT,
        residual: Tensor | None = None,
    ) -> Tensor:
        (height, width, channels), kernel = x.shape, weight.data[0]
        size = len(kernel)
        before, after = pad or (size // 2,) * 2
        out_height, out_width = ((side + before + after - size) // stride + 1 for side in (height, width))
        out = self.empty(out_height, out_width, weight.rows)
        lines = self._quads(x.flatten(0, 1), channels).view(height, -1)
        most = self._most_rows(kernel.numel(), out.flatten(0, 1)) // out_width
        strips = spans(out_height, min(most, (self.device.rows_that_fit(lines) - size) // stride + 1))
        if wrap.y and size > 1:  # only the outermost rows need a copy of the opposite edge
            cuts = sorted({0, 1, out_height - 1, *(strip.stop for strip in strips)})
            strips = list(map(slice, cuts, cuts[1:]))
        for strip in strips:
            top, bottom = strip.start * stride - before, (strip.stop - 1) * stride - before + size
            if wrap.y and (top < 0 or bottom > height):
                seen = self.empty(bottom - top, lines.shape[1])
                for row in range(top, bottom):
                    self.copy(lines[row % height][None], seen[row - top][None])
                top = 0
            else:
                seen, top = lines[max(top, 0) : bottom], min(top, 0)
            self._matmul(
                "conv.wgsl",
                seen.view(len(seen) * width, -1, 4),
                weight,
                out[strip].flatten(0, 1),
                residual=None if residual is None else residual[strip].flatten(0, 1),
                height=len(seen),
                width=width,
                out_width=out_width,
                channel_quads=kernel.shape[2] // 4,
                size=size,
                stride=stride,
                top=top,
                left=-before,
                wraps=wrap.x,
            )
        return out
