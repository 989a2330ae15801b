"""The command in a folder that it has used before."""

import csv
import json
from pathlib import Path

import pytest
import torch
import yaml
from test_command import command, metrics

from lightning_mp.app import results

TINY = ["model.hidden=8", "model.context=4", "data.path=text", "data.batch_size=4", "trainer.devices=1"]
TINY += ["trainer.enable_progress_bar=false", "+trainer.log_every_n_steps=1", "hydra.run.dir=run"]


def files(folder="run"):
    """Without the command's records, Hydra's log, and what has been moved away."""
    found = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not name.startswith((".light", "light", "earl"))}


def trained_steps():
    with open("run/metrics.csv") as file:
        return [int(row["step"]) for row in csv.DictReader(file) if row["train_loss"]]


def test_no_result_is_lost_or_left_to_pass_for_the_new_runs():
    Path("text").write_text("Pack my box with five dozen liquor jugs. " * 6)
    command(*TINY, "trainer.max_steps=2")
    first, last = files(), "checkpoints/last.ckpt"
    assert yaml.safe_load(first[".hydra/overrides.yaml"])[-1] == "trainer.max_steps=2"
    assert yaml.safe_load(first[".hydra/config.yaml"])["trainer"]["max_steps"] == 2
    assert yaml.safe_load(first[".hydra/config.yaml"])["learning_rate"] == 0.002
    assert b"app_name: lightning-mp" in first[".hydra/hydra.yaml"]
    command(*TINY, "data.path=typo", status=1)
    assert files() == first and not Path("run/earlier").exists()

    assert "run/earlier/1" in command(*TINY, "trainer.max_steps=4", f"ckpt_path=run/{last}")
    second = files()
    assert files("run/earlier/1") == first and trained_steps() == [0, 1, 2, 3]
    assert torch.load(f"run/{last}")["global_step"] == 4

    command(*TINY, "action=test", f"ckpt_path=run/earlier/1/{last}")
    assert metrics("run") == pytest.approx(metrics("run/earlier/1")) and Path("run/test_logs/metrics.csv").exists()
    assert files("run/earlier/2")["metrics.json"] == second["metrics.json"]
    assert all(files()[name] == second[name] for name in (last, "metrics.csv"))

    assert "of another model" in command(*TINY, "model.hidden=9", f"ckpt_path=run/{last}", status=1)
    assert all(files()[name] == second[name] for name in (last, "metrics.csv")) and "metrics.json" not in files()

    assert "loss became nan" in command(*TINY, "learning_rate=1e30", status=1)
    assert files("run/earlier/4")[last] == second[last] and {last, "metrics.json"}.isdisjoint(files())


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_only_what_a_run_has_written_is_moved():
    write("run/model/net.py", "run/checkpoints/mine.ckpt")
    assert results.make_room(Path("run"), ["metrics.json", *results.CHECKPOINTS], results.ALL_RESULTS) is None
    write("run/metrics.json", "run/hpc_ckpt_1.ckpt", "run/metrics.csv")
    before = files()
    for name in ("model", "metrics.csv"):
        with pytest.raises(FileExistsError, match=f"run/{name} is in the way"):
            results.make_room(Path("run"), ["metrics.json", name], results.ALL_RESULTS)
    assert files() == before
    assert results.make_room(Path("run"), ["metrics.json"], results.ALL_RESULTS) == Path("run/earlier/1")
    assert set(files("run/earlier/1")) == {"metrics.json", "hpc_ckpt_1.ckpt"}
    assert set(files()) == {"model/net.py", "checkpoints/mine.ckpt", "metrics.csv"}


def test_a_checkpoint_that_was_copied_into_the_folder_can_be_resumed_from():
    write(path := "run/checkpoints/last.ckpt")
    results.make_room(Path("run"), results.CHECKPOINTS, results.ALL_RESULTS, needed=[path])
    assert files() == files("run/earlier/1") == {"checkpoints/last.ckpt": path.encode()}


def test_the_folder_of_an_earlier_release_is_known_and_an_input_stays():
    write("run/metrics.json", "run/model/model.safetensors", "run/model/config.json", "run/checkpoints/last.ckpt/x")
    write("run/.hydra/hydra.yaml")
    Path("run/.hydra/hydra.yaml").write_text("hydra:\n  help:\n    app_name: lightning-mp\n")
    before = files()
    results.make_room(Path("run"), ["model", ".hydra/hydra.yaml"], results.ALL_RESULTS, needed=["run/model"])
    assert set(files()) == {"model/model.safetensors", "model/config.json"}
    Path("run/model/config.json").write_text(json.dumps("as a tokenizer writes, in place"))
    assert files("run/earlier/1") == before


def test_a_sweep_keeps_the_earlier_ones_settings_and_plans():
    for link in ("pcie", "nvlink"):
        command("-m", "action=plan", "model.hidden=8", "parallelism=model,data", f"link={link}", "hydra.sweep.dir=run")
    for old, new in [
        ("earlier/1/multirun.yaml", "multirun.yaml"),
        ("0/earlier/1/.hydra/overrides.yaml", "0/.hydra/overrides.yaml"),
    ]:
        assert "link=pcie" in Path("run", old).read_text() and "link=nvlink" in Path("run", new).read_text()
    assert yaml.safe_load(Path("run/multirun.yaml").read_text())["learning_rate"] == 0.002
    assert Path("run/0/earlier/1/plan.json").read_text() != Path("run/0/plan.json").read_text()
