"""Each patch ends when nothing sharded is left."""

import gc
import sys
from itertools import permutations
from types import SimpleNamespace

import pytest
import torchmetrics
from lab import Lab, Task, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_mp import advise
from lightning_mp._compat.patches import Interceptor, Patches, SharedPatches


def callables():
    """The places in the libraries that hold a function of ours, and the types that foreach kernels accept."""
    found, seen = {}, set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "lightning", "torchmetrics") and module is not None:
            classes = [each for each in vars(module).values() if issubclass(type(each), type)]
            for owner in [each for each in (module, *classes) if id(each) not in seen]:
                seen.add(id(owner))
                for key, value in list(vars(owner).items()):
                    value = value.fget if type(value) is property else value
                    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
                    if type(value) is type(callables) and "/lightning_mp/" in value.__code__.co_filename:
                        found[f"{getattr(owner, '__name__', name)}.{key}"] = value
    types = sys.modules["torch.optim.optimizer"]._foreach_supported_types
    return set(found) | {each.__name__ for each in types}


class Measured(Task):
    def __init__(self):
        super().__init__(mlp())
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.mean.update(loss := super().training_step(batch))
        return loss


@pytest.mark.parametrize(
    "options", [{}, {"layerwise": True}, {"shard_optimizer": True}, {"keep_sharded": True}], ids=str
)
def test_none_is_left_after_a_run(options):
    def scenario(lab):
        gc.collect()  # the sharded tensors of earlier tests in this process
        gc.disable()
        before, during = callables(), set()
        look = LambdaCallback(on_train_end=lambda *_: during.update(callables()))
        lab.fit(Measured(), callbacks=[look, ModelCheckpoint(lab.folder)], enable_checkpointing=True)
        assert {"Metric.sync", "Tensor.set_", "ModelCheckpoint._link_checkpoint", "ShardedParameter"} <= during - before
        assert any(name.endswith("Function.apply") for name in during - before)
        if options.get("keep_sharded"):
            assert "Tensor.set_" in callables()
            del lab.last, look  # both refer to the module
            gc.collect()
        assert callables() == before

    Lab(2, 1 + ("shard_optimizer" in options), **options).run(scenario)


def test_none_is_left_after_advice():
    gc.collect()
    before = callables()
    advice = advise(Task(mlp()), vectors()[0], 2, link="pcie", min_shard_size=0)
    assert callables() == before and advice.grids[1].plan.sharded_share


def test_shared_patches_last_as_long_as_their_last_holder():
    owner, shared = SimpleNamespace(value=1), SharedPatches()
    shared.installs(lambda patches: patches.replace(owner, "value", lambda value: value + 1))
    first, second = shared.hold(), shared.hold()
    del first
    assert owner.value == 2
    del second
    assert owner.value == 1


def test_a_later_patch_of_somebody_elses_stays():
    owner = SimpleNamespace(value="own")
    with Patches() as patches:
        patches.set(owner, "value", "ours")
        patches.set(owner, "added", "ours")
        owner.value = "theirs"
    assert vars(owner) == {"value": "theirs"}


def adding(word):
    return lambda function: lambda: function() | {word}


@pytest.mark.parametrize("order", list(permutations("abc")), ids="".join)
def test_patches_come_off_in_any_order(order):
    class Owner:
        def words(self):
            return set()

    owner, in_force = Owner(), {word: Patches() for word in "abc"}
    for word, patches in in_force.items():
        patches.wrap(owner, "words", adding(word))
        patches.set(owner, "flag", True)
    for word in order:
        assert owner.flag
        in_force.pop(word).undo()
        assert owner.words() == set(in_force)
    assert not vars(owner)


def test_a_patch_ends_beneath_another_librarys():
    owner, below, above = SimpleNamespace(words=set), Patches(), Patches()
    below.wrap(owner, "words", adding("below"))
    found = owner.words
    owner.words = theirs = adding("theirs")(found)
    above.wrap(owner, "words", adding("above"))
    below.undo()
    assert owner.words() == {"theirs", "above"}
    above.undo()
    assert owner.words is theirs
    owner.words = found
    assert owner.words() == set()


@pytest.mark.parametrize("order", list(permutations("abc")), ids="".join)
def test_listeners_share_one_patch_and_leave_in_any_order(order):
    owner, listening, entries = SimpleNamespace(words=set), {word: Patches() for word in "abc"}, set()
    interceptor = Interceptor(owner, "words")
    for word, patches in listening.items():
        interceptor.listen(patches, adding(word))
    for word in order:
        entries.add(owner.words)
        assert interceptor.without_listeners() is set
        listening.pop(word).undo()
        assert owner.words() == set(listening)
    assert len(entries) == 1 and owner.words is set


def test_a_listener_runs_once_beneath_and_above_another_librarys_patch():
    def appending(word):
        return lambda function: lambda: [*function(), word]

    owner = SimpleNamespace(words=list)
    interceptor = Interceptor(owner, "words")
    with Patches() as patches:
        interceptor.listen(patches, appending("first"))
        owner.words = theirs = appending("theirs")(owner.words)
        interceptor.listen(patches, appending("second"))
        assert owner.words() == ["first", "second", "theirs"] and interceptor.without_listeners() is theirs
    with Patches() as patches:
        interceptor.listen(patches, appending("third"))
        assert owner.words() == ["theirs", "third"]
    assert owner.words is theirs
