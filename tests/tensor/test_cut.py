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


@given(owners, st.integers(1, 3), st.integers(1, 3), st.data())
def test_a_cut_in_closed_form_acts_as_its_owners_do(owners, block, tiles, data):
    cut, listed = cuts.Cut(owners, 3, block, tiles), np.tile(np.repeat(owners, block), tiles)
    assert cut is cuts.Cut(listed, 3) and (cut.owners == listed).all()
    start, stop = sorted(data.draw(st.integers(0, cut.size)) for _ in range(2))
    assert cuts.between(cut, start, stop) is cuts.Cut(listed[start:stop], 3)
    assert cuts.joined(cut, cuts.even(6, 3)) is cuts.Cut([*listed, 0, 0, 1, 1, 2, 2], 3)
    whole = torch.arange(cut.size).expand(2, -1)
    for rank in range(3):
        own = np.flatnonzero(listed == rank).tolist()
        assert cut.take(whole, -1, rank).tolist() == [own, own]
        assert [i for a, b in cut.ranges[rank] for i in range(a, b)] == own
        assert cut.position(stop, rank) == sum(i < stop for i in own)


def test_changing_lengths_take_no_more_memory():
    def step(length):
        _, flat = cuts.reshaped(cuts.even(101, 2), 1, (length, 101), (length * 101,))
        for cut in (flat, cuts.between(flat, 1, flat.size), cuts.joined(flat, cuts.even(3, 2))):
            cut.take(torch.zeros(cut.size), 0, 0)
        return flat

    kept = []
    for length in range(1000, 1150):
        assert len(step(length).pattern) == 101
        kept.append(sum(len(cut.pattern) for cut in cuts.Cut._known.values()))
    assert max(kept[75:]) < 1.2 * max(kept[:75]) < 3_000_000
