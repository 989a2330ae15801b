"""Steps that must give on a grid what they give on one device."""

from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from samples import Genome
from torch import Tensor, nn
from workloads import Classifier, mlp

from gpu_check.lab import Batch, Lab, Results, Task, are_gpus, changes, sgd, text, weights
from gpu_check.llama import Llama, Shape, causal_attention
from gpu_check.steps import PAIR, SQUARE, Tolerance, step
from lightning_mp import load_weights, local_tensor, register_rule, save_weights
from lightning_mp.comm.group import Group
from lightning_mp.init import drawing, materialise

FLOAT32 = Tolerance(
    1e-3,
    "An error is the largest, over ranks and tensors, of norm(grid - one device) / norm(one device). Weights count by "
    "their change in training, so a gradient that is wrong by a factor of two gives 0.5 or more. In float32, 0.001 is "
    "allowed: a weight near 1 is rounded to 1e-7 in each step, and changes by as little as 1e-3.",
)
BFLOAT16 = Tolerance(
    0.08,
    "In bfloat16, 0.08 is allowed: each rank rounds its partial sums to 8 bits (0.004), some twenty times between a "
    "weight and its gradient.",
)
FLOAT16 = Tolerance(0.01, "In float16, 0.01 is allowed: it has three bits more than bfloat16, which is allowed 0.08.")

# With an `eps` above the gradients the update grows with them. Otherwise Adam would hide a wrong factor.
adamw = partial(torch.optim.AdamW, lr=0.02, eps=0.05)


def _named(prefix: str, results: Results) -> Results:
    return {f"{prefix}: {name}": tensor for name, tensor in results.items()}


def _vectors(samples: int, width: int) -> list[Batch]:
    return [(torch.randn(samples, width), torch.randint(10, (samples,))) for _ in range(3)]


@step("float32", FLOAT32)
def float32(lab: Lab) -> Results:
    return lab.fit(Task(Llama(Shape(depth=2))))


@step("bf16-mixed", BFLOAT16)
def bfloat16(lab: Lab) -> Results:
    return lab.fit(Task(Llama()), precision="bf16-mixed")


@step("gradient scaler, with an overflow", FLOAT16)
def scaler(lab: Lab) -> Results:
    def overflow(trainer: L.Trainer, module: Any) -> None:
        """In one slice only, though every rank must skip the update."""
        if trainer.global_step == 1:
            module.net.blocks[0].up.weight.grad[-1, -1] = torch.inf

    results, kind = Results(), lab.device.type
    for name, optimizer in {"SGD": sgd, "fused AdamW": partial(adamw, fused=True)}.items():
        scaler = torch.amp.GradScaler(kind, init_scale=1024)
        plugins, callbacks = [MixedPrecision("16-mixed", kind, scaler)], [LambdaCallback(on_after_backward=overflow)]
        results |= _named(name, lab.fit(Task(Llama(), optimizer), plugins=plugins, callbacks=callbacks))
        assert scaler.get_scale() == 512, f"One overflow must halve the scale of 1024, which is {scaler.get_scale()}."
    return results


@step("clipping", FLOAT32, grids=[SQUARE])
def clipping(lab: Lab) -> Results:
    norms: list[Tensor] = []

    def measure(trainer: L.Trainer, module: L.LightningModule, optimizer: Any) -> None:
        norms.append(nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None]))

    callbacks = [LambdaCallback(on_before_optimizer_step=measure)]
    results = lab.fit(Task(Llama()), gradient_clip_val=0.3, callbacks=callbacks)
    assert min(norms) > 0.3, f"The gradients were too small to be clipped: {norms}"
    return results | {"norms": torch.stack(norms)}


class _CountsProcesses(Task):
    def training_step(self, batch: Any) -> Tensor:
        size, samples = self.trainer.world_size, torch.tensor(len(batch[0]), device=self.device)
        if size > 1:
            torch.distributed.all_reduce(samples)
        return super().training_step(batch) * len(batch[0]) * size / samples


