// The GPU's binding, taking the CPU's tensors.
#undef __HIPCC__
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#define is_cuda is_cpu
#include "binding.cpp"
