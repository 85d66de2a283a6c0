"""Which of a command's environment variables the warm process gets. It outlives that command, so it gets few."""

import os
import re
from pathlib import Path

# They say where things are.
SYSTEM = (
    r"PATH(EXT)?|HOME(DRIVE|PATH)?|USER(NAME|PROFILE)?|LOGNAME|LANG|LC_\w+|TMP(DIR)?|TEMP|(DY)?LD_\w+|XDG_\w+"
    r"|PYTHON(HOME|UTF8|USERBASE|NOUSERSITE|DONTWRITEBYTECODE|PYCACHEPREFIX)|CONDA_PREFIX|SDKROOT|DEVELOPER_DIR"
    r"|SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|(LOCAL)?APPDATA|PROGRAM\S+|PROCESSOR_\w+|INCLUDE|LIB|CPATH|LIBRARY_PATH"
)
# They may change which files are opened or how they are run, so a command with other values gets another process.
DECISIVE = (
    r"(IRIS_CUDA|CUDA|NVIDIA|CUBLAS|CUDNN|HIP|HSA|ROCM|ROCR|MIOPEN|GPU|PYTORCH|TORCH|ATEN|OMP|KMP|MKL|ONEDNN|DNNL)_\w+"
    r"|(VK|WGPU|MESA)_\w+|CXX"
)
CACHES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")
# A download needs them. They are lent through a pipe, and dropped once the model is open.
LENT = r"HF_\w+|HUGGING_FACE_HUB_TOKEN|(?i:\w+_PROXY)|SSL_CERT_\w+|\w+_CA_BUNDLE"
SECRET = r"KEY|TOKEN|SECRET|PASSW"


def _matching(names: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if re.fullmatch(names, name)}


def decisive() -> dict[str, str]:
    caches = {name: str(Path(os.environ[name]).expanduser().absolute()) for name in CACHES if os.environ.get(name)}
    return {name: value for name, value in _matching(DECISIVE).items() if not re.search(SECRET, name)} | caches


def kept() -> dict[str, str]:
    return _matching(SYSTEM) | decisive()


def lent() -> dict[str, str]:
    return {name: value for name, value in _matching(LENT).items() if name not in CACHES}