@step("an all-reduce of the script's own", FLOAT32, grids=[SQUARE])
def own_all_reduce(lab: Lab) -> Results:
    """The world size counts the replicas, so the sum must run over them."""
    return lab.fit(_CountsProcesses(Llama()))


class _Evaluated(Task):
    def validation_step(self, batch: Any) -> None:
        assert torch.is_inference_mode_enabled() or self.trainer.state.fn == "fit"
        self.log("evaluated", Classifier.training_step(self, batch), sync_dist=True, batch_size=len(batch[0]))

    test_step = validation_step

    def predict_step(self, batch: Any) -> Tensor:
        assert torch.is_inference_mode_enabled()
        return self.net(batch[0])


@step("evaluation", FLOAT32)
def evaluation(lab: Lab) -> Results:
    """Training comes in between, since a tensor that inference mode has left behind would break it."""
    module, trainer = _Evaluated(Llama()), lab.trainer()
    before, loader = weights(module), lab.loader(trainer, text(steps=2))
    results = {"validate": torch.tensor(trainer.validate(module, loader, verbose=False)[0]["evaluated"])}
    trainer.fit(module, loader, loader)
    results["validation in fit"] = trainer.callback_metrics["evaluated"]
    results["test"] = torch.tensor(trainer.test(module, loader, verbose=False)[0]["evaluated"])
    predictions: Any = trainer.predict(module, torch.utils.data.DataLoader(text(steps=2), batch_size=None))
    return results | {"predict": torch.cat(predictions)} | changes(weights(module), before)


@step("evaluation under shard_weights", FLOAT32, grids=[SQUARE])
def prefetched_evaluation(lab: Lab) -> Results:
    """From the second batch on, the weights are prefetched."""
    trainer = lab.trainer({"shard_weights": True})
    (logged,) = trainer.validate(_Evaluated(Llama(Shape(depth=2))), lab.loader(trainer), verbose=False)
    return {"validate": torch.tensor(logged["evaluated"])}


@step("dropout", FLOAT32, grids=[PAIR])  # several replicas draw other masks than one device, as under DDP
def dropout(lab: Lab) -> Results:
    return lab.fit(Task(Llama(dropout=0.2)))


@step("dropout on a large tensor", FLOAT32, grids=[PAIR])
def large_dropout(lab: Lab) -> Results:
    """A GPU draws a mask of 32 M elements in pieces."""
    net = nn.Sequential(nn.Linear(16, 4096), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4096, 10))
    return lab.fit(Task(net, partial(sgd, lr=0.02)), _vectors(8192 if are_gpus(lab.cards) else 8, 16))


@step("dropout in fused attention", grids=[PAIR])
def attention_dropout(lab: Lab) -> str:
    results = lab.fit(Task(Llama(attend=partial(causal_attention, dropout_p=0.2))), precision="bf16-mixed")
    assert all(tensor.isfinite().all() and tensor.any() for tensor in results.values())
    return "It trains. A GPU's kernel draws its own masks, so there is nothing to compare."


@step("dropout in attention without a fused kernel", FLOAT32, grids=[PAIR])
def unfused_attention_dropout(lab: Lab) -> Results:
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return lab.fit(Task(Llama(attend=partial(causal_attention, dropout_p=0.2))))


@step("fused and foreach optimizers", FLOAT32, grids=[PAIR])
def optimizers(lab: Lab) -> Results:
    results = Results()
    for (name, optimizer), kernel in product({"SGD": sgd, "AdamW": adamw}.items(), ("fused", "foreach")):
        module = Task(Llama(), partial(optimizer, **{kernel: True}))
        results |= _named(f"{kernel} {name}", lab.fit(module))
    return results


def _resumed(lab: Lab, **options: Any) -> Results:
    """A module with other weights goes on from a checkpoint that was written during training."""
    module, saver = Task(Llama()), ModelCheckpoint(lab.folder, "saved")
    before, path = weights(module), lab.folder / "saved.ckpt"
    lab.fit(module, options=options, callbacks=[saver], enable_checkpointing=True)
    assert lab.alone or path.is_dir() == options.get("sharded_checkpoint", False)
    results = lab.fit(Task(Llama()), before=before, ckpt_path=path, options=options, max_epochs=2)
    saved = Task.load_from_checkpoint(path, map_location="cpu", net=Llama())
    return results | _named("saved", changes(weights(saved), before))


