"""However a Trainer call ends, torch, Lightning, torchmetrics and the Trainer are as they were before it."""

import copy
import gc
import inspect
import operator
import pickle
import signal
import sys
import threading
import warnings
from collections import namedtuple
from itertools import cycle
from types import ModuleType

import lightning as L
import torch
import torch.distributed as dist
import torchmetrics
from lab import QUIET, Lab, Task, assert_same, mlp, vectors
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import alone, rank, results
from torch import nn

from lightning_mp.comm import health, profiling

LIBRARIES = ("torch", "lightning", "lightning_utilities", "torchmetrics")
DATA = vectors(steps=2)


def namespaces():
    """The libraries' modules, their classes, and their registries of hooks and types, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and module is not None:
            found[id(module)] = name, vars(module)
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type):
                    found.setdefault(id(value), (f"{name}.{key}", vars(value)))
                elif issubclass(type(value), dict) and "hook" in key.lower():
                    found[id(value)] = f"{name}.{key}", value
    return dict(found.values())


def parts_of(owner, name, found):
    """The attributes of a Trainer and of its loops, connectors, plugins, callbacks and so on."""
    found[id(owner)] = name, vars(owner)
    for key, value in vars(owner).items():
        for part in value if type(value) is list else [value]:
            is_lightnings = type(part).__module__.startswith("lightning.") and hasattr(part, "__dict__")
            if is_lightnings and id(part) not in found:
                parts_of(part, f"{name}.{key}", found)
    return dict(found.values())


def settings(trainer, module):
    """What is compared by value."""
    configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config)
    owners = [trainer.strategy, *trainer.optimizers, *module.net.modules(), module, *module.parameters()]
    attributes = [(each, name, value) for each in owners for name, value in vars(each).items()]
    return {
        **{f"{each.__name__}.{name}": repr(getattr(each, name)) for each in configs for name in each._config},
        **{f"handler of {number}": signal.getsignal(number) for number in signal.valid_signals()},
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "autograd": (torch.is_grad_enabled(), torch._C._is_multithreading_enabled(), torch.is_autocast_enabled("cpu")),
        "saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_inference_mode_enabled()),
        "foreach": list(torch.utils._foreach_utils._foreach_supported_types),
        "dynamo": set(torch._dynamo.variables.builder.VariableBuilder._type_dispatch_impl(True)),
        "listeners": list(profiling.listeners),
        "watchdogs": [each.name for each in threading.enumerate() if "lightning_mp" in each.name],
        "layers": [type(each) for each in (*module.modules(), *module.parameters())],
        "hooks": [name for _, name, value in attributes if name.endswith("_hooks") and value],
        "overrides": {name for each, name, _ in attributes if callable(getattr(type(each), name, None))},
    }


class Fingerprint:
    def __init__(self, live):
        self.live, self.copies = live, {name: dict(each) for name, each in live.items()}

    def changes(self):
        """The attributes that are other objects now. A module that has been imported since does not count."""
        return {
            f"{name}.{key}"
            for name, now in self.live.items()
            if len(now) != len(then := self.copies[name]) or any(map(operator.is_not, now.values(), then.values()))
            for key in {*now, *then} - {"__warningregistry__", "__slotnames__", "__annotations__"}
            if now.get(key, self) is not then.get(key, self) and not isinstance(now.get(key), ModuleType)
        }


class Failing(Task):
    """It raises `error` at the `places`, each the name of a hook or "backward pass"."""

    def __init__(self, places=(), error=None):
        torch.manual_seed(0)
        super().__init__(mlp())
        self.places, self.error, self.mean = places, error, torchmetrics.MeanMetric()

    def reach(self, place):
        if place in self.places:
            raise self.error(place)

    def training_step(self, batch):
        loss = self.loss(self.net, batch)
        self.mean.update(loss.detach())
        loss.register_hook(lambda _: self.reach("backward pass"))
        self.reach("training_step")
        return loss


def reaching(name):
    def hook(self, *args, **kwargs):
        result = getattr(Task, name)(self, *args, **kwargs)
        self.reach(name)
        return result

    hook.__signature__ = inspect.signature(getattr(Task, name))
    return hook


class FailsAgain(L.Callback):
    def on_exception(self, trainer, module, exception):
        module.reach("on_exception")


Way = namedtuple("Way", "call places")
IN_FIT = ("setup", "on_load_checkpoint", "configure_optimizers", "on_train_start", "on_before_optimizer_step")
IN_FIT += ("validation_step", "on_save_checkpoint", "on_train_end", "teardown")
for each in (*IN_FIT, "predict_step", "on_predict_end"):
    setattr(Failing, each, reaching(each))
SUCCESSES = [Way(call, ()) for call in ("fit", "validate", "predict")]
FAILURES = [Way("fit", (place,)) for place in ("start", "move", "training_step", "backward pass", *IN_FIT)]
FAILURES += [Way("fit", ("training_step", "on_exception")), Way("validate", ("validation_step",))]
FAILURES += [Way("predict", ("predict_step",)), Way("predict", ("on_predict_end",))]


class Moving(nn.Identity):
    """The strategy moves the module right after it has sharded it."""

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def _apply(self, *_, **__):
        reach, self.reach = self.reach, None
        if reach:
            reach("move")


def prepare(lab, way, error, fails=True, plain=False):
    module = Failing(way.places if fails else (), error)
    if "move" in way.places:
        module.moving = Moving(module.reach)
    saver = ModelCheckpoint(lab.folder, "saved", enable_version_counter=False)
    flags = {"callbacks": [FailsAgain(), saver], "enable_checkpointing": True}
    flags |= {"profiler": "simple", "use_distributed_sampler": True, "num_sanity_val_steps": 0}
    if plain:
        return L.Trainer(accelerator="cpu", devices=lab.world, strategy="ddp", max_epochs=1, **QUIET | flags), module
    blocks = ["typo.*"] if "start" in module.places else ["net.1"]
    return lab.trainer({"activation_checkpointing": blocks, "dry_run": not way.places}, **flags), module


def run(lab, way, trainer, module):
    """Returns the exception, whose traceback then lives on, as it does in a notebook."""
    loaders = [lab.loader(DATA)] * (2 if way.call == "fit" else 1)
    saved = lab.folder / "saved.ckpt" if "on_load_checkpoint" in way.places else None
    try:
        getattr(trainer, way.call)(module, *loaders, ckpt_path=saved)
    except BaseException as error:
        return error


def changed_by_ddp(lab):
    found = {"torch.utils.checkpoint.DefaultDeviceType._default_device_type"}  # torch sets it in its first checkpoint
    libraries = Fingerprint(namespaces())
    places = [("training_step",), ("validation_step",), ("on_load_checkpoint",)]
    for way in SUCCESSES + [each for each in FAILURES if each.places in places]:
        trainer, module = prepare(lab, way, KeyboardInterrupt, plain=True)
        parts = Fingerprint(parts_of(trainer, "trainer", {}))
        run(lab, way, trainer, module)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        found |= parts.changes()
    return found | libraries.changes()


def left_behind(lab, ways, failing_ranks, libraries, usual):
    """Yields a line for each way that leaves more than the `usual` changes."""
    health.RENDEZVOUS_SECONDS = 30 if len(failing_ranks) == lab.world else 0.05
    for way, error in zip(ways, cycle([ZeroDivisionError, KeyboardInterrupt, SystemExit])):
        trainer, module = prepare(lab, way, error, fails=rank() in failing_ranks)
        parts, before = Fingerprint(parts_of(trainer, "trainer", {})), settings(trainer, module)
        raised = run(lab, way, trainer, module)
        if module.places:  # Lightning turns Ctrl-C into an exit
            assert type(raised) in ((ValueError,) if "start" in way.places else (error, SystemExit)), (way, raised)
        else:
            assert raised is None or (way.places and isinstance(raised, health.RankError)), (way, raised)
        if error is KeyboardInterrupt and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as Lightning leaves it
            signal.signal(signal.SIGINT, signal.default_int_handler)
        changes, module.places = parts.changes(), ()
        if len(failing_ranks) < lab.world and lab.mp > 1:
            # Weights and optimizer state stay sharded, with the patches of torch that sharded tensors need.
            # The next call makes the weights whole.
            changes |= {name for name in libraries.changes() if not name.startswith("torch.")}
            for optimizer in trainer.optimizers:
                optimizer.state.clear()
            del raised
            gc.collect()
            dist.barrier()
            lab.trainer({"dry_run": False}).validate(module, lab.loader(DATA), verbose=False)
        after = settings(trainer, module)
        changes |= libraries.changes() | {f"{name}: {after[name]}" for name in before if before[name] != after[name]}
        if changes - usual:
            yield f"{lab.mp, lab.options}, {way} on {failing_ranks}: {sorted(changes - usual)}"
        else:
            assert type(copy.deepcopy(trainer)) is type(pickle.loads(pickle.dumps(trainer))) is L.Trainer
        dist.barrier()


def test_nothing_is_left_and_another_fit_works():
    some = [FAILURES[index] for index in (0, 3, 6)]
    runs = [
        (Lab(2), SUCCESSES + FAILURES, {0, 1}),
        (Lab(2), FAILURES[::2], {1}),
        (Lab(1, 2), some, {0}),
        (Lab(1, 2, shard_weights=True), some, {0, 1}),
        (Lab(2, layerwise=True), some, {0, 1}),
    ]

    def work():
        warnings.simplefilter("ignore")
        gc.collect()  # an earlier test may have left sharded tensors in a cycle, and with them the patches
        usual, libraries = changed_by_ddp(Lab(2)), Fingerprint(namespaces())
        left = [line for each in runs for line in left_behind(*each, libraries, usual)]
        return left, Lab(2).fit(Failing(), DATA)["weights"]

    want = alone(lambda: Lab().fit(Failing(), DATA)["weights"])
    for left, got in results(2, work):
        assert not left, "\n".join(left)
        assert_same(got, want)
