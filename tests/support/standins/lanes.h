// Runs a GPU's block of threads on the CPU, in waves of $IRIS_TEST_LANES lanes, and has its 16-bit types.
#pragma once
#include <stdint.h>

namespace lanes {

int width();
int self();  // the running thread's index in its block
void run(int threads, void (*body)(void*), void* argument);
void barrier();
// Waits for the wave. Gives what each of its lanes passed, and NaN for a lane that isn't here.
const float* gather(float value);

template <class F>
void run(int threads, F body) {
  run(threads, [](void* f) { (*static_cast<F*>(f))(); }, &body);
}

struct BFloat {
  uint16_t bits;
  BFloat() = default;
  explicit BFloat(float value) {
    uint32_t word;
    __builtin_memcpy(&word, &value, 4);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    const uint32_t word = uint32_t(bits) << 16;
    float value;
    __builtin_memcpy(&value, &word, 4);
    return value;
  }
};

}  // namespace lanes
