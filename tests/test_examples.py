import re
import resource
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from families import build
from ranks import finished, python, script
from tokenizers import Tokenizer, models, pre_tokenizers

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_plain_trainer():
    script(2, EXAMPLES / "plain_trainer.py")
    assert torch.load(next(Path().rglob("*.ckpt")))["state_dict"]["net.0.weight"].shape == (2000, 100)


def test_a_hydra_app_of_ones_own_sweeps():
    pytest.importorskip("hydra")
    words = ["--multirun", "parallelism=model", "trainer.max_epochs=1", "hydra.sweep.dir=sweep"]
    finished(python(EXAMPLES / "hydra_app/train.py", *words))
    assert sorted(path.parts[1] for path in Path("sweep").rglob("*.ckpt")) == ["0"]


def test_layerwise_digits():
    pytest.importorskip("sklearn")
    assert float(re.search(r"held-out digits: ([\d.]+)", script(2, EXAMPLES / "layerwise_digits.py"))[1]) > 0.93


def test_finetuning_saves_a_model_that_transformers_loads():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 3, "b": 4}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    (before := build("llama", 1).net.float()).save_pretrained("tiny")
    Path("text").write_text("a b " * 200)
    script(
        2,
        EXAMPLES / "finetune_hugging_face.py",
        "--model=tiny",
        "--text=text",
        "--steps=2",
        "--prompt=a",
        "--out=tuned",
    )
    after = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 700_000_000,) * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_four_ranks_split_a_sample_that_is_too_large_for_one():
    example = (EXAMPLES / "one_large_sample.py", "--steps=1", "--length=160000")
    with pytest.raises(AssertionError, match="allocate|primitive"):
        script(1, *example, "--devices=1", before=cap)
    assert "Predicted 160,000 positions" in script(4, *example, "--devices=4", before=cap)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_four_ranks_train_under_a_cap_that_stops_one():
    example = (EXAMPLES / "too_large_for_one.py", "--steps=2", "--depth=8")
    with pytest.raises(AssertionError, match="allocate"):
        script(1, *example, "--devices=1", before=cap)
    script(4, *example, "--devices=4", before=cap)
    assert len(list(Path("outputs/large.ckpt").rglob("*.distcp"))) == 4
