# ruff: noqa
# fmt: off
"""Import before torch. Gives a CPU-only torch a "cuda" device with real values, and an "nccl" that is gloo."""
import collections, ctypes, os, sys, types
lib = ctypes.CDLL(os.environ["FAKE_CUDA_LIBRARY"], ctypes.RTLD_GLOBAL)
lib.mock_stat.restype = ctypes.c_long
import torch
import torch.distributed as dist

CARDS, cuda, C = int(os.environ.get("FAKE_CUDA_CARDS", 1)), torch.cuda, torch._C
from fake_cuda import log
events, traffic = log.synchronisations, log.collectives

def place():
    f, found = sys._getframe(2), []
    while f and len(found) < 2:
        name = f.f_code.co_filename
        if "mockcuda" not in name and "contextlib" not in name:
            found.append("/".join(name.split("/")[-2:]) + f":{f.f_lineno}")
        f = f.f_back
    return " < ".join(found)

fork_hits = []
@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _listen(what):
    if what != b"FORK" and b"async" not in what: events.append(log.Synchronisation(what.decode(), log.place()))
lib.mock_listen(_listen)

def _index(d=None):
    d = d if isinstance(d, (int, type(None))) else torch.device(d).index
    return lib.mock_device(-1) if d is None else d
def _lazy_init():
    if lib.mock_forked():
        fork_hits.append(("lazy_init", place()))
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
def _exchange(i):
    old = lib.mock_device(-1); lib.mock_device(i); return old
card = types.SimpleNamespace(name="mock", total_memory=80 << 30, major=9, minor=0, multi_processor_count=132, max_threads_per_multi_processor=2048, memory_clock_rate=2619000, memory_bus_width=5120)
cuda.default_generators = tuple(torch.Generator().manual_seed(1) for _ in range(CARDS))
for i, g in enumerate(cuda.default_generators):
    torch.ops.mock.set_generator(i, g)
vars(cuda).update(
    _initialized=True, _lazy_init=_lazy_init, _is_in_bad_fork=lambda: bool(lib.mock_forked()), is_available=lambda: True,
    device_count=lambda: CARDS, _exchange_device=_exchange, _maybe_exchange_device=lambda i: _exchange(i),
    get_device_properties=lambda d=None: _lazy_init() or card, is_bf16_supported=lambda *a, **k: True, empty_cache=lambda: None,
    is_current_stream_capturing=lambda: _lazy_init() or False, max_memory_allocated=lambda d=None: lib.mock_stat(1),
    memory_allocated=lambda d=None: lib.mock_stat(0), reset_peak_memory_stats=lambda d=None: lib.mock_reset(),
    mem_get_info=lambda d=None: (card.total_memory - lib.mock_stat(0), card.total_memory))
cuda.random._lazy_init, cuda.random.device_count = _lazy_init, cuda.device_count
C._cuda_getDevice, C._cuda_setDevice = lambda: lib.mock_device(-1), lambda i: lib.mock_device(i) and None
C._cuda_synchronize = lambda: events.append(log.Synchronisation("synchronize", log.place()))
C._cuda_clearCublasWorkspaces = lambda: None
torch.accelerator.empty_cache = lambda: None

def host(t):
    if not isinstance(t, torch.Tensor) or not t.is_cuda:
        return t
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        return torch.ops.mock.on_host(t.detach())

# "nccl": gloo on copies. As with NCCL, the output is not there (it is NaN) until `wait`, and the input must not change.
_init = dist.init_process_group
def init(backend=None, *a, device_id=None, **k):
    return _init("cpu:gloo" if backend == "nccl" else backend, *a, **k)
dist.init_process_group = init

class Work:
    def __init__(self, work, pairs, group): self.work, self.pairs, self.group = work, pairs, group
    def wait(self, *_):
        from datetime import timedelta
        while self.pairs:
            try: self.work.wait(timedelta(seconds=0.2)); break
            except RuntimeError:
                if self.work.is_completed(): self.work.wait(); break
                if self.group in _aborted: break
        with C._DisableTorchDispatch(), C.DisableTorchFunction(), torch.inference_mode():
            for i, (real, copy) in enumerate(self.pairs):
                if i == 0: real.copy_(copy)
                else: assert torch.equal(real.view(-1).view(torch.uint8), copy.view(-1).view(torch.uint8)), "RACE: an input changed in flight"
        self.pairs = []
        return True
_aborted = []
def _wrap(name):
    real = getattr(dist, name)
    def call(*args, group=None, async_op=False, **k):
        tensors = [a for a in args if isinstance(a, torch.Tensor)]
        if not any(t.is_cuda for t in tensors):
            if tensors: traffic.append(log.Collective(name, "cpu", str(tensors[0].dtype), tensors[0].nbytes, dist.get_world_size(group), place()))
            return real(*args, group=group, async_op=async_op, **k)
        assert all(t.device == torch.device("cuda", lib.mock_device(-1)) and t.is_contiguous() for t in tensors), "NCCL refuses this tensor"
        traffic.append(log.Collective(name, "cuda", str(tensors[0].dtype), max(t.nbytes for t in tensors), dist.get_world_size(group), place()))
        if dist.get_backend(group) == "fake":
            return real(*map(host, args), group=group, async_op=async_op, **k)
        with C._DisableTorchDispatch(), C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
            pairs = [(host(t), host(t).clone()) for t in tensors]
            work = real(*[c for _, c in pairs], *args[len(pairs):], group=group, async_op=True, **k)
            if pairs[0][0].numel():
                with torch.inference_mode(): pairs[0][0].reshape(-1).view(torch.uint8).fill_(255)
        work = Work(work, pairs, group)
        return work if async_op else work.wait() and None
    setattr(dist, name, call)
for name in ("all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single"):
    _wrap(name)
_all_gather = dist.all_gather
dist.all_gather = lambda outs, t, *a, **k: _all_gather([host(o) for o in outs], host(t), *a, **k)
_clone = torch.UntypedStorage.clone  # the constructor of a storage knows no "cuda" in a CPU build
torch.UntypedStorage.clone = lambda s: torch.empty(0, dtype=torch.uint8, device=s.device).set_(s).clone().untyped_storage() if s.device.type == "cuda" else _clone(s)
_abort = dist.ProcessGroup.abort  # NCCL's abort releases a waiting host, and gloo's does not
dist.ProcessGroup.abort = lambda group: (_aborted.append(group), _abort(group))[1]
