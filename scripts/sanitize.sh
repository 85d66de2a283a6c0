#!/usr/bin/env bash
# Run the CUDA op cases, and the tests of our own matmuls and attention, under compute-sanitizer.
# Without torch's caching allocator, every tensor has its own bounds.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- memcheck racecheck synccheck
own="(test_hopper and not every_time and not rounds_like) or (test_matmuls and (130 or 257 or 440 or quantiser))"
own+=" or (test_int8_attention and cuda-bf16 and not 4609)"
for tool in "$@"; do
  cases="cuda and not full_size"
  # racecheck itself fails inside the libraries' Hopper kernels, so only memcheck runs the cases that call them.
  [ "$tool" = memcheck ] || cases+=" and not (linear or mlp or conv or attention or quantized or rotation)"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=iris \
    --target-processes application-only --launch-timeout 120 python -m pytest -q \
    tests/kernels/test_{ops,hopper,matmuls,int8_attention}.py \
    -k "($cases) or ($own)"
done
