"""The `lightning-mp` command and its configs."""

import json
from pathlib import Path

import pytest
import torch.multiprocessing

pytest.importorskip("hydra")

from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from ranks import alone, finished, python, script

import lightning_mp
from lightning_mp.advice.machine import Machine
from lightning_mp.app.arguments import quoted
from lightning_mp.app.corpus import Corpus
from lightning_mp.app.job import Job
from lightning_mp.app.peers import Peers

MAIN = Path(lightning_mp.__file__).with_name("__main__.py")
ROOT, OWN = Path(__file__).parents[2], "examples.own_module"
SHORT = ["trainer.max_steps=60", "trainer.enable_progress_bar=false"]


def command(*words, status=0):
    Path("output").write_text("")
    shown = finished(python("-m", "lightning_mp", *words), status)
    Path("output").unlink()
    return shown


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_sweep_goes_on_after_a_job_that_diverges_and_all_modes_agree(monkeypatch):
    shown = command("--multirun", "learning_rate=1e30,0.002", "hydra.sweep.dir=sweep", *SHORT, status=1)
    assert shown.count("The loss became nan in step") == 1
    assert shown.endswith("jobs failed: #0.\n") and "Traceback" not in shown
    assert not Path("sweep/0/checkpoints").exists()
    for number, mode in enumerate(["data", "hybrid", "layerwise", "auto", "fsdp"], 2):
        script(4 if mode == "hybrid" else 2, MAIN, f"parallelism={mode}", f"hydra.run.dir=sweep/{number}", *SHORT)
    monkeypatch.setattr(
        "lightning_mp.app.workers.mp", torch.multiprocessing
    )  # Each rank is a new Python, as for users.
    assert command("hydra.run.dir=sweep/7", *SHORT).count("are sharded over 2 ranks") == 1
    _, *folders = sorted(Path("sweep").glob("[!.]*/"))
    assert [path.name for path in folders] == list("1234567") and [path.name for path in Path().iterdir()] == ["sweep"]
    text = (manual := Corpus(None, b"")).read(0, len(manual))
    for folder in folders:
        assert metrics(folder) == pytest.approx(metrics(folders[0]), rel=2e-3)
        assert metrics(folder)["test_accuracy"] > 1.2 * text.count(b" ") / len(text)
        assert (folder / "checkpoints" / "last.ckpt").is_file() and "train_loss" in (folder / "metrics.csv").read_text()


def test_a_gpt_resumes_on_another_mesh_and_is_tested():
    Path("mein [Tëxt], 1.txt").write_bytes(b"\xef\xbb\xbf" + "Zwölf Boxkämpfer jagen Viktor.\r\n".encode() * 12)
    gpt = ["model=gpt", "model.depth=1", "model.context=8", "data.path=mein [Tëxt], 1.txt", "data.batch_size='4'"]
    script(2, MAIN, *gpt, "trainer.max_steps=12", "hydra.run.dir=unbroken")
    script(2, MAIN, *gpt, "trainer.max_steps=5", "hydra.run.dir=first", "parallelism.sharded_checkpoint=true")
    script(
        2,
        MAIN,
        *gpt,
        "trainer.max_steps=12",
        "hydra.run.dir=second",
        "parallelism=data",
        "ckpt_path=first/checkpoints/last.ckpt",
    )
    script(2, MAIN, *gpt, "action=test", "hydra.run.dir=tested", "ckpt_path=second/checkpoints/last.ckpt")
    for folder in ("second", "tested"):
        assert metrics(folder)["test_loss"] == pytest.approx(metrics("unbroken")["test_loss"], rel=1e-3)


def test_the_help_names_the_actions_and_groups():
    shown = command("--help")
    groups = [path.stem for path in (ROOT / "configs").glob("*/[!_]*.yaml")]
    assert all(word in shown for word in ("action=plan", "model._target_", *groups)) and "_target_: " not in shown


def test_only_what_hydra_would_misread_is_quoted():
    Path("a,b").touch(), Path("x${y}").touch()
    assert quoted(["data.path=x${y}", "model.prompt=def "]) == ["data.path='x\\${y}'", "model.prompt='def '"]
    left = ["trainer.devices=[0,1]", "data.path='é'", "ckpt_path=null", "+model.sizes={a:1}", "data.path=${oc.env:X}"]
    assert quoted(left) == left
    assert quoted(["data.path=[x]", "ckpt_path=2024_01", "+data.root=é's"]) == [
        "data.path='[x]'",
        "ckpt_path='2024_01'",
        "+data.root='é\\'s'",
    ]
    assert quoted(["-m", "data.path=é,c", "data.path=a,b"])[1:] == ["data.path='é','c'", "data.path='a,b'"]
    assert quoted(["-m", "data.path=x${y},typo"])[1] == "data.path='x\\${y}','typo'"


