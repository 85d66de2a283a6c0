"""What kernels run on: devices, their memory, building, and prefetching weights."""
