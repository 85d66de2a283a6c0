// Residuals, casts, SwiGLU and upsampling: one element a thread, with x as the column and y as the row.

struct CombineSizes {
  long out, base, value, gate, offset;
};

kernel void combine(device T* out, device const T* base, device const U* value, device const float* gate,
                    device const float* offset, constant CombineSizes& n, constant float& alpha,
                    uint2 at [[thread_position_in_grid]]) {
  const float term = alpha * load_or(gate, n.gate, at.y, at.x, 1.0f) * float(value[at.y * n.value + at.x]);
  const float sum = load_or(base, n.base, at.y, at.x, 0.0f) + term + load_or(offset, n.offset, at.y, at.x, 0.0f);
  out[at.y * n.out + at.x] = T(sum);
}

struct SwigluSizes {
  long out, gate, up;
};

kernel void swiglu(device T* out, device const T* gate, device const T* up, constant SwigluSizes& n,
                   uint2 at [[thread_position_in_grid]]) {
  out[at.y * n.out + at.x] = T(silu(float(gate[at.y * n.gate + at.x])) * load_or(up, n.up, at.y, at.x, 1.0f));
}

struct UpsampleSizes {
  long out, phases, offset, width, channels;
};

kernel void upsample(device T* out, device const T* phases, device const float* offset, constant UpsampleSizes& n,
                     uint2 at [[thread_position_in_grid]]) {
  const uint width = uint(n.width), y = at.y / (2 * width), x = at.y % (2 * width);
  const uint pixel = (y + 1) / 2 * (width + 1) + (x + 1) / 2;
  const float v = float(phases[pixel * n.phases + (y % 2 * 2 + x % 2) * n.channels + at.x]);
  out[at.y * n.out + at.x] = T(v + load_or(offset, n.offset, 0, at.x, 0.0f));
}
