// iris.c's noise, as runtime/xoshiro.py defines it. Each thread jumps to the start of one row of the long sequence:
// k steps equal the polynomial x^k, reduced by the generator's characteristic polynomial, applied to the seed.
#include "common.cuh"

namespace iris {

struct Bits {
  uint64_t a, b, c, d;  // a generator's state, or a polynomial from its lowest word up

  __device__ void add_if(bool condition, const Bits& other) {
    const uint64_t mask = -uint64_t(condition);
    a ^= other.a & mask, b ^= other.b & mask, c ^= other.c & mask, d ^= other.d & mask;
  }

  __device__ bool shift() {
    const bool top = d >> 63;
    d = d << 1 | c >> 63, c = c << 1 | b >> 63, b = b << 1 | a >> 63, a <<= 1;
    return top;
  }

  // The constant is the characteristic polynomial less its x^256, from Berlekamp-Massey on one bit of the state.
  __device__ void times_x() {
    add_if(shift(), {0x9d116f2bb0f0f001, 0x0280002bcefd1a5e, 0x04b4edcf26259f85, 0x0003c03c3f3ecb19});
  }

  __device__ void step() {
    const uint64_t carry = b << 17;
    c ^= a, d ^= b, b ^= c, a ^= d, c ^= carry, d = d << 45 | d >> 19;
  }

  __device__ float uniform() {
    const uint64_t word = b * 5;
    step();
    return float((word << 7 | word >> 57) * 9 >> 11) * 0x1p-53f;
  }
};

// polynomial(x) applied to `start` by Horner's rule, where `next` applies x once.
template <class F>
__device__ Bits horner(Bits polynomial, const Bits& start, F next) {
  Bits sum = {};
  for (int i = 0; i < 256; ++i) next(sum), sum.add_if(polynomial.shift(), start);
  return sum;
}

__global__ void normals_kernel(View out, Bits seeded, int rows, int cols, int width) {
  const int height = out.rows / width, index = blockIdx.x * blockDim.x + threadIdx.x;
  const int channel = index % out.cols, y = index / out.cols;
  if (y >= height) return;
  const unsigned skipped = (channel * rows + y * rows / height) * 2 * cols;
  Bits power = {1, 0, 0, 0};
  for (int bit = 31 - __clz(skipped); bit >= 0; --bit) {
    if (skipped >> bit > 1) power = horner(power, power, [](Bits& v) { v.times_x(); });
    if (skipped >> bit & 1) power.times_x();
  }
  Bits state = horner(power, seeded, [](Bits& v) { v.step(); });
  for (int x = 0, col = 0; x < width; ++x, ++col) {
    for (; col < x * cols / width; ++col) state.step(), state.step();
    const float radius = sqrtf(-2 * logf(fmaxf(state.uniform(), 0x1p-53f)));
    at<float, 1>(out, y * width + x, channel).item[0] = radius * cosf(6.2831853f * state.uniform());
  }
}

}  // namespace iris