def test_plan_trains_nothing():
    shown = script(1, MAIN, "action=plan", "model.embedding=${.context}", "hydra.run.dir=run")
    assert "net.hidden" in shown and "Trainer(devices=2, " in shown
    assert "lightning-mp 'model.embedding=${.context}' parallelism=" in shown
    assert (
        json.loads(Path("run/plan.json").read_text())["machine"]["is_measured"] and not Path("run/checkpoints").exists()
    )


def test_an_error_is_one_line_and_one_from_the_ranks_too():
    Path("damaged.ckpt").write_bytes(b"PK\x03\x04 and no more")
    early, late = command("parallelism.model_parallel_size=3", status=1), command("ckpt_path=damaged.ckpt", status=1)
    assert early.count("\n") == 1 and "does not fit 2 devices" in early
    assert late.count("damaged.ckpt is truncated") == 1 and "Traceback" not in late


def test_the_whole_traceback_is_shown_on_request(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    for word, said in [("action=train", "must be one of"), ("data.path=typo", "is no file")]:
        shown = command(word, status=1)
        assert "Traceback" in shown and said in shown


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("parallelism=hybrid trainer.devices=3", "does not fit 3 devices"),
        ("parallelism.model_parallel_size=0", "whole number"),
        ("trainer.devices=1.5", "trainer.devices must be a whole number"),
        ("+parallelism.plan.net.hidden=diagonal", "unknown style"),
        ("+parallelism.modle_parallel_size=2", "Did you mean"),
        ("+parallelism.plan.nothing=row", "matches no shardable layer"),
        ("parallelism=data data.batch_size=33", "2 replicas do not divide"),
        ("data.path=missing.txt", "is no file"),
        ("data.path=empty.txt", "is empty"),
        ("data.path=short.txt", "too short"),
        ("data.path=latin.txt", "latin.txt, line 1: the byte 0xe9 is not UTF-8. Save the file as UTF-8"),
        ("ckpt_path=missing.ckpt", "does not exist"),
        ("action=test", "needs ckpt_path"),
        ("action=train", "action must be one of"),
        ("trainer.devices=100000", "trainer.devices=100000 needs at least"),
        ("+data.val_path=more.txt", "data.val_path would have no effect"),
        ("+data.name=short data.path=${data.name}.txt", "short.txt is too short"),
        ("+trainer.val_check_interval=5", "val_check_interval would have no effect"),
        ("+trainer.max_epochs=2", "has no epochs"),
        (f"model._target_={OWN}.Classifier +trainer.limit_val_batches=2", "limit_val_batches would have no effect"),
        ("model=pretrained", "needs model.name="),
        ("model=pretrained model.name=.", r"cannot use \.: .* a folder from"),
        ("model=pretrained model.name=./typo", "there is no such folder"),
        (f"model._target_={OWN}.Classifier trainer.max_steps=abc", "trainer.max_steps must be a whole number"),
        ("~action", "lacks the command's own keys"),
        ("model._target_=nowhere.Module", "cannot import nowhere.Module"),
        ("model._target_=torch.nn.Linear", "is no LightningModule"),
        (f"model._target_={OWN}.Classifier", "has no train_dataloader"),
        (f"model._target_={OWN}.Classifier data.path=x", "data.path is an argument for a LightningDataModule"),
        (f"model._target_={OWN}.Classifier learning_rate=1", "is for the built-in models"),
        (f"model._target_={OWN}.Classifier model.hidden=500", "Its arguments are width, rate"),
    ],
)
def test_bad_input_is_rejected_before_any_process_starts(words, said, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    Path("empty.txt").touch(), Path("short.txt").write_text("Too short."), Path("latin.txt").write_bytes(b"\xe9" * 999)
    with initialize_config_module("lightning_mp.configs", version_base="1.3"):
        config = compose("config", words.split())
    with pytest.raises(Exception, match=said):
        Job(config, "model", Path()).check(Peers())


@pytest.mark.parametrize("link", ["pcie", "nvlink", "infiniband", "ethernet"])
def test_the_groups_compose(link):
    with initialize_config_module("lightning_mp.configs", version_base="1.3"):
        config = compose("config", [f"link={link}", "parallelism=hybrid"])
    assert Machine.of(config.link) == Machine.of(link)
    assert alone(lambda: instantiate(config.parallelism)._config.model_parallel_size) == 2


def test_the_memory_check_counts_each_copy_of_the_weights(monkeypatch):
    def report(_, model_bytes):
        if model_bytes:
            raise MemoryError(f"needs {model_bytes:.0f}")

    def needed(mode, size):
        words = f"parallelism={mode}", f"parallelism.model_parallel_size={size}", "trainer.devices=4"
        return int(command(*words, status=1).partition("needs ")[2].split()[0])

    monkeypatch.setattr("lightning_mp.app.job.check_room", report)
    one = needed("model", 4)
    assert [needed("layerwise", 4), needed("layerwise", 2), needed("fsdp", 1)] == [one, 2 * one, one]