@step("checkpoint as a file", FLOAT32, grids=[PAIR])
def checkpoint_file(lab: Lab) -> Results:
    return _resumed(lab)


@step("checkpoint as a folder", FLOAT32, grids=[SQUARE])
def checkpoint_folder(lab: Lab) -> Results:
    return _resumed(lab, sharded_checkpoint=True)


@step("shard_optimizer", FLOAT32, grids=[SQUARE])
def shard_optimizer(lab: Lab) -> Results:
    return _resumed(lab, shard_optimizer=True)


@step("shard_weights", FLOAT32, grids=[SQUARE])
def shard_weights(lab: Lab) -> Results:
    return _resumed(lab, shard_weights=True)


@step("sequence_parallel and activation_checkpointing", BFLOAT16, grids=[PAIR])
def fewer_activations(lab: Lab) -> Results:
    options = {"sequence_parallel": True, "activation_checkpointing": True}
    return lab.fit(Task(Llama(Shape(depth=2), dropout=0.2)), options=options, precision="bf16-mixed")


@step("context_parallel", BFLOAT16, grids=[PAIR, SQUARE])
def context_parallel(lab: Lab) -> Results:
    """Attention runs by heads, and with one head by queries. The weights are gathered for each use."""
    results, options = Results(), {"context_parallel": True, "shard_weights": True}
    for name, shape in {"by heads": Shape(), "by queries": Shape(heads=1, key_heads=1)}.items():
        batches = text(length=64, samples=2)
        results |= _named(name, lab.fit(Task(Llama(shape)), batches, options=options, precision="bf16-mixed"))
    sequences = [(torch.randn(2, 4, 256), torch.randn(2, 2, 64)) for _ in range(3)]
    return results | _named("halos", lab.fit(Task(Genome(8), partial(sgd, lr=0.02)), sequences, options=options))


def _on_meta(lab: Lab) -> Task:
    with torch.device("cpu" if lab.alone else "meta"):
        return Task(Llama())


@step("meta initialisation", FLOAT32, grids=[PAIR])
def meta_initialisation(lab: Lab) -> Results:
    before = weights(Task(Llama()))
    torch.manual_seed(0)
    return lab.fit(_on_meta(lab), before=before, options={"keep_sharded": False})


@step("meta initialisation in parts", FLOAT32, grids=[SQUARE])
def initialisation_in_parts(lab: Lab) -> Results:
    """Each rank draws only its own shards, as for a large model. One device gets the weights that one rank draws."""
    with mock.patch.object(drawing, "MOST_DRAWN_IN_FULL", 0):
        with torch.device("meta"):
            whole = Task(Llama())
        materialise.give_values(whole, {}, [], (), Group.fake(1))
        torch.manual_seed(0)
        options = {"shard_weights": True, "keep_sharded": False}
        return lab.fit(whole if lab.alone else _on_meta(lab), before=weights(whole), options=options)


@step("meta initialisation with load_weights", FLOAT32, grids=[PAIR])
def loaded_weights(lab: Lab) -> Results:
    before, module, path = weights(Task(Llama())), _on_meta(lab), lab.folder / f"weights{lab.rank}.pt"
    if lab.alone:
        module.load_state_dict(before)
    else:
        torch.save(before, path)
        load_weights(module, path)
    return lab.fit(module, before=before, options={"keep_sharded": False})


@step("a module that is already on the first card", FLOAT32, grids=[PAIR])
def on_the_first_card(lab: Lab) -> Results:
    return lab.fit(Task(Llama()).to(torch.device(lab.device.type, 0)))


@step("a view of a weight from before the run", FLOAT32, grids=[PAIR])
def kept_view(lab: Lab) -> Results:
    module = Task(mlp(32, 256, 10, 10)).to(lab.device)
    kept = list(module.parameters())[-1].data, next(module.parameters()).data[:1]
    shrink = LambdaCallback(on_train_batch_end=lambda *_: [each.mul_(0.5) for each in kept])
    return lab.fit(module, _vectors(8, 32), callbacks=[shrink])


