"""Convolutions that are cut by channels. test_rules.py tries each function on its own."""

import pytest
import torch
from families import collectives_a_block
from lab import Net, Task, matches_one_device, vectors
from torch import nn

from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.tracer import Tracer

IMAGES = vectors((6, 4, 4), (6, 4, 4))


def block(*between):
    layers = nn.Sequential(nn.Conv2d(6, 24, 3, padding=1, padding_mode="reflect"), *between, nn.Conv2d(24, 6, 1))
    return Net(lambda net, x: x + net.layers(x), layers=layers)


def planned(net, x, least=0):
    tracer = Tracer(net)
    with tracer.tracing():
        net(x)
    return make_plan(tracer.trace, 2, {}, least)


@pytest.mark.parametrize(
    "between",
    [
        lambda: [nn.GroupNorm(3, 24), nn.SiLU(), nn.Dropout2d()],
        lambda: [nn.BatchNorm2d(24), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)],
        lambda: [nn.InstanceNorm2d(24), nn.PixelUnshuffle(2), nn.PReLU(96), nn.PixelShuffle(2)],
        lambda: [nn.Conv2d(24, 48, 3, groups=24), nn.ConvTranspose2d(48, 24, 3, groups=6)],
    ],
)
def test_they_pair_up_across_what_keeps_channels_apart(between):
    plan = planned(block(*between()), IMAGES[0][0])
    assert all(choice.paired for choice in plan.choices) and not plan.gathers
    assert (plan.choices[0].style, plan.choices[-1].style) == ("column", "row")


def test_a_pair_takes_one_sum_in_each_pass_with_the_gradients_of_its_norm():
    def task(blocks):
        return Task(nn.Sequential(*(block(nn.GroupNorm(4, 24), nn.SiLU()) for _ in range(blocks))))

    assert collectives_a_block(task, IMAGES)[0] == 2


def test_by_default_a_convolution_is_cut_only_where_that_pays():
    net = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3))
    assert list(planned(net, torch.zeros(2, 128, 8, 8), None).values()) == ["column", "row"]
    plan = planned(net, torch.zeros(2, 128, 32, 32), None)
    assert not plan.sharded_share and "activations are larger than its weight" in str(plan)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_with_running_statistics_groups_and_dropout(layout):
    def scenario(lab):
        norms = [nn.BatchNorm2d(24, momentum=None), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Dropout2d(0.2)]
        grouped = [nn.Conv2d(24, 24, 3, padding="same", groups=4), nn.ConvTranspose2d(24, 24, 1, groups=2)]
        net = nn.Sequential(block(*norms), nn.Dropout(0.2), block(*grouped)).to(memory_format=layout)
        return lab.fit(Task(net), IMAGES)

    matches_one_device(scenario, 3)


def test_a_gradient_penalty_with_divided_weights():
    def loss(net, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(net(x).tanh().sum(), x, create_graph=True)
        return slope.square().mean()

    def scenario(lab):
        return lab.fit(Task(block(nn.GroupNorm(4, 24), nn.Tanh()), loss), IMAGES, limit_val_batches=0)

    matches_one_device(scenario, 2, 2, shard_weights=True)


def test_a_unet_of_diffusers():
    from diffusers import UNet2DConditionModel

    def loss(net, batch):
        x, text = batch[0], batch[1]
        return (net(x, (x[:, 0, 0, 0].abs() * 100).long(), text).sample - x.tanh()).square().mean()

    def scenario(lab):
        net = UNet2DConditionModel(
            block_out_channels=(16, 32),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=12,
            attention_head_dim=4,
            norm_num_groups=4,
            dropout=0.1,
        )
        result = lab.fit(Task(net, loss), vectors((4, 4, 4), (3, 12), steps=2))
        assert not lab.mp or lab.last.strategy.plan.sharded_share > 0.95
        return result

    matches_one_device(scenario)


class Marked(torch.Tensor):
    pass


class Wilful(torch.Tensor):
    """It lets no other subclass have a say."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Marked, Wilful])
def test_inputs_of_a_subclass(kind):
    def scenario(lab):
        layers = nn.Sequential(nn.Conv2d(6, 8, 1), nn.ReLU(True), nn.Conv2d(8, 6, 1), nn.ReLU(True))
        layers.extend([nn.Linear(4, 6), nn.ReLU(True), nn.Linear(6, 4), nn.ReLU(True)])
        net = Net(lambda net, x: net.layers(x.as_subclass(kind)).as_subclass(torch.Tensor), layers=layers)
        return lab.fit(Task(net), IMAGES)

    matches_one_device(scenario)
