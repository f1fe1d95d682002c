"""The replay buffer's quotas and its memory footprint."""

from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from ocar_repro._methods.buffer import Memory


@given(
    st.integers(0, 20), st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=9), max_size=12)
)
def test_the_buffer_holds_each_class_to_its_quota(size, batches):
    memory, rows, history = Memory(size, (), torch.device("cpu"), torch.Generator()), {}, []
    for batch in batches:
        labels = [rows.setdefault(label, len(rows)) for label in batch]
        positions = torch.arange(len(history), len(history) + len(batch)).byte()
        history += labels
        memory.offer(positions, torch.tensor(labels), len(rows))
        images, stored = memory.draw(1000)
        assert len(set(images.tolist())) == len(images) == len(memory) <= size
        assert [history[position] for position in images] == stored.tolist()
        for row in rows.values():
            quota = size // len(rows) + (row < size % len(rows))
            assert Counter(stored.tolist())[row] == min(quota, history.count(row))


def test_the_buffer_and_its_state_grow_with_what_is_stored():
    memory = Memory(2000, (1024, 1024, 3), torch.device("cpu"), torch.Generator())
    images = torch.arange(12, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1024, 1024, 3)
    for batch in images.split(4):
        memory.offer(batch, torch.zeros(4, dtype=torch.long), 1)
    state = memory.state_dict()
    assert len(memory.images) <= 24 and state["images"].untyped_storage().nbytes() == 12 * 3 << 20
    memory = Memory(2000, (1024, 1024, 3), torch.device("cpu"), torch.Generator())
    memory.load_state_dict(state)
    assert sorted(memory.draw(99)[0][:, 0, 0, 0].tolist()) == list(range(12))
