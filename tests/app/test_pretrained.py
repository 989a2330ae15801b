"""`model=pretrained`, with a tiny model in a folder."""

import hashlib
import importlib
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import peft  # noqa: F401  (so that no fork has to import it)
import pytest
import torch
import transformers
from families import build
from huggingface_hub.utils._http import hf_request_event_hook
from ranks import script
from test_clusters import assert_same_results, only_folder, prepare_cluster, results, srun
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
    words = f"trainer.devices={ranks}", f"trainer.max_steps={steps}", f"hydra.run.dir={folder}", *words
    with patch("lightning_mp.app.language_model._NEW_TOKENS", 3):  # The sample text would take a third of the time.
        shown = script(ranks, MAIN, *WORDS, *words)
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


def test_a_state_space_model_with_odd_settings_is_tuned_and_keeps_them():
    config = transformers.MambaConfig(vocab_size=6, hidden_size=8, state_size=4, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).float().save_pretrained("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    tokenizer.add_tokens(["x", "y"]), tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained("tiny")
    settings = {
        "generation_config.json": {"do_sample": True, "num_return_sequences": 3},
        "preprocessor_config.json": {"image_processor_type": "Gemma3ImageProcessor"},
    }
    for name, content in settings.items():
        Path("tiny", name).write_text(json.dumps(content))
    Path("text.jsonl").write_text('{"text": "a b c a b c"}\n' * 60)  # an end token would go between them
    before = transformers.AutoModelForCausalLM.from_pretrained("tiny").backbone.layers[0].mixer
    after = tuned("run", 1, "model.lora_rank=2", "data.path=text.jsonl", steps=2).backbone.layers[0].mixer
    assert not torch.equal(after.in_proj.weight, before.in_proj.weight)
    assert {name: json.loads(Path("run/model", name).read_text()) for name in settings} == settings
    assert "does not fit the model: it gives '<end>' the id 6" in command(*WORDS, "model.prompt='a <end>'", status=1)


def test_a_missing_package_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    shown = command(*WORDS, "model.lora_rank=2", status=1)
    assert shown == "lightning-mp: model=pretrained needs peft: pip install peft\n"


class Hub:
    """A mock that serves the folder "tiny" as "own/tiny". Every library's requests to the hub come here."""

    REVISION = "a" * 40

    def __init__(self, monkeypatch):
        self.http = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
        self.monkeypatch, self.log = monkeypatch, Path("requests").absolute()
        self.files = {file.name: file.read_bytes() for file in Path("tiny").iterdir()}
        hooks = {"request": [hf_request_event_hook]}  # it refuses requests under HF_HUB_OFFLINE
        client = partial(self.http.Client, transport=self.http.MockTransport(self.answer), event_hooks=hooks)
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", client)
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", None)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def answer(self, request):
        path, rank, response = request.url.path, os.environ["SLURM_PROCID"], self.http.Response
        if "/own/tiny" not in path:  # On some CPUs, importing bitsandbytes looks for a kernel on the hub.
            return response(404)
        with self.log.open("a") as log:
            log.write(f"{rank} {request.method} {path.rpartition('/')[2]}\n")
        if "/tree/" in path:
            files = [{"type": "file", "path": name, "size": len(x), "oid": name} for name, x in self.files.items()]
            return response(200, json=files)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return response(200, json={"id": "own/tiny", "sha": self.REVISION, "siblings": siblings})
        if rank == os.environ.get("REFUSED_RANK"):
            return response(403, headers={"X-Error-Message": "the quota is used up"})
        content = self.files[path.rpartition("/")[2]]
        headers = {"X-Repo-Commit": self.REVISION, "ETag": hashlib.sha1(content).hexdigest()}
        return response(200, content=content, headers=headers)

    def caches(self, *names):
        """For `srun`, with each rank's cache."""
        return lambda rank: self.monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", names[rank]) or {}

    def requests(self):
        """Since the last call, as (rank, method, last part of the path)."""
        self.log.touch()
        found = [tuple(line.split()) for line in self.log.read_text().splitlines()]
        self.log.unlink()
        return found


FROM_HUB = [*WORDS, "model.name=own/tiny", "model.lora_rank=2", "trainer.max_steps=4", "+trainer.log_every_n_steps=1"]


def test_each_cache_gets_the_model_once(monkeypatch):
    hub = Hub(monkeypatch)
    monkeypatch.setattr("lightning_mp.app.workers.run", lambda job, _: job.task.module())
    srun(*FROM_HUB, nodes=2, each=hub.caches(*"aabb"))
    requests = hub.requests()
    assert {rank for rank, *_ in requests} == {"0", "2"}
    for rank in "02":
        assert sorted(name for *start, name in requests if start == [rank, "GET"] and "." in name) == sorted(hub.files)
    shown = srun(*FROM_HUB, nodes=2, status=1, each=hub.caches(*"aacc"), REFUSED_RANK=2)
    assert shown.count("lightning-mp: model.name: cannot use own/tiny") == 4 and "Traceback" not in shown


def test_a_requeued_run_has_the_same_results_and_only_rank_0_asks_the_hub(monkeypatch):
    hub, _ = Hub(monkeypatch), prepare_cluster(monkeypatch)
    words = [*FROM_HUB, "+trainer.callbacks.own._target_=interruptions.Interrupt"]
    attempt = partial(srun, *words, nodes=2, tasks=1, each=hub.caches("shared", "shared"))
    attempt(INTERRUPT="requeue 1,kill 3", status=9)
    assert {rank for rank, *_ in hub.requests()} == {"0"}
    assert "resumes from" in attempt(SLURM_RESTART_COUNT=1)
    assert [rank for rank, *_ in hub.requests()] == ["0"]  # for the newest revision
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    attempt("hydra.run.dir=unbroken", nodes=1)
    assert not hub.requests()
    assert_same_results(results(only_folder()), results("unbroken"))
