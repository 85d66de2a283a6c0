// Registers torch.ops.<IRIS_LIBRARY>.launch and .function, through torch's stable ABI. library.py has checked the
// arguments, and launch.py has packed them.
#include <torch/csrc/stable/library.h>

#include "table.h"

namespace {

const void* kernel(int64_t number) {
  STD_TORCH_CHECK(number >= 0 && number < IRIS_KERNELS && iris::table[number], "iris: no such kernel");
  return iris::table[number];
}

void launch(int64_t number, int64_t config, int64_t arguments) {
  const char* error = iris::launch(kernel(number), *reinterpret_cast<const iris::LaunchConfig*>(config),
                                   reinterpret_cast<void**>(arguments));
  STD_TORCH_CHECK(!error, "iris kernel: ", error);
}

int64_t function(int64_t number) {
  void* handle = nullptr;
  const char* error = iris::driver_function(kernel(number), &handle);
  STD_TORCH_CHECK(!error, "iris kernel: ", error);
  return reinterpret_cast<int64_t>(handle);
}

}  // namespace

// The extra level expands IRIS_LIBRARY before torch's macro pastes it.
#define IRIS_REGISTER(name) STABLE_TORCH_LIBRARY(name, m)
#define IRIS_IMPLEMENT(name) STABLE_TORCH_LIBRARY_IMPL(name, CompositeExplicitAutograd, m)

IRIS_REGISTER(IRIS_LIBRARY) {
  m.def("launch(int kernel, int config, int arguments) -> ()");
  m.def("function(int kernel) -> int");
}

IRIS_IMPLEMENT(IRIS_LIBRARY) {
  m.impl("launch", TORCH_BOX(&launch));
  m.impl("function", TORCH_BOX(&function));
}
