"""Model, data and hybrid parallelism for an unmodified LightningModule."""

from lightning_mp._compat.releases import explained_imports

with explained_imports():
    from lightning.pytorch.strategies import StrategyRegistry

    from lightning_mp._compat.checkout import make_configs_importable
    from lightning_mp._compat.systems import prefer_cpu_to_mps
    from lightning_mp.advice.advise import advise
    from lightning_mp.checkpoint.weights import load_weights
    from lightning_mp.integrations.trainer.namespace import explain_other_namespace
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
    from lightning_mp.parallel.linear import ColumnParallelLinear, RowParallelLinear
    from lightning_mp.planning.traffic import linear_traffic
    from lightning_mp.tensor.sharded import local_tensor

__all__ = [
    "ColumnParallelLinear",
    "HybridParallelStrategy",
    "RowParallelLinear",
    "advise",
    "linear_traffic",
    "load_weights",
    "local_tensor",
]

HybridParallelStrategy.register_strategies(StrategyRegistry)
explain_other_namespace()
prefer_cpu_to_mps(HybridParallelStrategy.strategy_name)
make_configs_importable()
