"""How much memory a Vulkan device has to spare. wgpu doesn't tell, so this asks Vulkan's loader."""

import ctypes
import sys
from ctypes import POINTER, Structure, byref, pointer
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as address
from typing import Any

from iris_cli.errors import IrisError
from iris_cli.kernels.backends.vulkan.adapters import adapters
from iris_cli.kernels.runtime import host_memory

# Each structure's sType, from vulkan_core.h.
APPLICATION, INSTANCE, MEMORY, BUDGET = 0, 1, 1000059006, 1000237000
VERSION_1_1, DEVICE_LOCAL = 1 << 22 | 1 << 12, 1
HEAD = (("type", u32), ("next", address))


class Application(Structure):
    _fields_ = (*HEAD, ("name", address), ("version", u32), ("engine", address), ("engine_version", u32), ("api", u32))


class Instance(Structure):
    _fields_ = (*HEAD, ("flags", u32), ("application", POINTER(Application)), ("layers_and_extensions", address * 4))


class Heap(Structure):
    _fields_ = (("size", u64), ("flags", u32))


class Memory(Structure):
    _fields_ = (*HEAD, ("type_count", u32), ("types", u32 * 64), ("heap_count", u32), ("heaps", Heap * 16))


class Budget(Structure):
    _fields_ = (*HEAD, ("budget", u64 * 16), ("usage", u64 * 16))


def spare_bytes(adapter: Any) -> int:
    def model(each: Any) -> list[int]:
        return [each.info["vendor_id"], each.info["device_id"]]

    discrete = adapter.info["adapter_type"] == "DiscreteGPU"
    vulkan, instance = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"), address()
    wanted = Instance(INSTANCE, application=pointer(Application(APPLICATION, api=VERSION_1_1)))
    if vulkan.vkCreateInstance(byref(wanted), None, byref(instance)):
        raise IrisError("Vulkan 1.1 doesn't start; update the GPU's driver, or pass --backend cpu")
    try:
        count, handles, properties, spare = u32(64), (address * 64)(), (u32 * 256)(), []
        vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles)
        for handle in map(address, handles[: count.value]):
            vulkan.vkGetPhysicalDeviceProperties(handle, properties)  # two versions, and then the two ids
            if properties[2:4] == model(adapter):
                spare.append(_largest_heap(vulkan, handle, discrete))
    finally:
        vulkan.vkDestroyInstance(instance, None)
    own = spare[[each for each in adapters() if model(each) == model(adapter)].index(adapter)]
    return own if discrete else min(own, host_memory.available_and_total()[0])


def _largest_heap(vulkan: Any, device: address, discrete: bool) -> int:
    """A driver without VK_EXT_memory_budget leaves the budget at 0, and then all of a heap counts.

    All of an integrated GPU's heaps are the host's RAM. AMD's may call only 256 MB device-local, and use the rest.
    """
    told = Budget(BUDGET)
    memory = Memory(MEMORY, ctypes.addressof(told))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, byref(memory))
    heaps = zip(memory.heaps[: memory.heap_count], told.budget, told.usage, strict=False)
    spare = [(int((budget or heap.size) - usage), heap.flags & DEVICE_LOCAL) for heap, budget, usage in heaps]
    return max(size for size, local in spare if local or not discrete)
