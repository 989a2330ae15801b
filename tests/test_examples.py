import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from families import build
from tokenizers import Tokenizer, models, pre_tokenizers

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *words, cap="unlimited", check=True):
    command = ["bash", "-c", f'ulimit -d {cap}; exec "$@"', "-", sys.executable, EXAMPLES / script, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode == 0) == check, done.stderr
    return done.stdout + done.stderr


def test_plain_trainer():
    assert "2 of 2 layers are sharded" in run("plain_trainer.py")


def test_a_hydra_app_of_ones_own_sweeps():
    run("hydra_app/train.py", "--multirun", "parallelism=model,data", "trainer.max_epochs=1", "hydra.sweep.dir=sweep")
    assert sorted(path.parts[1] for path in Path("sweep").rglob("*.ckpt")) == ["0", "1"]


def test_layerwise_digits():
    assert float(re.search(r"held-out digits: ([\d.]+)", run("layerwise_digits.py"))[1]) > 0.93


def test_finetuning_saves_a_model_that_transformers_loads():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 3, "b": 4}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    (before := build("llama", 1).net.float()).save_pretrained("tiny")
    Path("text").write_text("a b " * 200)
    run("finetune_hugging_face.py", "--model=tiny", "--text=text", "--steps=2", "--prompt=a", "--out=tuned")
    after = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_four_ranks_train_under_a_cap_that_stops_one():
    assert "allocate" in run("too_large_for_one.py", "--devices=1", "--steps=2", cap=2_000_000, check=False)
    run("too_large_for_one.py", "--devices=4", "--steps=2", cap=2_000_000)
    assert len(list(Path("outputs/large.ckpt").rglob("*.distcp"))) == 4