class _PartlyOnTheHost(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.side, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        """`flip` gathers, so the backward pass has collectives of the host and of the device side by side."""
        return self.down(self.up(x).cpu().flip(-1).tanh().to(x.device) + self.side(x).flip(-1).tanh())


@step("a branch of the model on the host", FLOAT32, grids=[PAIR])
def host_branch(lab: Lab) -> Results:
    return lab.fit(Task(_PartlyOnTheHost()), _vectors(8, 32))


@step("no memory stays on the card", grids=[SQUARE])
def leaving_the_card(lab: Lab) -> str:
    module, trainer = Task(Llama(), adamw), lab.trainer({"shard_optimizer": True, "keep_sharded": True})
    trainer.fit(module, lab.loader(trainer))
    state = [tensor for each in trainer.optimizers[0].state.own.values() for tensor in each.values()]  # type: ignore[attr-defined]
    assert state and all(local_tensor(tensor).is_cpu for tensor in (*module.parameters(), *state))
    return "The slices, and this replica's part of the optimizer's state, are on the host."


@step("a kernel that is not deterministic", FLOAT32, grids=[PAIR])
def atomic_sums(lab: Lab) -> Results:
    """A GPU adds in any order, so the ranks' whole tensors differ by rounding. That must not stop the run."""

    def add_to_the_first_token(module: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        return output.index_add(1, output.new_zeros(output.shape[1], dtype=torch.long), output / 16)

    net = Llama()
    net.blocks[0].register_forward_hook(add_to_the_first_token)
    return lab.fit(Task(net))


@step("a large batch", FLOAT32, grids=[PAIR])
def large_batch(lab: Lab) -> Results:
    """16 MiB, which travel between the devices."""
    return lab.fit(Task(mlp(2048, 32, 10)), _vectors(2048, 2048))


@step("sync_batchnorm", FLOAT32, grids=[SQUARE], gpu_only=True)
def sync_batchnorm(lab: Lab) -> Results:
    # No bias comes before the norm: its gradient would be zero but for rounding, and so could not be compared.
    net = nn.Sequential(nn.Linear(32, 64, bias=False), nn.BatchNorm1d(64), nn.Tanh(), *mlp(64, 128, 10))
    return lab.fit(Task(net), _vectors(32, 32), sync_batchnorm=not lab.alone)


@step("planning before the first step", FLOAT32, grids=[PAIR])
def planning_ahead(lab: Lab) -> Results:
    """The dry run takes place in a fork, which must get by without the card."""
    plans: list[dict[str, str]] = []

    def look(trainer: Any, module: L.LightningModule, *_: Any) -> None:
        plans.append({name: str(local_tensor(parameter).shape) for name, parameter in module.named_parameters()})

    results = lab.fit(Task(Llama()), callbacks=[LambdaCallback(on_before_optimizer_step=look)])
    assert plans[0] == plans[-1], "The dry run has failed, so the first step ran on a guessed plan."
    return results


@step("layerwise", FLOAT32, grids=[PAIR])
def layerwise(lab: Lab) -> Results:
    return lab.fit(Task(Llama()), options={"layerwise": True})


@step("code on rank 0 alone", FLOAT32, grids=[SQUARE])
def on_one_rank(lab: Lab) -> Results:
    found, tokens = Results(), text()[0][0].to(lab.device)

    def look(trainer: L.Trainer, module: Any, *_: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            weight = module.net.blocks[0].up.weight
            with torch.enable_grad():
                logits = module.net(tokens)
                (gradient,) = torch.autograd.grad(logits.square().mean(), weight)
            momentum = trainer.optimizers[0].state[weight]["momentum_buffer"]
            found.update(logits=logits.detach().cpu(), gradient=gradient.cpu(), momentum=momentum.cpu().clone())

    callbacks = [LambdaCallback(on_validation_batch_end=look, on_train_batch_end=look)]
    module, trainer = _Evaluated(Llama()), lab.trainer({"shard_optimizer": True}, callbacks=callbacks)
    before, loader = weights(module), lab.loader(trainer)
    trainer.fit(module, loader, loader)
    return trainer.strategy.broadcast(found) | changes(weights(module), before)


class _Gate(torch.autograd.Function):
    """Stands for a fused kernel: it has a backward pass of its own, and a declaration."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        assert type(x) is Tensor
        ctx.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Tensor:
        return gradient * (1 - ctx.saved_tensors[0].square())


class _Gated(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Gate.apply(x)


@step("a declared kernel", FLOAT32, grids=[PAIR])
def declared_kernel(lab: Lab) -> Results:
    register_rule(_Gate, "... f -> ... f", split="... f")
    return lab.fit(Task(nn.Sequential(nn.Linear(32, 96), _Gated(), nn.Linear(96, 10))), _vectors(8, 32))


@step("logits in chunks, with ignored labels", FLOAT32, grids=[SQUARE])
def pending_logits(lab: Lab) -> Results:
    batches = text(length=64, vocabulary=4096, steps=2)
    for _, labels in batches:
        labels[:, :40] = -100
    return lab.fit(Task(Llama(Shape(vocabulary=4096))), batches)


@step("4-bit layers", FLOAT32, grids=[PAIR], needs="bitsandbytes")
def four_bit(lab: Lab) -> Results:
    """Compares the trained layers around them."""
    from bitsandbytes.nn import Linear4bit

    up, down = Linear4bit(128, 256, quant_type="nf4"), Linear4bit(256, 128, quant_type="nf4")
    up.support_avx512bf16_for_cpu = down.support_avx512bf16_for_cpu = False  # That kernel has no backward pass.
    net = nn.Sequential(nn.Linear(32, 128), up.to(lab.device), nn.Tanh(), down.to(lab.device), nn.Linear(128, 10))
    results = lab.fit(Task(net), _vectors(8, 32))
    return {name: each for name, each in results.items() if ".1.weight" not in name and ".3.weight" not in name}


@step("save_weights", FLOAT32, grids=[PAIR], needs="safetensors")
def saved_weights(lab: Lab) -> Results:
    module = Task(Llama())
    before, saver = weights(module), LambdaCallback(on_train_end=lambda *_: save_weights(module, lab.folder))
    lab.fit(module, callbacks=[saver])
    load_weights(loaded := Task(Llama()), lab.folder)
    return changes(weights(loaded), before)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


@step("transformers' Llama", FLOAT32, grids=[PAIR], needs="transformers")
def transformers_llama(lab: Lab) -> Results:
    """With `save_pretrained` during the run, in which one rank copies the weights to the host."""
    from safetensors.torch import load_file
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": Shape.vocabulary}
    counts: dict[str, Any] = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **counts, initializer_range=0.1))
    before, saver = weights(model), LambdaCallback(on_train_epoch_end=lambda *_: model.save_pretrained(lab.folder))
    results = lab.fit(Task(_Logits(model)), callbacks=[saver])
    return results | _named("saved", changes(load_file(lab.folder / "model.safetensors"), before))


def _compiler(lab: Lab) -> str:
    return "inductor" if are_gpus(lab.cards) else "aot_eager"


@step("compiled blocks", FLOAT32, grids=[PAIR], gpu_only=True, seconds=120, last=True)
def compiled_blocks(lab: Lab) -> Results:
    """Against eager code on one device."""
    net = Llama(Shape(depth=2))
    for block in () if lab.alone else net.blocks:
        block.compile(fullgraph=True, backend=_compiler(lab))
    return lab.fit(Task(net))


@step("compiled flex_attention", FLOAT32, grids=[PAIR], gpu_only=True, seconds=120, last=True)
def compiled_flex_attention(lab: Lab) -> Results:
    """torch has no backward pass for it on a CPU."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda sample, head, query, key: query >= key, None, None, 256, 256, device=lab.device)
    attend = partial(
        torch.compile(flex_attention, dynamic=False, backend=_compiler(lab)), block_mask=mask, enable_gqa=True
    )
    return lab.fit(Task(Llama(Shape(head_width=64), attend=attend)), text(length=256, samples=2))
