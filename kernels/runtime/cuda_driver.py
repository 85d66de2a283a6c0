"""Start the NVIDIA driver while torch is still being imported. This module doesn't import torch."""

import ctypes
import threading
from contextlib import suppress


def start_early() -> None:
    """torch later finds the first GPU's context ready. Any fault is left for it to meet again and report."""

    def start() -> None:
        with suppress(OSError):
            driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
            if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), 0) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    threading.Thread(target=start, daemon=True).start()
