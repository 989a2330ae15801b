"""The parts of `torch.cuda` that describe the cards and their memory, which a CPU build of torch lacks."""

import ctypes
from types import SimpleNamespace

import torch
from torch import _C, cuda

# Those of an H100.
_PROPERTIES = {
    "name": "stand-in",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "memory_clock_rate": 2619000,
    "memory_bus_width": 5120,
}


def set_capacity(size: int) -> None:
    """From now on each card has this many bytes, in this process and its forks. It does not start the driver."""
    for card in range(cuda.device_count()):
        torch.ops.fake_cuda.set_capacity(card, size)


def _index(device) -> int:
    return cuda._get_device_index(device, optional=True)


def _memory_info(device=None) -> tuple[int, int]:
    cuda._lazy_init()
    return _C._accelerator_getMemoryInfo(_index(device))


def _properties(device=None) -> SimpleNamespace:
    return SimpleNamespace(**_PROPERTIES, total_memory=_memory_info(device)[1])


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def install(library: ctypes.CDLL) -> None:
    def start_driver() -> None:
        if not library.fake_cuda_is_started():
            with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
                torch.ops.fake_cuda.start_driver()

    def call_unless_forked(function, **_) -> None:
        """torch puts off seeding until the driver starts. The stand-in's generators need no driver."""
        if not library.fake_cuda_is_forked():
            function()

    generators = tuple(torch.Generator(f"cuda:{card}") for card in range(library.fake_cuda_cards()))
    for generator in generators:
        torch.ops.fake_cuda.set_default_generator(generator)

    replacements = {
        "default_generators": generators,
        "device_count": lambda: library.fake_cuda_cards(),
        "is_available": lambda: True,
        "is_initialized": lambda: bool(library.fake_cuda_is_started()),
        "_initialized": True,  # Without it, `torch.utils.checkpoint` would not restore a card's random state.
        "_is_in_bad_fork": lambda: bool(library.fake_cuda_is_forked()),
        "_lazy_init": start_driver,
        "_lazy_call": call_unless_forked,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "mem_get_info": _memory_info,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: start_driver() or False,
    }
    for module in (cuda, cuda.random, cuda.memory):  # The last two have imported some of the names.
        vars(module).update({name: value for name, value in replacements.items() if name in vars(module)})

    # The library serves `torch.accelerator`, whose bindings every build has.
    _C._cuda_getDevice = _C._accelerator_getDeviceIndex
    _C._cuda_setDevice = _C._accelerator_setDeviceIndex
    _C._cuda_synchronize = lambda: _C._accelerator_synchronizeDevice(cuda.current_device())
    _C._cuda_memoryStats = _C._accelerator_getDeviceStats
    _C._cuda_resetPeakMemoryStats = _C._accelerator_resetPeakStats
    _C._cuda_resetAccumulatedMemoryStats = _C._accelerator_resetAccumulatedStats
    _C._cuda_setMemoryFraction = lambda fraction, card: torch.ops.fake_cuda.set_fraction(card, fraction)
    _C._cuda_emptyCache = _C._cuda_clearCublasWorkspaces = lambda: None
