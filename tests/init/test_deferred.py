"""Whatever is done to a meta-built module arrives, or is an error that names the tensor."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import accelerate
import pytest
import torch
import transformers
from deferring import assert_as_ordinary, filled, on_meta, values
from families import build
from lab import Net, assert_same
from ranks import alone
from safetensors.torch import save_file
from torch import nn
from torch._subclasses import FakeTensorMode

from lightning_mp import load_weights
from lightning_mp.comm.group import Group
from lightning_mp.init import materialise
from lightning_mp.init.tensor import defer


def layers():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Conv2d(2, 3, 2))


def known():
    stream = torch.Generator().manual_seed(5)
    shapes = on_meta(layers).state_dict()
    return {name: (9 * torch.rand(t.shape, generator=stream, device="cpu")).to(t.dtype) for name, t in shapes.items()}


def overwrite_its_source(net):
    source = torch.ones(6, device="cpu")
    net[0].bias.data.copy_(source)
    source.zero_()


EDITS = {
    "through data": lambda net: net[0].weight.data.mul_(2).add_(1),
    "through a view": lambda net: net[2].weight.detach().T[1:3].zero_(),
    "through the state dict": lambda net: net.state_dict()["0.bias"].fill_(3),
    "by an index": lambda net: net[2].weight.data.__setitem__(torch.tensor([0, 4], device="cpu"), 7.0),
    "from itself": lambda net: net[2].weight.data[0].add_(net[2].weight.data[1]),
    "an initialiser that skips meta": lambda net: nn.init.trunc_normal_(net[0].weight, std=0.5),
    "an initialiser with out=": lambda net: nn.init.eye_(net[2].weight),
    "dirac": lambda net: nn.init.dirac_(net[4].weight),
    "reset": lambda net: net[2].reset_parameters(),
    "a buffer": lambda net: (net[1].running_var.mul_(3), net[1].num_batches_tracked.add_(2)),
    "assigning data": lambda net: setattr(net[0].bias, "data", torch.arange(6.0, device="cpu")),
    "from a tensor that then changes": overwrite_its_source,
    "from another layer": lambda net: net[3].load_state_dict(net[2].state_dict()),
    "a tie": lambda net: setattr(net[3], "weight", net[2].weight),
    "a deep copy": lambda net: net.append(copy.deepcopy(net[2])) and net[2].bias.data.zero_(),
    "a cast and back": lambda net: net.bfloat16().double(),
    "another layout": lambda net: net.to(memory_format=torch.channels_last)[4].weight.data[1, 1].zero_(),
    "load_state_dict": lambda net: net.load_state_dict(known()),
    "assign": lambda net: net[4].load_state_dict({"bias": known()["4.bias"]}, strict=False, assign=True),
}


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
@pytest.mark.parametrize("place", ["inside", "outside", "after load_state_dict", "before load_state_dict"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_arrives(name, place):
    state = known()

    def edit(net):
        if place.startswith("after"):
            net.load_state_dict(state)
        EDITS[name](net)
        if place.startswith("before"):
            net[0].load_state_dict({"weight": state["0.weight"], "bias": state["0.bias"]})
        return net

    if place == "inside":
        assert_as_ordinary(lambda: edit(layers()))
    else:
        assert_as_ordinary(layers, edit)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
@pytest.mark.parametrize("name", [name for name in EDITS if name not in ("reset", "an initialiser that skips meta")])
def test_an_edit_follows_load_weights(name):
    def edit(net):
        load_weights(net, "known.safetensors")
        EDITS[name](net)

    save_file(known(), "known.safetensors")
    assert_as_ordinary(layers, edit)


def test_a_layer_that_is_reset_after_load_weights_is_fresh():
    save_file(known(), "known.safetensors")
    load_weights(net := on_meta(layers), "known.safetensors")
    net[2].reset_parameters()
    assert 0 < filled(net)[2].weight.abs().max() <= 6**-0.5
    assert_same(net[3].weight.data, known()["3.weight"], 0)


def test_a_deep_copy_has_the_numbers_that_a_generator_of_ones_own_gave():
    def edit(net):
        nn.init.normal_(net[2].weight, generator=torch.Generator().manual_seed(4))
        net.append(copy.deepcopy(net[2]))

    assert_as_ordinary(layers, edit)


def test_a_part_of_a_loaded_weight_can_be_copied():
    def grow(net):
        load_weights(net, "known.safetensors")
        wider = nn.Linear(6, 8, bias=False, device=net[3].weight.device)
        wider.weight.data.zero_()[:6] = net[3].weight.data
        net[3] = wider
        net[2].weight = nn.Parameter(net[2].weight[1:4].detach().clone())

    save_file(known(), "known.safetensors")
    assert_as_ordinary(layers, grow)


LOSSES = {
    "computed": lambda net: setattr(net[2].weight, "data", net[2].weight.data * 2),
    "replaced": lambda net: setattr(net[2], "weight", nn.Parameter(net[3].weight @ net[3].weight)),
    "mixed with another": lambda net: net[2].weight.data.add_(net[3].weight),
    "foreach": lambda net: torch._foreach_mul_([net[2].weight.data, net[3].weight.data], 2),
    "inplace=True": lambda net: nn.functional.relu(net[2].weight.data, inplace=True),
    "as bits": lambda net: net[2].weight.data.view(torch.int64).zero_(),
    "moved": lambda net: net.__setitem__(2, nn.Linear(6, 6, bias=False).to("meta")),
    "aliased": lambda net: setattr(net[2].weight, "data", net[3].weight.data),
    "a table": lambda net: net.__setitem__(2, nn.Embedding.from_pretrained(torch.ones(3, 3, device="meta"))),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_edit_that_cannot_arrive_is_named(name):
    LOSSES[name](net := on_meta(layers))
    with pytest.raises(ValueError, match=r"2\.weight"):
        filled(net)


def test_a_buffer_that_was_computed_from_a_lost_one_is_named():
    net = on_meta(lambda: build("llama", 1).net)
    net.model.rotary_emb.inv_freq = net.model.rotary_emb.inv_freq / 2
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq"):
        filled(net)


def test_an_ordinary_tensor_cannot_read_a_meta_one():
    with pytest.raises(RuntimeError, match="cannot read a layer's `bias`"):
        torch.zeros(6).add_(on_meta(layers)[0].bias.data)


class Computes(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.register_buffer("steps", torch.zeros(3, dtype=torch.long))
        self.reset_parameters()

    def reset_parameters(self):
        self.gain.data.copy_(torch.randn(3))
        self.steps.copy_(torch.arange(3))
        nn.init.normal_(self.inner.bias)


def test_a_reset_that_computes_runs_again_in_its_place():
    def edit(net):
        net[0].gain.data.mul_(2)
        net[0].steps.add_(1)
        net[2].gain.data.zero_()
        net[2].reset_parameters()

    assert_as_ordinary(lambda: nn.Sequential(Computes(), nn.Linear(2, 2), Computes()), edit)


class Normalised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        if self.weight.device.type != "meta":
            self.weight.data /= self.weight.norm().item()


def test_a_reset_that_skips_the_meta_device_runs_again():
    assert_as_ordinary(lambda: nn.Sequential(Normalised(3, 4), nn.Linear(4, 2)))


class SkipsOnMeta(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Linear(3, 3))
        if not self[0].weight.is_meta:
            self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)


def test_init_weights_that_skips_the_meta_device_runs_before_later_edits():
    assert_as_ordinary(SkipsOnMeta, lambda net: nn.init.zeros_(net[1].bias) is None)


def test_init_weights_that_an_ordinary_build_does_not_call_does_not_run():
    class Unused(nn.Sequential):
        _init_weights = SkipsOnMeta._init_weights

    assert_as_ordinary(lambda: Unused(*layers()))


def test_a_reset_that_was_never_called_fills_a_lost_tensor_with_a_warning():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.gain = nn.Linear(3, 3), nn.Parameter(torch.randn(3))

        def reset_parameters(self):
            nn.init.ones_(self.gain), nn.init.ones_(self.inner.bias)

    with pytest.warns(match="values of gain were lost.*did not call"):
        net = filled(on_meta(Gain))
    assert net.gain.tolist() == [1, 1, 1] and net.inner.bias.max() < 1


def test_seeds_in_a_construction_count():
    def make():
        net, stream = layers(), torch.Generator()
        for seed in (1, 1, 0):
            torch.manual_seed(seed)
            net.extend([nn.Linear(3, 3), Computes()])
        with torch.random.fork_rng():
            torch.manual_seed(1)
            net.append(nn.Linear(5, 5))
        for index in (0, 2, 2):
            nn.init.normal_(net[index].weight, generator=stream.manual_seed(index)).data.mul_(2)
        nn.init.normal_(net[3].weight, generator=stream)
        return net.append(nn.Linear(3, 3))

    assert_as_ordinary(make)


def test_a_meta_build_changes_no_random_number_and_repeats_none():
    torch.manual_seed(0)
    want = torch.rand(3, 700)
    torch.manual_seed(0)
    net = nn.Sequential()
    for row in want:
        net.append(on_meta(lambda: nn.Linear(40, 40)))
        assert torch.equal(torch.rand(700), row)
    assert torch.cat([layer.weight.flatten() for layer in filled(net)]).unique().numel() > 4790


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("edit", [lambda t: t[:2].zero_(), lambda t: t.sign_(), lambda t: t[:2].copy_(t[2:] * t[2:])])
def test_a_tensor_that_is_edited_but_never_filled_is_named(edit, dtype):
    class Masks(nn.Linear):
        def reset_parameters(self):
            super().reset_parameters()
            self.register_buffer("mask", torch.ones(4, dtype=dtype)) if "mask" not in self._buffers else None
            edit(self.mask)

    with pytest.raises(ValueError, match="initialise mask"):
        filled(on_meta(lambda: Masks(2, 2)))


def test_resuming_names_what_was_not_loaded_and_allows_an_alias_in_an_attribute():
    def make():
        return nn.utils.spectral_norm(nn.Linear(3, 3))

    net, state = on_meta(make), make().state_dict()
    names = materialise.give_values(net, {}, [], state.keys(), Group(0, 1, None))
    state["weight_u"].fill_(torch.nan)  # the user's own
    net.load_state_dict({name: value for name, value in state.items() if name != "bias"}, strict=False)
    with pytest.raises(ValueError, match="has bias, but"):
        materialise.check_loaded(net, names, state, Group(0, 1, None))


@pytest.mark.parametrize(
    "read",
    [
        lambda net: net.cpu(),
        lambda net: net.to_empty(device="cpu"),
        lambda net: bool(net[0].weight.norm() > 1),
        lambda net: torch.distributions.constraints.positive_definite.check(net[2].weight * 2),
    ],
)
def test_reading_or_discarding_loaded_weights_is_named(read):
    save_file(known(), "known.safetensors")
    load_weights(net := on_meta(layers), "known.safetensors")
    with pytest.raises(RuntimeError, match="a layer's `weight` of shape"):
        read(net)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_other_uses_of_a_meta_module_work_as_without_this_package():
    class Mine(nn.Parameter):
        pass

    def use():
        net, batch = on_meta(layers)[:2], torch.ones(2, 4, device="meta")
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert net(batch).shape == (2, 6)
        assert torch.vmap(net[0])(batch).shape == torch.compile(net, backend="aot_eager", fullgraph=True)(batch).shape
        torch.save(net.state_dict(), file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue())).keys() == net.state_dict().keys()
        for _ in range(3):
            net.load_state_dict(known(), strict=False)
        assert sum(edit.is_snapshot for edit in defer(net[0].weight).edits) == 1
        assert type(Mine(net[0].weight.data)) is Mine

    alone(use)  # fake tensors and compiling may start autograd's threads, after which no rank could be forked


def test_a_plain_pickle_cannot_train_on_other_values():
    with pytest.raises(ValueError, match=r"0\.weight.*pickled"):
        filled(pickle.loads(pickle.dumps(on_meta(layers))))


def test_edits_of_a_transformers_model_follow_its_own_initialisation():
    def edit(net):
        net.lm_head.weight.data.mul_(3)
        net._init_weights(net.model.layers[0].mlp.up_proj)
        net.model.rotary_emb.inv_freq.mul_(0.5)
        return Net(None, policy=net, reference=copy.deepcopy(net), head=copy.deepcopy(net.lm_head))

    assert_as_ordinary(lambda: build("llama", 1).net, edit)


def test_a_parameter_that_the_context_missed_is_initialised_too():
    config = transformers.XLNetConfig(vocab_size=53, d_model=8, n_layer=1, n_head=2, d_inner=8)
    assert_as_ordinary(lambda: transformers.XLNetModel(config))  # it uses `torch.FloatTensor`


def test_a_layer_taken_from_a_transformers_model_is_named():
    with pytest.raises(ValueError, match=r"up_proj\.weight"):
        filled(on_meta(lambda: build("llama", 1).net.model.layers[0].mlp))


def test_a_module_that_was_moved_to_meta_is_reset_with_a_warning():
    torch.manual_seed(0)
    want = layers()
    with accelerate.init_empty_weights():
        net = layers()
    net[0].bias.data.zero_(), want[0].bias.data.zero_()
    torch.manual_seed(0)
    with pytest.warns(match="came to the meta device"):
        assert_same(values(filled(net)), values(want), 0)


def test_other_loaders_leave_ordinary_parameters():
    net = on_meta(layers)
    accelerate.utils.set_module_tensor_to_device(net, "0.bias", "cpu", torch.ones(6))
    assert type(net[0].bias) is nn.Parameter and net[0].bias.sum() == 6
    assert {type(p) for p in on_meta(layers).to_empty(device="cpu").parameters()} == {nn.Parameter}
    assert {type(p) for p in filled(net).parameters()} == {nn.Parameter}
    assert not any(vars(p) for p in net.parameters())
    assert b"lightning_mp" not in pickle.dumps(net)


def test_the_edit_log_travels_to_a_spawned_process():
    def travel(net):
        load_weights(net, "known.safetensors")
        net[0].weight.data.mul_(2)
        net[3].weight = net[2].weight
        net = pickle.loads(ForkingPickler.dumps(net)) if net[0].weight.is_meta else net
        net[0].weight.data.add_(1)
        assert net[3].weight is net[2].weight
        return net

    save_file(known(), "known.safetensors")
    assert_as_ordinary(layers, travel)
