"""`torch.cuda.Stream` and `torch.cuda.Event`, on top of `torch.Stream` and `torch.Event`, which the library serves."""

import torch
from torch import _C, cuda

_CUDA = 1  # the number of the device type


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        card = cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", card), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event) -> None:
        event.wait(self)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _current_stream(card: int) -> tuple[int, int, int]:
    return _C._accelerator_getStream(card).stream_id, card, _CUDA


def install() -> None:
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    _C._cuda_getCurrentStream = _current_stream
    _C._cuda_getCurrentRawStream = lambda card: _current_stream(card)[0]
    _C._cuda_getDefaultStream = lambda card: (0, card, _CUDA)
    _C._cuda_setStream = lambda **identity: _C._accelerator_setStream(torch.Stream(**identity))
