import pickle
from types import SimpleNamespace

import pytest
import torch.multiprocessing as mp


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    """Makes the command fork its ranks, which spares each the imports. They still get a pickled copy of the job."""

    def fork(function, arguments, *others, **options):
        job, *rest = arguments
        copy = pickle.loads(pickle.dumps(job))
        return mp.start_processes(function, (copy, *rest), *others, **options, start_method="fork")

    monkeypatch.setattr("lightning_mp.app.workers.mp", SimpleNamespace(**vars(mp) | {"start_processes": fork}))
