import io
import json
import pickle
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from blocks import Block
from lab import Net, Task
from test_planner import planned
from torch import nn

from lightning_mp import Plan, advise
from lightning_mp.plan import plan_file
from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.trace import guess
from lightning_mp.run.config import Config

VERSION_1 = Path(__file__).parents[1] / "data" / "saved_plan_1.json"
STYLES = {"qkv": "column", "mix": "row", "gates": "column", "down": "row"}


def cuts(plan):
    return {name: (axis, cut, choice.paired) for name, (axis, cut, choice) in plan.cuts().items()}


def edited(edit):
    content = json.loads(VERSION_1.read_text())
    edit(content)
    Path("edited.json").write_bytes(json.dumps(content, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    return Config.read({"plan": "edited.json"})


@pytest.mark.parametrize("path", ["saved.json", VERSION_1], ids=["new", "version 1"])
def test_a_saved_plan_comes_back_the_same(path):
    plan = planned(Block(), torch.zeros(2, 6, 12))
    plan.save("saved.json")
    again = Config.read({"plan": path}).given_plan
    assert cuts(again) == cuts(plan) and dict(again) == STYLES and again.fits(guess(Block()), 2)


class OnlyPlans(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("lightning_mp", "Plan")
        return Plan


def tied_stacks():
    """The second layer never runs, so it does not learn that the first axis holds the inputs."""
    first = Net(lambda net, x: torch.einsum("bei,ieo->beo", x, net.stack), stack=nn.Parameter(torch.ones(64, 2, 4)))
    return Net(lambda net, x: net.first(x), first=first, second=Net(None, stack=first.stack))


@pytest.mark.parametrize(
    ("make", "shape", "overrides"), [(Block, (2, 6, 12), {}), (tied_stacks, (3, 2, 64), {"first.stack": "row"})]
)
def test_a_pickle_holds_the_public_name_and_built_in_data(make, shape, overrides):
    plan = planned(make(), torch.zeros(shape), overrides=overrides)
    assert plan.cuts()
    for again in (OnlyPlans(io.BytesIO(pickle.dumps(plan))).load(), plan_file.from_data(plan.__getstate__())):
        assert cuts(again) == cuts(plan) and str(again) == str(plan)
        assert again.__getstate__() == plan.__getstate__()


def test_a_plan_fits_only_its_own_ranks_mode_and_shapes():
    plan, wider, longer, aliased = Config.read({"plan": VERSION_1}).given_plan, Block(), Block(), Block()
    wider.mix, longer.extra, aliased.view = nn.Linear(12, 13), nn.Linear(2, 2), aliased.qkv.weight.detach()[0]
    assert not plan.fits(guess(Block()), 3) and not plan.fits(guess(Block()), 2, layerwise=True)
    assert not any(plan.fits(guess(module), 2) for module in (wider, longer, aliased))


def test_without_ranges_only_the_styles_count():
    config = edited(lambda content: content["layers"][0].update(cut="Row", ranges=None))
    assert config.given_plan is None and config.plan == STYLES | {"qkv": "row"}
    advise(Task(Block()), (torch.zeros(2, 6, 12),) * 2, 2, link="pcie", min_shard_size=0).write_json("plan.json")
    assert Config.read({"plan": "plan.json"}).plan == {f"net.{name}": style for name, style in STYLES.items()}


def test_a_layer_edited_to_stay_whole_is_planned_anew():
    config = edited(lambda content: content["layers"][0].update(cut="replicate"))
    assert config.given_plan is None and config.plan == STYLES | {"qkv": "replicate"}


def test_the_names_in_a_plan_are_no_globs():
    module = nn.Sequential(OrderedDict({"a[0]": nn.Linear(4, 6), "a*": nn.Linear(6, 4), "a0": nn.Linear(4, 4)}))
    plan = make_plan(guess(module), 2, {"a[[]0]": "column", "a[*]": "row", "a0": "replicate"}, 0)
    plan.save("saved.json")
    for given in (plan, "saved.json"):
        assert dict(make_plan(guess(module), 3, Config.read({"plan": given}).plan, 0)) == dict(plan)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda content: content.update(format_version=2), "needs a newer lightning_mp"),
        (lambda content: content.pop("layers"), "lacks 'layers'"),
        (lambda content: content["layers"][0].update(cut="row"), "qkv do not divide its 12 indices; delete them"),
        (lambda content: content["layers"][0].update(cut="diagonal"), "unknown style 'diagonal'"),
        (lambda content: content["layers"][1].update(ranges=[[[0, 8]], [[4, 12]]]), "mix do not divide"),
    ],
)
def test_a_wrong_file_is_refused_with_the_reason(edit, said):
    with pytest.raises(ValueError, match=f"edited.json.*{said}"):
        edited(edit)


def test_a_missing_or_cut_off_file_is_refused():
    Path("short.json").write_text(VERSION_1.read_text()[:100])
    for name in ("missing.json", "short.json"):
        with pytest.raises(ValueError, match=name):
            Config.read({"plan": name})


@pytest.mark.parametrize("wrong", [None, {"a": 1}])
def test_a_value_of_the_wrong_type_is_refused_by_its_place(wrong):
    whole = json.loads(VERSION_1.read_text())
    for key in whole:
        with pytest.raises(ValueError, match=f"edited.json: {key} must be"):
            edited(lambda content, key=key: content.update({key: wrong}))
    for key in whole["layers"][1].keys() - ({"bias", "ranges"} if wrong is None else set()):  # these two may be null
        with pytest.raises(ValueError, match=rf'edited.json: (layers\[1\]\.{key}|the "{key}" of mix) must be'):
            edited(lambda content, key=key: content["layers"][1].update({key: wrong}))


def test_numbers_with_a_point_and_styles_in_capitals_are_read():
    config = edited(lambda content: content.update(ranks=2.0) or content["layers"][0].update(cut=" COLUMN"))
    assert cuts(config.given_plan) == cuts(Config.read({"plan": VERSION_1}).given_plan)


def test_saving_replaces_a_plan_and_no_other_file():
    plan = Config.read({"plan": VERSION_1}).given_plan
    Path("plan.json").write_text(VERSION_1.read_text()[:100])
    plan.save("plan.json")
    assert dict(Config.read({"plan": "plan.json"}).given_plan) == STYLES
    Path("results.json").write_text('{"loss": 1}')
    with pytest.raises(FileExistsError, match="results.json is no plan"):
        plan.save("results.json")
    assert Path("results.json").read_text() == '{"loss": 1}'
