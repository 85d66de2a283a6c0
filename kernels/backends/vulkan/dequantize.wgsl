// Decodes the quantised formats of kernels/formats.py, one value at a time. In front of it go each format's number
// under its name, and this matrix's: F, with VALUES in a block of BYTES.

var<private> own_row: i32;
var<private> block: u32;

fn byte(at: u32) -> u32 { return extractBits(data(own_row, i32((block + at) / 4u)), (block + at) % 4u * 8u, 8u); }
fn signed_at(at: u32) -> f32 { return f32(extractBits(i32(byte(at)), 0u, 8u)); }
fn half_at(at: u32) -> f32 { return from_half(byte(at) | (byte(at + 1u) << 8u)); }

// Field `index` of `width` bits, where the lowest fields of `run` bytes come first, then their next ones, and so on.
fn field(start: u32, width: u32, run: u32, index: u32) -> f32 {
  let fields = 8u / width;
  let holder = byte(start + index / (fields * run) * run + index % run);
  return f32(extractBits(holder, index / run % fields * width, width));
}

fn from_e4m3(bits: u32) -> f32 {
  return 256.0 * from_half(select(((bits & 0x80u) << 8u) | ((bits & 0x7fu) << 7u), 0x7e00u, (bits & 0x7fu) == 0x7fu));
}

fn from_e2m1(bits: u32) -> f32 { return 16384.0 * from_half(((bits & 8u) << 12u) | ((bits & 7u) << 9u)); }

fn iq4_level(code: f32) -> f32 {
  var levels = IQ4_LEVELS;
  return levels[u32(code)];
}

// The 6-bit scale (0) or offset (1) of a group of 32, in Q4_K and Q5_K.
fn six_bits(group: u32, which: u32) -> f32 {
  let first = byte(4u + 4u * which + group % 4u);
  return f32(select(((byte(12u + group % 4u) >> (4u * which)) & 15u) | ((first >> 6u) << 4u), first & 63u, group < 4u));
}

fn decoded(at: u32) -> f32 {
  switch F {
    case E4M3: { return from_e4m3(byte(at)); }
    case E5M2: { return from_half(byte(at) << 8u); }
    case INT8: { return signed_at(at); }
    case NVFP4: { return from_e2m1(byte(at / 2u) >> (4u - at % 2u * 4u)); }
    case Q8_0: { return half_at(0u) * signed_at(2u + at); }
    case Q4_0: { return half_at(0u) * (field(2u, 4u, 16u, at) - 8.0); }
    case Q4_1: { return half_at(0u) * field(4u, 4u, 16u, at) + half_at(2u); }
    case Q5_0: { return half_at(0u) * (field(6u, 4u, 16u, at) + 16.0 * field(2u, 1u, 1u, at) - 16.0); }
    case Q5_1: { return half_at(0u) * (field(8u, 4u, 16u, at) + 16.0 * field(4u, 1u, 1u, at)) + half_at(2u); }
    case Q2_K: {
      let both = byte(at / 16u);
      return half_at(80u) * f32(both & 15u) * field(16u, 2u, 32u, at) - half_at(82u) * f32(both >> 4u);
    }
    case Q3_K: {
      let scale = field(96u, 4u, 8u, at / 16u) + 16.0 * field(104u, 2u, 4u, at / 16u) - 32.0;
      return half_at(108u) * scale * (field(32u, 2u, 32u, at) + 4.0 * field(0u, 1u, 32u, at) - 4.0);
    }
    case Q4_K, Q5_K: {
      var code = field(select(48u, 16u, F == Q4_K), 4u, 32u, at);
      if (F == Q5_K) { code += 16.0 * field(16u, 1u, 32u, at); }
      return half_at(0u) * six_bits(at / 32u, 0u) * code - half_at(2u) * six_bits(at / 32u, 1u);
    }
    case Q6_K: {
      let code = field(0u, 4u, 64u, at) + 16.0 * field(128u, 2u, 32u, at) - 32.0;
      return half_at(208u) * signed_at(192u + at / 16u) * code;
    }
    case IQ4_NL: { return half_at(0u) * iq4_level(field(2u, 4u, 16u, at)); }
    case IQ4_XS: {
      let scale = field(4u, 4u, 1u, at / 32u) + 16.0 * field(2u, 2u, 1u, at / 32u) - 32.0;
      return half_at(0u) * scale * iq4_level(field(8u, 4u, 16u, at));
    }
    default: { return from_half(at | 0x7e00u); }  // NaN, which no op case or image lets through
  }
}

fn each(row: i32, col: i32) {
  own_row = row;
  block = u32(col) / VALUES * BYTES;
  var factor = scales(row, 0);
  if (F == NVFP4) { factor *= from_e4m3(extractBits(run_scales(row, col / 64), u32(col) / 16u % 4u * 8u, 8u)); }
  set_out(row, col, decoded(u32(col) % VALUES) * factor);
}
