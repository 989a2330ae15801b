"""The Hydra callback that lets all of a job's processes agree on one folder, before Hydra creates any."""

import copy
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import folders, results, workers
from lightning_mp.app.job import devices_of
from lightning_mp.app.peers import Peers
from lightning_mp.run.config import one_of


class OneFolder(Callback):
    peers = Peers()  # Hydra gives a callback no other way to hand something to the jobs
    settings_folder: str | None = ".hydra"

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        config.hydra.run.dir = self._agree(config, config.hydra.run)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        config.hydra.sweep.dir = folder = self._agree(config, config.hydra.sweep)
        override = f"hydra.sweep.dir={QuotedString(folder, Quote.single).with_quotes()}"
        config.hydra.overrides.hydra += [override, "hydra.output_subdir=null"]  # each job is composed anew from these

    def _agree(self, config: DictConfig, section: DictConfig) -> str:
        # Hydra would overwrite an earlier run's settings before the job is checked, so the job stores its own.
        OneFolder.settings_folder, config.hydra.output_subdir = config.hydra.output_subdir, None
        try:
            action, choice = OmegaConf.select(config, "action"), config.hydra.runtime.choices.get("parallelism")
            action, peers = one_of("action", action, ("fit", "test", "plan")) or "fit", Peers()
            if action != "plan" and "trainer" in config and "parallelism" in config:  # a plan takes one process
                peers = Peers.join(config, lambda: devices_of(config.trainer, choice))
            OneFolder.peers = peers
            HydraConfig.instance().set_config(copy.deepcopy(config))  # the folder's name may have `${hydra:...}` in it
            with peers.failing_together(workers.explain):
                agents = peers.gather_from_nodes(folders.torchrun_agent())
                folder = peers.once(lambda: folders.choose(config, section, agents, trains=action == "fit"))
                if section is config.hydra.sweep:
                    peers.once(lambda: str(results.make_room(Path(folder), ["multirun.yaml"])))
        except Exception as error:  # Hydra would only warn of it, and go on
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                traceback.print_exc()
            sys.exit(f"lightning-mp: {workers.explain(error)}")
        return folder.replace("${", "\\${")  # the name is final, and holds no interpolation
