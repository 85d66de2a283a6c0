"""A torch that can't use the card, and the memory of GPUs whose systems page. Drivers and cards are stand-ins."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import needs_gpu

from iris_cli import IrisError, Pipeline, Request
from iris_cli.engine import placement
from iris_cli.kernels import backends
from iris_cli.kernels.runtime import device, host_memory, nvidia, nvml

GIB = 2**30
CUDA, MPS = torch.device("cuda", 0), torch.device("mps", 0)


class Driver:
    """NVML's functions. Each card is a UUID, a compute capability and its free bytes."""

    def __init__(self, version, *cards):
        self.version, self.cards = version, list(cards)

    def nvmlSystemGetCudaDriverVersion_v2(self, version):
        version[0] = self.version
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count[0] = len(self.cards)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle[0] = index + 1
        return 0

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        uuids = [card[0].encode() for card in self.cards]
        return self.nvmlDeviceGetHandleByIndex_v2(uuids.index(uuid), handle) if uuid in uuids else 6

    def nvmlDeviceGetName(self, handle, name, size):
        name.value = b"GeForce"
        return 0

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major[0], minor[0] = self.cards[handle.value - 1][1]
        return 0

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory[0].free = self.cards[handle.value - 1][2]
        return 0


@pytest.fixture
def machine(monkeypatch):
    """`targets` are those of a torch that does find the card."""

    def install(driver, capability, cuda=None, targets=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(nvml, "_library", lambda: driver and Driver(driver, ("GPU-a", capability, 0)))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CUDA if targets else None)
        answers = {"is_available": bool(targets), "device_count": 1, "get_arch_list": targets}
        for name, answer in (answers | {"get_device_capability": capability, "get_device_name": "GeForce"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return install


@pytest.mark.parametrize(
    ("setup", "cause", "build"),
    [
        ((13020, (8, 6)), "without CUDA", "cu130"),
        ((14000, (12, 0)), "without CUDA", "cu130"),
        ((13000, (6, 1)), "without CUDA", "cu126"),
        ((12040, (8, 9)), "without CUDA", "cu126"),
        ((12080, (12, 0)), "without CUDA", "cu128"),
        ((11080, (7, 5)), "update the driver", "cu130"),
        ((12060, (8, 6), "13.2"), "built for CUDA 13.2, and the driver is for CUDA 12", "cu126"),
        ((13000, (12, 0), "12.6", ["sm_86", "sm_90a"]), "compute capability 12.0", "cu130"),
        ((13000, (6, 1), "13.0", ["sm_75", "compute_120"]), "compute capability 6.1", "cu126"),
    ],
)
def test_the_command_suits_the_driver_and_the_card(machine, setup, cause, build):
    machine(*setup)
    advice = nvidia.advice()
    assert cause in advice
    assert sys.executable in advice
    assert "reinstall" in advice
    assert advice.endswith(f" torch --index-url https://download.pytorch.org/whl/{build}")


def test_an_environment_without_pip(machine, monkeypatch):
    machine(13000, (8, 6))
    monkeypatch.setattr(nvidia, "find_spec", lambda _: None)
    assert "run: uv pip install --python " in nvidia.advice()


def test_no_command_where_none_would_help(machine, monkeypatch):
    machine(11040, (3, 5))
    assert "--device cpu" in nvidia.advice()
    machine(13000, (8, 6), "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("Error 804\nand more", stacklevel=1))
    assert "(Error 804); restart" in nvidia.advice()


@pytest.mark.parametrize("targets", [["sm_75", "sm_86"], ["compute_75"]])
def test_a_working_torch_never_starts_nvml(machine, monkeypatch, targets):
    machine(13000, (8, 9), "13.0", targets)
    monkeypatch.delattr(nvml, "_library")
    assert nvidia.advice() is None


def test_no_advice_without_a_card_to_use(machine, monkeypatch):
    machine(None, None)
    assert nvidia.advice() is None
    machine(13000, (8, 6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert nvidia.advice() is None


@pytest.mark.parametrize("setup", [(13000, (8, 6)), (13000, (6, 1), "13.0", ["sm_75"])])
def test_it_is_said_first_and_a_named_gpu_fails(machine, setup):
    machine(*setup)
    said = []
    assert backends.open_backend("torch", None, "f32", said.append).device.type == "cpu"
    backends.open_backend("torch", "cpu", "f32", said.append)
    assert said == [nvidia.advice()]
    for backend, name in (("cuda", None), ("auto", "cuda:0")):
        with pytest.raises(IrisError, match="--index-url"):
            backends.open_backend(backend, name, "auto", said.append)


@pytest.fixture
def card(monkeypatch):
    """8 GiB, of which torch's cache holds one and CUDA calls the rest free. It is NVML's second."""
    card = SimpleNamespace(fraction=1.0, driver=Driver(13000, ("GPU-a", (8, 6), 0), ["GPU-b", (8, 6), 3 * GIB]))
    monkeypatch.setattr(nvml, "_library", lambda: card.driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "PAGES", True)
    monkeypatch.setattr(device, "CAPS", {})
    for name, function in {
        "mem_get_info": lambda _: (7 * GIB, 8 * GIB),
        "memory_reserved": lambda _: GIB,
        "memory_allocated": lambda _: 0,
        "get_device_properties": lambda _: SimpleNamespace(uuid="b"),
        "get_per_process_memory_fraction": lambda _: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(card, "fraction", fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return card


def test_the_plan_and_the_cap_follow_other_programs(card):
    def planned(free):
        card.driver.cards[1][2] = free * GIB
        device.forbid_paging(CUDA)
        assert device.TorchDevice(CUDA).free_memory() == card.fraction * 8 * GIB
        return card.fraction * 8

    assert [planned(free) for free in (3, 1, 8)] == [3.5, 1.5, 7.5]
    device.cap_memory(CUDA, 2 * GIB)
    assert [planned(free) for free in (3, 1, 8)] == [2, 1.5, 2]


def test_a_driver_that_fails_by_itself_is_left_alone(card, monkeypatch):
    monkeypatch.setattr(device, "PAGES", False)
    monkeypatch.delattr(nvml, "_library")
    device.forbid_paging(CUDA)
    assert (card.fraction, device.TorchDevice(CUDA).free_memory()) == (1, 7.5 * GIB)


def test_a_card_that_nvml_does_not_know_keeps_torchs_figure(card):
    card.driver.cards.pop()
    assert device.TorchDevice(CUDA).free_memory() == 7.5 * GIB


def test_a_plan_forbids_paging(monkeypatch):
    seen = []
    monkeypatch.setattr(placement, "forbid_paging", seen.append)
    Pipeline("demo", backend="torch", device="cpu").generate(Request("a cat", width=64, height=64, steps=1))
    assert seen == [torch.device("cpu")]


def test_windows_words_for_running_out_of_memory():
    assert device.is_out_of_memory(RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9"))
    # In a process of its own, since Wine has crashed soon after such a request.
    code = "import torch\ntry: torch.empty(2**60, dtype=torch.uint8)\nexcept RuntimeError as e: print(e, flush=True)"
    said = subprocess.run([sys.executable, "-c", code], input="", capture_output=True, text=True).stdout
    assert device.is_out_of_memory(RuntimeError(said))


@pytest.mark.parametrize(("available", "room"), [(3, 5), (14, 10)])
def test_a_mac_shares_its_memory(monkeypatch, available, room):
    caps = []
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    monkeypatch.setattr(host_memory, "available_and_total", lambda: (available * GIB, 16 * GIB))
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", caps.append)
    for name, size in (("recommended_max_memory", 10), ("driver_allocated_memory", 2), ("current_allocated_memory", 1)):
        monkeypatch.setattr(torch.mps, name, lambda size=size: size * GIB)
    device.forbid_paging(MPS)
    assert (device.TorchDevice(MPS).free_memory(), caps) == ((room - 1) * GIB, [(room + 1) / 10])


@pytest.mark.parametrize(("macos", "dtype"), [((13, 6), torch.float16), ((14, 0), torch.bfloat16)])
def test_bf16_from_macos_14_on(monkeypatch, macos, dtype):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *least: macos >= least)
    assert backends.best_dtype(MPS) == dtype


@needs_gpu
@pytest.mark.skipif(not torch.version.cuda, reason="NVML is NVIDIA's")
def test_the_real_driver(monkeypatch):
    assert nvidia.advice() is None
    assert (torch.cuda.get_device_capability(0), torch.cuda.get_device_name(0)) in nvml.cards()
    assert nvml.cuda_release() >= 12
    free = nvml.free_memory(str(torch.cuda.get_device_properties(0).uuid))
    assert 0 < free <= torch.cuda.mem_get_info(0)[1]
    monkeypatch.setattr(device, "PAGES", True)
    monkeypatch.setattr(device, "CAPS", {})
    monkeypatch.setattr(nvml, "free_memory", lambda _: GIB)
    torch.cuda.empty_cache()
    try:
        device.forbid_paging(CUDA)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(torch.cuda.memory_reserved(0) + GIB, dtype=torch.uint8, device=CUDA)
    finally:
        torch.cuda.set_per_process_memory_fraction(device.CAPS[CUDA], CUDA)
