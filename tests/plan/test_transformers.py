import pytest
import torch
import torch.nn.functional as F
from blocks import SEQUENCES, Block
from families import FAMILIES, build, collectives_a_block, language
from lab import Lab, Net, Task, matches_one_device, tokens
from ranks import rank
from torch import nn


@pytest.mark.parametrize("packing", ["blocks", "heads", "permuted", "interleaved"])
def test_any_packing_needs_four_collectives_a_block(packing):
    def task(blocks):
        return Task(nn.Sequential(*(Block(packing) for _ in range(blocks))))

    assert collectives_a_block(task, SEQUENCES, tolerance=1e-9)[0] == 4


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer(batch_first):
    def task(blocks):
        def forward(self, x):
            padding = (torch.arange(6) > 3).expand(len(x), 6) & (x[:, :1, 0] > 0)
            x = x if batch_first else x.transpose(0, 1)
            mask = nn.Transformer.generate_square_subsequent_mask(6)
            y = self.core(x, x.tanh(), tgt_mask=mask, src_key_padding_mask=padding)
            return y if batch_first else y.transpose(0, 1)

        return Task(Net(forward, core=nn.Transformer(12, 4, blocks, 1, 26, 0.1, batch_first=batch_first)))

    matches_one_device(lambda lab: lab.fit(task(2), SEQUENCES), 3)
    assert collectives_a_block(task, SEQUENCES)[0] == 4


def test_multihead_attention_with_its_weights_and_other_widths():
    def forward(self, x):
        y, weights = self.cross(x, x[..., :5], x[..., 5:])
        return y + weights.sum(1)[..., None] + self.extra(x, x, x, need_weights=False)[0]

    def scenario(lab):
        cross = nn.MultiheadAttention(12, 3, 0.1, kdim=5, vdim=7, batch_first=True)
        extra = nn.MultiheadAttention(12, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)
        return lab.fit(Task(Net(forward, cross=cross, extra=extra)), SEQUENCES)

    matches_one_device(scenario)


def test_no_rank_holds_the_logits_of_a_tied_head():
    def task(_):
        net = nn.Sequential(nn.Embedding(211, 12, padding_idx=4), nn.Linear(12, 211, bias=False))
        net[1].weight = net[0].weight
        return Task(net, lambda net, batch: F.cross_entropy(net(batch[0]).mT, batch[0].roll(1, 1), label_smoothing=0.1))

    def scenario(lab):
        result = lab.fit(task(0), tokens(211))
        if lab.mp:
            sent = lab.last.strategy._mesh.model
            before = sent.elements
            lab.trainer({"keep_sharded": True}).fit(task(0), lab.loader(tokens(211)))
            assert sent.elements - before < 2 * 72 * 211  # the first of the four steps only watches
        return result

    matches_one_device(scenario)


def test_the_plan_names_what_forced_a_gather():
    def forward(self, x):
        h = self.up(x)
        return self.down(h.tanh()) + self.other(torch.fft.rfft(self.side(x)).real)

    def scenario(lab):
        layers = {"up": nn.Linear(10, 8), "down": nn.Linear(8, 5), "side": nn.Linear(10, 8), "other": nn.Linear(5, 5)}
        lab.fit(Task(Net(forward, **layers)), options={"plan": {"net.side": "column", "net.other": "replicate"}})
        return str(lab.last.strategy.plan)

    text = Lab(2).run(scenario)[0]
    assert "fft_rfft: no rule covers this call" in text and "`plan` says so" in text


@pytest.mark.parametrize("name", FAMILIES)
def test_hugging_face_families(name):
    family = FAMILIES[name]
    collectives, share = collectives_a_block(lambda blocks: build(name, blocks), family.data(), family.tolerance)
    assert (collectives, share > 0.8) == (family.collectives, True)


def test_two_key_heads_on_three_ranks_are_divided_and_gathered():
    def scenario(lab):
        result = lab.fit(build("mistral", 1), tokens(steps=2))
        assert not lab.mp or "replicate" not in dict(lab.last.strategy.plan).values()
        return result

    matches_one_device(scenario, 3, tolerance=1e-5)


def test_lora_with_recomputation_on_a_hybrid_mesh():
    import peft
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def scenario(lab):
        # Llama computes its norms and its loss in float32, whose rounding would hide a small fault.
        LlamaRMSNorm.forward = lambda norm, x: F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
        torch.Tensor.float = torch.Tensor.double
        task = build("llama", 2)
        task.net.gradient_checkpointing_enable({"use_reentrant": False})
        adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return lab.fit(Task(peft.get_peft_model(task.net, adapters), task.loss), tokens())

    matches_one_device(scenario, 2, 2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_generating_with_a_cache(name, monkeypatch):
    monkeypatch.setattr("lightning_mp.plan.dry_run.MOST_EVENTS", 2000)  # without values it never stops by itself

    def scenario(lab):
        task = build(name, 2)
        options = {"max_new_tokens": 4, "pad_token_id": 0}
        task.predict_step = lambda batch: [
            task.net.generate(batch[0][:3, :3], do_sample=True, **options),
            task.net.generate(batch[0][:3, :3], num_beams=2, **options),
        ]
        return lab.trainer().predict(task, lab.loader(tokens()))

    matches_one_device(scenario)


@pytest.mark.parametrize(("heads", "is_compiled"), [(2, False), (3, False), (3, True)])
def test_a_rank_with_a_single_head_knows_the_memory_order_without_asking(heads, is_compiled):
    def attend(net, x):
        q, k, v = (y.unflatten(2, (heads, 4)).transpose(1, 2) for y in net.qkv(x).chunk(3, 2))
        q = q.tanh() + q
        q.contiguous().mul_(3)  # a copy, unless there is one token
        if rank() == 0:
            net.kept = q.detach().flatten(2)
        mixed = F.scaled_dot_product_attention(F.dropout(q * 2, 0.3), F.dropout((k * 2).contiguous(), 0.3), v)
        return net.mix(mixed.transpose(1, 2).flatten(2)).sum(1)

    def scenario(lab):
        net = Net(attend, qkv=nn.Linear(5, 12 * heads), mix=nn.Linear(4 * heads, 5))
        if is_compiled and lab.mp:
            net.compile(backend="aot_eager", dynamic=False)
        return lab.fit(Task(net), [(torch.randn(12, length, 5), torch.randn(12, 5)) for length in (1, 5, 5)])

    matches_one_device(scenario)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_the_dry_run_pairs_experts_and_latent_attention(name):
    def scenario(lab):
        task, plans = build(name, 1), []
        task.loss = lambda *args: plans.append(lab.last.strategy.plan) or language(*args)
        lab.trainer().fit(task, lab.loader(tokens(steps=1)))
        return plans[0].sharded_share, plans[0].gathers

    share, gathers = Lab(2).run(scenario)[0]
    assert share > 0.95 and not gathers
