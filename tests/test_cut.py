import math
import pickle

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_mp.tensor import cut as cuts

owners = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@given(owners)
def test_parts_put_together_give_the_whole(owners):
    cut, whole = cuts.Cut(owners, 3), torch.randn(2, len(owners))
    again = torch.empty_like(whole)
    for rank in range(3):
        cut.put(again, 1, rank, cut.take(whole, 1, rank))
    assert torch.equal(again, whole)
    assert pickle.loads(pickle.dumps(cut)) is cut


@given(st.integers(1, 100), st.integers(1, 9))
def test_an_even_cut_differs_by_one_at_most(size, ranks):
    counts = cuts.even(size, ranks).counts
    assert sum(counts) == size and max(counts) - min(counts) <= 1


@given(owners, st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_reshape_keeps_each_element_with_its_owner(owners, block, tiles, before, after, data):
    cut = cuts.Cut(np.tile(np.repeat(owners, block), tiles), 3)
    old, new = (before, cut.size, after), []
    for _ in range(2):
        left = math.prod(old) // math.prod(new)
        new.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
    new.append(math.prod(old) // math.prod(new))
    elements = np.broadcast_to(cut.owners[:, None], old).reshape(new)
    varying = [axis for axis in range(3) if np.diff(elements, axis=axis).any()]
    found = cuts.reshaped(cut, 1, old, tuple(new))
    if found is not None:
        assert (np.moveaxis(elements, found[0], -1) == found[1].owners).all()
    assert (found is None) == (len(varying) > 1) or not cut.spread
