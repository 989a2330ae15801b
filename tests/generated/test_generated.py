"""Generated models and options against one device. SEEDS, such as "0-999" or "7,12", says which to run."""

import os
import textwrap
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lab import Lab
from lightning.pytorch.callbacks import LambdaCallback
from networks import LanguageModel
from ranks import alone, rank, results
from recipes import recipe_of
from torch.utils.data import DataLoader

from lightning_mp import full_tensor, local_tensor

TOLERANCE = 1e-9  # in float64
BF16_FACTOR = 4  # times the distance between one device's results in bf16-mixed and in float32


class Module(L.LightningModule):
    """A batch has a part for each replica that this process stands for. One device stands for all of them."""

    def __init__(self, recipe):
        super().__init__()
        self.net, self.recipe = LanguageModel(recipe.model), recipe
        self.seen, self.random_states, self.saves_memory = {}, {}, False
        for block in self.net.blocks if recipe.compiled else ():
            block.compile(backend="aot_eager")

    def loss(self, tokens):
        return F.cross_entropy(self.net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, index):
        generator, losses = torch.cuda if self.on_gpu else torch, []
        for replica, tokens in batch.items():
            if len(batch) > 1:  # Each replica has a random stream of its own, and all start alike.
                self.random_states = self.random_states or dict.fromkeys(batch, generator.get_rng_state())
                generator.set_rng_state(self.random_states[replica])
            losses.append(self.loss(tokens))
            self.random_states[replica] = generator.get_rng_state()
            self.seen[f"loss {index} of replica {replica}"] = losses[-1].detach()
        return sum(losses) / len(losses)

    def validation_step(self, batch):
        self.log("validation loss", sum(map(self.loss, batch.values())) / len(batch), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, momentum=0.9, weight_decay=0.01)

    def predict_on_rank_zero(self, trainer, *_):
        if trainer.is_global_zero:
            was_training = self.net.training
            with torch.no_grad():
                logits = self.net.eval()(torch.arange(6, device=self.device).view(2, 3))
                self.seen[f"logits at step {trainer.global_step}"] = logits.clone()
            self.net.train(was_training)

    def on_train_end(self):
        tensors = [*self.parameters(), *(each["momentum_buffer"] for each in self.optimizers().state.values())]
        self.saves_memory = any(local_tensor(tensor).numel() < tensor.numel() for tensor in tensors)


def build(recipe, meta=False):
    torch.set_default_dtype(torch.float32 if recipe.bf16 else torch.float64)
    torch.manual_seed(recipe.seed)
    with torch.device("meta") if meta else nullcontext():
        return Module(recipe)


def train(recipe, epoch, on_mesh, precision):
    """Makes one of the recipe's runs. Returns named tensors, and whether this rank has held less than one device."""
    run = recipe.runs[epoch]
    mesh = Lab(run.mp, run.dp, **run.options)
    lab, replicas = (mesh, [mesh.replica]) if on_mesh else (Lab(), range(mesh.replicas))
    stream, batches = torch.Generator().manual_seed(epoch), []
    for length in recipe.lengths:
        tokens = torch.randint(recipe.model.vocabulary, (recipe.batch_size, length + 1), generator=stream)
        batches.append({replica: tokens.tensor_split(mesh.replicas)[replica] for replica in replicas})
    loader = DataLoader(batches, batch_size=None, generator=stream)

    start, module = build(recipe).state_dict(), build(recipe, recipe.meta and on_mesh)
    hooks = {recipe.rank_zero_hook: module.predict_on_rank_zero} if recipe.rank_zero_hook else {}
    trainer = lab.trainer(
        accelerator=recipe.accelerator,
        precision=precision,
        max_epochs=epoch + 1,
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_algorithm=recipe.clip,
        gradient_clip_val={"norm": 0.3, "value": 0.02}.get(recipe.clip),
        num_sanity_val_steps=recipe.sanity_steps,
        limit_val_batches=2 if recipe.validate else 0,
        callbacks=[LambdaCallback(on_train_start=lambda *_: torch.manual_seed(epoch), **hooks)],
    )
    checkpoint = lab.folder / f"{precision}.ckpt"
    trainer.fit(module, loader, loader, ckpt_path=checkpoint if epoch else None)
    if epoch + 1 < len(recipe.runs):
        trainer.save_checkpoint(checkpoint)
        if on_mesh and rank() == 0:
            trainer.strategy.plan.save("plan.json")

    found, state = {**module.seen, **trainer.callback_metrics}, trainer.optimizers[0].state
    for name, parameter in module.named_parameters():
        found[f"update of {name}"] = full_tensor(parameter).detach().cpu() - start[name]
        if parameter in state:
            found[f"momentum of {name}"] = full_tensor(state[parameter]["momentum_buffer"])
    return {name: tensor.cpu().double() for name, tensor in found.items()}, module.saves_memory


def distances(got, want):
    """Relative ones, by name. Some gradients are zero but for rounding, as that of a key's bias is."""
    return {name: float((got[name] - want[name]).norm() / want[name].norm().clamp(min=1e-3)) for name in got}


def check(recipe):
    precision = "bf16-mixed" if recipe.bf16 else "64-true"
    for epoch, run in enumerate(recipe.runs):
        want, _ = alone(partial(train, recipe, epoch, False, precision))
        limits = dict.fromkeys(want, TOLERANCE)
        if recipe.bf16:
            rounding = distances(want, alone(partial(train, recipe, epoch, False, "32-true"))[0])
            typical = torch.tensor([each for each in rounding.values() if each]).median().item()
            limits = {name: BF16_FACTOR * max(each, typical) for name, each in rounding.items()}
            # Softmax ignores a key's bias, so its gradient is nothing but rounding errors, and is only kept small.
            key_biases = [name for name in want if name.endswith("qkv.1.bias") and not recipe.model.rotary]
            limits |= {name: max(limits[name], 1.0) for name in key_biases if not recipe.model.qk_norm}
        ranks, savings = zip(*results(run.mp * run.dp, partial(train, recipe, epoch, True, precision)))
        assert set().union(*ranks) == set(want)
        for number, got in enumerate(ranks):
            wrong = {name: f"{each:.1e}" for name, each in distances(got, want).items() if not each <= limits[name]}
            assert not wrong, f"In run {epoch}, rank {number} differs from one device: {wrong}"
        is_whole = run.options.get("context_parallel") and run.mp > 1
        must_save = run.options["shard_weights"] or (run.dp > 1 and run.options["shard_optimizer"])
        must_save = must_save or (run.mp > 1 and not is_whole)
        assert any(savings) or not must_save, f"In run {epoch}, nothing was sharded."


def seeds():
    for span in os.environ.get("SEEDS", "0-7").split(","):
        first, _, last = span.partition("-")
        for seed in range(int(first), int(last or first) + 1):
            yield pytest.param(seed, marks=[pytest.mark.cuda] if recipe_of(seed).accelerator == "cuda" else [])


@pytest.mark.parametrize("seed", seeds())
def test_seed(seed):
    recipe = recipe_of(seed)
    print(textwrap.fill(repr(recipe).replace("namespace", ""), 120))  # pytest shows it if the seed fails.
    check(recipe)
