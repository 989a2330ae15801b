"""The order of operations on the code that GPUs run, which on CPUs is that of `shared_memory=False`."""

import fake_peers
import lightning as L
import pytest
import torch
import torch.distributed as dist
from blocks import SEQUENCES, Block
from lab import QUIET, Lab, Task, matches_one_device, mlp
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mp import HybridParallelStrategy, local_tensor
from lightning_mp.app.networks import GPT
from lightning_mp.comm.headers import describe
from lightning_mp.comm.transports.gloo import Gloo
from lightning_mp.comm.transports.torch_distributed import TorchDistributed


class Recorder(TorchDispatchMode):
    """Lists the products, exchanges, waits and reads of a value in the last step."""

    def __init__(self):
        super().__init__()
        self.events, start = [], TorchDistributed._launch

        def recording(transport, header, collective, *args):
            assert all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))
            self.events.append(f"start {describe(header)}")
            wait = start(transport, header, collective, *args)
            return lambda: (self.events.append(f"wait {describe(header)}"), wait())[1]

        TorchDistributed._launch = recording
        self.callback = LambdaCallback(on_train_batch_start=self.begin, on_train_batch_end=self.end)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm") or name in ("_local_scalar_dense", "nonzero", "equal"):
            self.events.append("product" if "mm" in name else "read")
        return func(*args, **(kwargs or {}))

    def begin(self, trainer, module, batch, index):
        if index == 3:
            self.events.clear()
            self.__enter__()

    def end(self, trainer, module, output, batch, index):
        if index == 3:
            self.__exit__(None, None, None)
            self.step = list(self.events)


def steady_step(lab, module, data=None, **flags):
    def scenario(lab):
        recorder = Recorder()
        lab.trainer(callbacks=[recorder.callback], **flags).fit(module, lab.loader(data))
        return recorder.step

    return lab.run(scenario)[0]


def test_the_backward_sum_overlaps_the_weights_gradient():
    events = steady_step(Lab(2, shared_memory=False), Task(mlp()))
    start = next(i for i, event in enumerate(events) if event.startswith("start gradient of the input"))
    assert events[start + 1] == "product" and events[start + 2].startswith("wait gradient of the input")


def test_averaging_overlaps_the_backward_pass(monkeypatch):
    monkeypatch.setattr(Gloo, "_is_small", lambda *_: False)  # as buckets of the usual size are not
    events = steady_step(Lab(1, 2, shared_memory=False, bucket_cap_mb=0.001), Task(mlp(nn.Linear(23, 23))))
    last_product = max(i for i, event in enumerate(events) if event == "product")
    assert any(event.startswith("start averaging") for event in events[:last_product])
    assert not any(event.startswith("wait averaging") for event in events[:last_product])


def language_model(width=16, heads=4):
    def loss(net, batch):
        return nn.functional.cross_entropy(net(batch[0]).flatten(0, 1), batch[0].flatten())

    return Task(GPT(context=4, width=width, depth=2, heads=heads), loss)


TEXT = [(torch.randint(256, (8, 4)),)] * 4


def test_a_steady_step_reads_no_value_and_clips_with_one_collective():
    events = steady_step(Lab(2, 2, shared_memory=False), language_model(), TEXT, gradient_clip_val=0.1)
    started = [event for event in events if event.startswith("start") and "uint8" not in event]
    assert "read" not in events and not any("gathering" in event for event in events)
    assert sum("norms" in event for event in started) == 1
    # Four a block; two tables, the head and the loss; the norms; one bucket and its flags.
    assert len(started) == 2 * 4 + 4 + 1 + 2


def test_one_rank_of_an_eight_by_eight_mesh():
    def work():
        fake_peers.join(64)
        recorder, module, held = Recorder(), language_model(64, 8), []
        look = LambdaCallback(on_train_end=lambda *_: held.append(local_tensor(module.net.blocks[0].up.weight).shape))
        strategy = HybridParallelStrategy(shared_memory=False, min_shard_size=0, keep_sharded=True)
        flags = {"max_epochs": 1, "use_distributed_sampler": False, "callbacks": [recorder.callback, look], **QUIET}
        trainer = L.Trainer(accelerator="cpu", devices=8, num_nodes=8, strategy=strategy, **flags)
        with fake_peers.echoing():
            trainer.fit(module, Lab().loader(TEXT))
        mesh = strategy._mesh
        members = [dist.get_process_group_ranks(group.process_group) for group in (mesh.model, mesh.data)]
        return members, held, sum(event.startswith("start") and "uint8" not in event for event in recorder.step)

    members, held, collectives = alone(work)
    assert members == [list(range(8)), list(range(0, 64, 8))] and held == [(32, 64)]
    assert collectives == 2 * 4 + 3 + 2  # as above, but four positions are too few to shard


@pytest.mark.parametrize(("what", "mesh"), [("module", (1, 2)), ("blocks", (2, 1))], ids=str)
def test_a_compiled_module_gives_the_same_results_and_keys(what, mesh):
    def scenario(lab):
        net = nn.Sequential(Block(), Block())
        if what == "blocks":
            net = nn.Sequential(*(torch.compile(block, backend="aot_eager") for block in net))
        module = torch.compile(Task(net), backend="aot_eager") if what == "module" else Task(net)
        return lab.fit(module, SEQUENCES)

    matches_one_device(scenario, *mesh)
