"""The faults that generated models have shown, each in its smallest form."""

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, pair, vectors
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.trace import guess
from lightning_mp.run.config import Config


@pytest.mark.parametrize("merge", [lambda y: y.flatten(2), lambda y: y.contiguous().view(*y.shape[:2], -1)])
def test_a_rank_with_one_head_may_make_a_view_where_the_others_make_a_copy(merge):
    """Its strides cannot tell where the axis of heads lies. What the ranks compute afterwards must stay readable."""

    def attend(net, x):
        q = net.q(x).unflatten(-1, (3, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(F.rms_norm(q, (4,)), q, q)
        return net.head(net.mix(merge(y.transpose(1, 2))))

    def scenario(lab):
        net = Net(attend, q=nn.Linear(10, 12), mix=nn.Linear(12, 10), head=nn.Linear(10, 53))
        task = Task(net, lambda net, batch: F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].argmax(-1).flatten()))
        return lab.fit(task, vectors((6, 10), (6, 53), steps=2))

    matches_one_device(scenario)


def test_a_forward_pass_on_one_rank_does_not_bring_that_rank_to_the_recompile_limit_before_the_others():
    """It would then run eager code beside their compiled code, which sums the gradient of `shift` at another time."""

    def predict(trainer, module, *_):
        if trainer.is_global_zero:
            with torch.no_grad():
                module.net(torch.zeros(1, 10))

    def scenario(lab):
        torch._dynamo.config.recompile_limit = 1
        block = pair(lambda net, x: net.down((net.up(x) + net.shift).tanh()), shift=nn.Parameter(torch.zeros(23)))
        if lab.mp:
            block.compile(backend="aot_eager")
        task = Task(nn.Sequential(nn.Linear(10, 10), block))
        return lab.fit(task, vectors(steps=2), callbacks=[LambdaCallback(on_train_batch_end=predict)])

    matches_one_device(scenario)


def test_the_ranks_of_a_layerwise_replica_may_use_different_fsdp_weights_between_its_sharded_layers():
    def branch(net, x):
        h = F.glu(net.up(x))  # The first step's dry run gives `up` another cut.
        for scale in list(net.scales)[: int(x[0, 0])]:
            h = h * scale
        return net.down(h)

    def scenario(lab):
        scales = nn.ParameterList(torch.rand(23) for _ in range(3))
        net = Net(branch, up=nn.Linear(10, 46), down=nn.Linear(23, 5), scales=scales)
        batches = list(lab.loader())
        for step, (x, _) in enumerate(batches):
            x[0, 0] = (lab.replica + step + 1) % 4 if lab.replica in (0, 3) else 0
        return lab.fit(Task(net), DataLoader(batches, batch_size=None), num_sanity_val_steps=2)

    want = Lab(1, 4).run(scenario)[0]
    assert_same(Lab(2, 2, layerwise=True, shard_weights=True, timeout=30).run(scenario)[0], want)


def test_a_plan_that_data_parallelism_has_saved_keeps_no_layer_whole():
    make_plan(guess(mlp()), 1, {}, 0).save("plan.json")
    styles = Config.read({"plan": "plan.json"}).plan
    assert dict(make_plan(guess(mlp()), 2, styles, 0)) == {"1": "column", "3": "row"}
