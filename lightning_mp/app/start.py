"""The Hydra callback that lets all of a job's processes agree on one folder, before Hydra creates any."""

import copy
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import folders, results
from lightning_mp.app.arguments import in_quotes
from lightning_mp.app.errors import explain
from lightning_mp.app.job import action_of, devices_of
from lightning_mp.app.origins import fill_in_defaults
from lightning_mp.app.peers import Peers


class OneFolder(Callback):
    # Hydra gives a callback no way to pass anything to the jobs, so they read these from the class.
    peers = Peers()
    settings_folder: str | None = ".hydra"

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        config.hydra.run.dir = self._agree(config, config.hydra.run)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        fill_in_defaults(config)  # for multirun.yaml
        config.hydra.sweep.dir = folder = self._agree(config, config.hydra.sweep)
        # Hydra composes each job's config anew from the overrides.
        config.hydra.overrides.hydra += [f"hydra.sweep.dir={in_quotes(folder)}", "hydra.output_subdir=null"]

    @classmethod
    def settings_files(cls, config: DictConfig) -> dict[str, str]:
        """Returns the files that Hydra would have stored for the current job, by their paths in its folder."""
        hydra, folder = HydraConfig.get(), cls.settings_folder
        files = {"config": config, "hydra": {"hydra": hydra}, "overrides": hydra.overrides.task}
        return {f"{folder}/{name}.yaml": OmegaConf.to_yaml(each) for name, each in files.items() if folder is not None}

    def _agree(self, config: DictConfig, section: DictConfig) -> str:
        """Connects the peers and returns the folder that rank 0 chooses. `section` is `hydra.run` or `hydra.sweep`."""
        # Hydra would overwrite an earlier run's settings before the job is checked, so the job stores them itself.
        OneFolder.settings_folder, config.hydra.output_subdir = config.hydra.output_subdir, None
        try:
            action, parallelism = action_of(config), config.hydra.runtime.choices.get("parallelism")
            peers = Peers() if action == "plan" else Peers.join(config, lambda: devices_of(config.trainer, parallelism))
            OneFolder.peers = peers
            HydraConfig.instance().set_config(copy.deepcopy(config))  # The folder's name may contain `${hydra:...}`.
            with peers.failing_on_all():
                agents = [each for each in peers.once_on_each_node(folders.torchrun_agent).values() if each]
                folder = peers.once(lambda: folders.choose(config, section, agents, trains=action == "fit"))
                if section is config.hydra.sweep:
                    peers.once(lambda: str(results.make_room(Path(folder), ["multirun.yaml"])))
        except Exception as error:  # Hydra would only warn of it, and go on.
            sys.exit(f"lightning-mp: {explain(error)}")
        return folder.replace("${", "\\${")  # The name is final, so Hydra must not resolve it again.
