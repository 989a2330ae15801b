"""Turns a seed into a recipe: a small language model, how to train it, and the meshes and options to train it with."""

import random
from types import SimpleNamespace

# The weight of each mesh, as (ranks in a replica, replicas). Those with few ranks take less time.
MESHES = {(2, 1): 7, (3, 1): 5, (4, 1): 2, (2, 2): 3, (1, 2): 2, (1, 3): 1, (1, 4): 0.5}
MLPS = ["plain", "gated", "fused gate", "experts", "stacked experts", "indexed experts", "conv1d", "conv2d"]
# The chance that each of the strategy's flags is True.
FLAGS = {
    "layerwise": 0.15,
    "shard_weights": 0.35,
    "shard_optimizer": 0.3,
    "sequence_parallel": 0.35,
    "activation_checkpointing": 0.3,
    "shared_memory": 0.85,
    "sharded_checkpoint": 0.5,
    "keep_sharded": 0.25,
    "dry_run": 0.6,
}


class Dice(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability


def recipe_of(seed):
    dice = Dice(seed)
    bf16, compiled = dice.chance(0.06), dice.chance(0.015)
    model = _model(dice)
    if bf16:  # Rounding must not change a token's experts, and dropout's masks may depend on the dtype.
        model.experts_per_token, model.dropout = model.experts, 0.0
    recipe = SimpleNamespace(
        seed=seed,
        accelerator="cuda" if dice.chance(0.2) else "cpu",
        bf16=bf16,
        compiled=compiled,
        meta=dice.chance(0.15),
        model=model,
        lengths=[dice.randint(2, 7)] * 3 if compiled else [dice.randint(1, 7) for _ in range(3)],  # one for each batch
        batch_size=dice.randint(4, 9),  # of all replicas together
        accumulate=dice.pick(1, 1, 2),
        clip=dice.pick(None, None, "norm", "value"),
        validate=dice.chance(0.4),
        sanity_steps=dice.pick(0, 1),
        rank_zero_hook=dice.pick(None, None, None, "on_train_batch_end", "on_train_epoch_end", "on_validation_end"),
        # Each run trains one epoch. The second resumes from the first one's checkpoint.
        runs=[_run(dice, model, resumes) for resumes in ([False, True] if dice.chance(0.2) else [False])],
    )
    if dice.chance(0.25):  # Some tokens for each rank make the sequence the longest axis.
        recipe.lengths = [length + 7 for length in recipe.lengths]
        for run in recipe.runs:
            run.options["context_parallel"] = not run.options["layerwise"] and dice.chance(0.9)
    # Under layerwise, ranks that skip different sharded layers are refused. Stacked experts are not sharded there.
    model.skips_idle_experts = model.mlp != "experts" or not any(run.options["layerwise"] for run in recipe.runs)
    return recipe


def _model(dice):
    heads = dice.randint(1, 6)
    return SimpleNamespace(
        vocabulary=dice.randint(17, 41),
        width=dice.randint(7, 14),
        blocks=dice.pick(1, 2),
        norm=dice.pick("LayerNorm", "RMSNorm"),
        bias=dice.chance(0.5),
        tied=dice.chance(0.4),
        heads=heads,
        key_heads=dice.choice([count for count in range(1, heads + 1) if heads % count == 0]),
        head_size=dice.pick(3, 4, 6),
        qkv=dice.pick("separate", "separate", "fused", "fused by group"),
        qk_norm=dice.chance(0.3),
        rotary=dice.chance(0.4),
        attention=dice.pick("sdpa", "sdpa with enable_gqa", "softmax"),
        mlp=dice.choice(MLPS),
        hidden=dice.randint(3, 21),
        experts=dice.randint(2, 5),
        experts_per_token=dice.pick(1, 2),
        groups=dice.randint(1, 3),  # of the convolutions
        depthwise=dice.chance(0.5),
        wiring=dice.pick("norm first", "norm first", "norm last", "side by side"),
        dropout=dice.pick(0.0, 0.0, 0.2),
        lora_rank=dice.pick(0, 0, 0, 0, 2, 5),
    )


def _run(dice, model, resumes):
    ranks, replicas = dice.choices(list(MESHES), MESHES.values())[0]
    options = {name: dice.chance(probability) for name, probability in FLAGS.items()}
    options["min_shard_size"] = dice.pick(0, 0, 0, 100)  # The embedding is always larger.
    options["bucket_cap_mb"] = dice.pick(25, 0.002)
    if dice.chance(0.2):
        globs = dice.sample(["net.blocks.0.*", "*.attention.*", "*.attention.out*", "net.head"], 2)
        options["plan"] = {glob: dice.pick("column", "row", "replicate") for glob in globs}
        if model.tied:  # The plan knows a tied head by the embedding's name.
            options["plan"].pop("net.head", None)
    elif resumes and dice.chance(0.3):
        options["plan"] = "plan.json"  # The first run saves it.
    return SimpleNamespace(mp=ranks, dp=replicas, options=options)
