// What the CPU kernels take in place of the C++ library and torch's headers: memory from C, and torch's threads.
#pragma once
#include "view.h"

// An entry of the library, which library.py calls. It returns false if memory ran out.
#ifdef _WIN32
#define IRIS_ENTRY extern "C" __declspec(dllexport) bool
#else
#define IRIS_ENTRY extern "C" __attribute__((visibility("default"))) bool
#endif

#if defined(_WIN32) && !defined(__clang__)
// On Windows, g++ spills wide vectors to a stack that it can't align for them (GCC bug 54412).
asm(".macro vmovaps operands:vararg\n vmovups \\operands\n .endm\n"
    ".macro vmovapd operands:vararg\n vmovupd \\operands\n .endm\n"
    ".macro vmovdqa operands:vararg\n vmovdqu \\operands\n .endm\n"
    ".macro vmovdqa32 operands:vararg\n vmovdqu32 \\operands\n .endm\n"
    ".macro vmovdqa64 operands:vararg\n vmovdqu64 \\operands\n .endm");
#endif

namespace iris {

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
IRIS_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
IRIS_INLINE void copy_n(const T* from, int64_t count, T* to) {
  __builtin_memcpy(to, from, count * sizeof(T));
}

template <class T>
IRIS_INLINE void fill_n(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

// An array that starts on a cache line. Ask `allocated` before using it.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : raw_(__builtin_malloc(count * sizeof(T) + 63)),
        data_(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(raw_) + 63) / 64 * 64)) {}
  Buffer(int64_t count, T value) : Buffer(count) {
    if (raw_) fill_n(data_, count, value);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { __builtin_free(raw_); }

  explicit operator bool() const { return raw_; }
  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  void* raw_;
  T* data_;
};

template <class... Buffers>
bool allocated(const Buffers&... buffers) {
  return (bool(buffers) && ...);
}

// torch's `torch_parallel_for`. Taking its address, rather than linking to it, leaves the library free of torch.
using Threads = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void* context);
extern Threads threads;

// Shares a range out over torch's threads. It is false if `task(begin, end)` was, for any share.
template <class F>
[[nodiscard]] bool parallel_for(int64_t begin, int64_t end, int64_t grain, const F& task) {
  struct Context {
    const F& task;
    bool done;
  } context = {task, true};
  const auto share = [](int64_t from, int64_t to, void* pointer) {
    Context& shared = *static_cast<Context*>(pointer);
    if (!shared.task(from, to)) __atomic_store_n(&shared.done, false, __ATOMIC_RELAXED);
  };
  return threads(begin, end, grain, share, &context) == 0 && context.done;
}

}  // namespace iris
