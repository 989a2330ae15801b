"""`model=pretrained`, with a tiny model in a folder."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from families import build
from ranks import script
from test_command import MAIN, command, metrics
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["model=pretrained", "model.name=tiny", "model.context=12", "data.path=text", "learning_rate=0.01"]
WORDS += ["trainer.enable_progress_bar=false", "parallelism.min_shard_size=0"]


@pytest.fixture(autouse=True)
def tiny():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 3, "b": 4, "c": 5}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    build("llama", 1).net.float().save_pretrained("tiny")
    Path("text").write_text("a b c " * 400)


def tuned(folder, ranks, *words, steps=8):
    shown = script(
        ranks, MAIN, *WORDS, f"trainer.devices={ranks}", f"trainer.max_steps={steps}", f"hydra.run.dir={folder}", *words
    )
    assert ranks == 1 or ("Held-out loss before" in shown and "Held-out loss after" in shown)  # one starts its own
    return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model")


@pytest.mark.parametrize(
    ("rank", "modes"), [(0, {"model": 2, "layerwise": 2}), (2, {"hybrid": 4, "fsdp": 2, "auto": 2})]
)
def test_every_mode_leaves_the_model_that_one_device_does(rank, modes):
    want = tuned("one", 1, f"model.lora_rank={rank}")
    tokens = transformers.AutoTokenizer.from_pretrained("one/model")(["a b c " * 4, "b c a " * 4], return_tensors="pt")
    loss = want(tokens.input_ids, labels=tokens.input_ids).loss.item()
    assert loss == pytest.approx(metrics("one")["test_loss"], rel=0.02) and loss < metrics("one")["test_loss_before"]
    for mode, ranks in modes.items():
        got = tuned(mode, ranks, f"model.lora_rank={rank}", f"parallelism={mode}")
        torch.testing.assert_close(got.state_dict(), want.state_dict(), atol=1e-3, rtol=0)
        assert metrics(mode) == pytest.approx(metrics("one"), rel=1e-4)


def test_it_resumes_on_another_mesh():
    want = tuned("unbroken", 2, "model.lora_rank=2")
    tuned("first", 2, "model.lora_rank=2", steps=3)
    got = tuned("second", 2, "model.lora_rank=2", "parallelism=fsdp", "ckpt_path=first/checkpoints/last.ckpt")
    torch.testing.assert_close(got.state_dict(), want.state_dict(), atol=1e-3, rtol=0)
    still = tuned(
        "still", 2, "model.lora_rank=2", "learning_rate=1e-12", "ckpt_path=second/checkpoints/last.ckpt", steps=12
    )
    torch.testing.assert_close(still.state_dict(), got.state_dict())
    with pytest.raises(AssertionError, match="ckpt_path: it is of another model"):
        script(1, MAIN, *WORDS, "trainer.devices=1", "action=test", "ckpt_path=first/checkpoints/last.ckpt")


def test_a_missing_package_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    shown = command(*WORDS, "model.lora_rank=2", status=1)
    assert shown == "lightning-mp: model=pretrained needs peft: pip install peft\n"
