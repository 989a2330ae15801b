"""Tensor (model), data and hybrid parallelism for an unmodified LightningModule."""

from lightning_mp._compat.imports import keeping_the_users_logger
from lightning_mp._compat.releases import explained_imports

with explained_imports(), keeping_the_users_logger():
    from lightning_mp._compat.checkout import make_configs_importable
    from lightning_mp.advice.advise import advise
    from lightning_mp.checkpoint.export import save_weights
    from lightning_mp.checkpoint.weights import load_weights
    from lightning_mp.integrations.trainer.namespaces import register as _register
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
    from lightning_mp.params.linear import ColumnParallelLinear, RowParallelLinear
    from lightning_mp.plan.plan import Plan
    from lightning_mp.plan.traffic import linear_traffic
    from lightning_mp.tensor.kernels.registry import register_rule
    from lightning_mp.tensor.sharded import full_tensor, local_tensor

__all__ = [
    "ColumnParallelLinear",
    "HybridParallelStrategy",
    "Plan",
    "RowParallelLinear",
    "advise",
    "full_tensor",
    "linear_traffic",
    "load_weights",
    "local_tensor",
    "register_rule",
    "save_weights",
]

# A pickle names each class by its module. The public name keeps stored files readable when the source files move.
for _class in (ColumnParallelLinear, HybridParallelStrategy, Plan, RowParallelLinear):
    _class.__module__ = __name__

_register(HybridParallelStrategy)
make_configs_importable()
