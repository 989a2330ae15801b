"""`lightning.pytorch` and `pytorch_lightning` are two copies of the same code, whose classes do not know each other."""

import functools
from importlib import import_module
from typing import Any

LIGHTNING, PYTORCH_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_FABRICS = {LIGHTNING: "lightning.fabric", PYTORCH_LIGHTNING: "lightning_fabric"}


class Namespace:
    """The classes and modules that must come from the Trainer's own copy. Plain functions may come from either."""

    def __init__(self, name: str) -> None:
        def find(path: str, package: str = name) -> Any:
            module, _, attribute = path.rpartition(".")
            return getattr(import_module(f"{package}.{module}"), attribute)

        self.name = name
        self.AcceleratorConnector = find("trainer.connectors.accelerator_connector._AcceleratorConnector")
        self.AsyncCheckpointIO = find("plugins.io.AsyncCheckpointIO")
        self.BasePredictionWriter = find("callbacks.BasePredictionWriter")
        self.DataFetcherWrapper = find("loops.fetchers._DataFetcherWrapper")  # This is a step's `dataloader_iter`.
        self.DDPStrategy = find("strategies.DDPStrategy")
        self.DummyLogger = find("loggers.logger.DummyLogger")
        self.LightningOptimizer = find("core.optimizer.LightningOptimizer")
        self.ModelCheckpoint = find("callbacks.ModelCheckpoint")
        self.MPSAccelerator = find("accelerators.MPSAccelerator")
        self.OnExceptionCheckpoint = find("callbacks.OnExceptionCheckpoint")
        self.ParallelStrategy = find("strategies.ParallelStrategy")
        self.SIGTERMException = find("utilities.exceptions.SIGTERMException")
        self.SLURMEnvironment = find("plugins.environments.SLURMEnvironment", _FABRICS[name])
        self.StrategyRegistry = find("strategies.StrategyRegistry")
        self.ThroughputMonitor = find("callbacks.ThroughputMonitor")
        self.TorchCheckpointIO = find("plugins.io.TorchCheckpointIO")
        self.averaging_callbacks = find("callbacks.WeightAveraging"), find("callbacks.StochasticWeightAveraging")
        self.is_overridden = find("utilities.model_helpers.is_overridden")
        self.parse_loop_limits = find("loops.utilities._parse_loop_limits")
        self.calls: Any = import_module(f"{name}.trainer.call")
        self.saving: Any = import_module(f"{name}.core.saving")


namespace = functools.cache(Namespace)


def namespace_of(value: object) -> Namespace:
    """Returns the namespace of a Trainer, an accelerator, a strategy or the like."""
    return _namespace_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)
def _namespace_of_class(cls: type) -> Namespace:
    is_old = any(base.__module__.startswith(f"{PYTORCH_LIGHTNING}.") for base in cls.__mro__)
    return namespace(PYTORCH_LIGHTNING if is_old else LIGHTNING)
