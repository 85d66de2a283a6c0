// A matmul's weight as GGUF stores Q8_0: blocks of an f16 scale and 32 signed bytes, so only every other one starts
// on a word. The bits are the two words around four codes, the word with the scale, and the block's half of a word.

fn fetch(row: i32, quad: i32) -> vec4u {
  let block = 17 * (quad >> 3u);  // in halves of words
  let codes = block + 1 + 2 * (quad & 7);
  return vec4u(weight(row, codes >> 1u), weight(row, (codes + 1) >> 1u), weight(row, block >> 1u), u32(block & 1));
}

fn decode(bits: vec4u) -> vec4f {
  let word = select((bits.x >> 16u) | (bits.y << 16u), bits.x, bits.w == 1u);
  let codes = bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u);
  return vec4f(codes) * from_half(bits.z >> (16u * bits.w));
}
