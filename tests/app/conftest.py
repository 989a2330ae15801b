import pickle
from types import SimpleNamespace

import pytest
import torch.multiprocessing as mp


@pytest.fixture
def spawned():
    """The command starts a new Python for each rank, as it does for users."""


@pytest.fixture(autouse=True)
def forked_unless_spawned(request, monkeypatch):
    """A fork spares each rank the imports. It still gets a pickle of the job."""

    def fork(function, arguments, *others, **options):
        job, *rest = arguments
        copy = pickle.loads(pickle.dumps(job))
        return mp.start_processes(function, (copy, *rest), *others, **options, start_method="fork")

    if "spawned" not in request.fixturenames:
        monkeypatch.setattr("lightning_mp.app.workers.mp", SimpleNamespace(**vars(mp) | {"start_processes": fork}))
