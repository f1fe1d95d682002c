"""Atomic writes, checked reads, and the kinds of file that may not replace each other."""

import os
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from ocar_repro._files import load_tensors, require_plain, save_json, save_tensors

CHECKPOINT = {"format": 1, "learner": {}, "progress": {}, "blueprint": {}}
LEARNER = {"format": 1, "learner": {}, "blueprint": {}}


def test_a_write_that_fails_midway_leaves_the_old_contents(tmp_path):
    class Unsaveable:
        def __reduce__(self):
            raise TypeError("this cannot be saved")

    path = tmp_path / "weights.pt"
    save_tensors({"w": torch.ones(10_000)}, path)
    with pytest.raises(TypeError, match="cannot be saved"):
        save_tensors({"w": torch.zeros(3), "bad": Unsaveable()}, path)
    assert load_tensors(path)["w"].sum() == 10_000
    assert os.listdir(tmp_path) == ["weights.pt"]


def test_one_changed_bit_is_noticed(tmp_path):
    path = tmp_path / "weights.pt"
    save_tensors({"w": torch.ones(10_000)}, path)
    damaged = bytearray(path.read_bytes())
    damaged[20_000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match="is damaged"):
        load_tensors(path)


def test_a_file_is_known_by_its_keys_and_not_by_words_in_it(tmp_path):
    path = tmp_path / "file.pt"
    save_tensors(LEARNER, path)
    save_tensors(LEARNER | {"labels": ["task_train_seconds", "progress"]}, path)
    with pytest.raises(FileExistsError, match="holds a saved learner"):
        save_tensors(CHECKPOINT, path)
    for foreign in ({"blueprint.weight": torch.ones(1)}, torch.nn.Linear(1, 1), torch.ones(1)):
        torch.save(foreign, path)
        with pytest.raises(FileExistsError, match="holds another archive"):
            save_tensors(LEARNER, path)


@pytest.mark.parametrize("kept", [0, 100])
def test_a_file_that_was_cut_short_may_be_replaced(kept, tmp_path):
    path = tmp_path / "file"
    save_tensors(CHECKPOINT, path)
    path.write_bytes(path.read_bytes()[:kept])
    save_json({"timings": []}, path)
    assert path.read_text().startswith("{")


@pytest.mark.parametrize(
    "value", [Counter([3, 3, 5]), torch.float16, torch.device("cpu"), torch.Size([2]), 1j, b"ab"]
)
def test_what_loads_safely_may_be_saved(value, tmp_path):
    require_plain({"own": [value]}, "the state")
    save_tensors({"own": [value]}, tmp_path / "file")
    assert load_tensors(tmp_path / "file") == {"own": [value]}


@pytest.mark.parametrize("value", [np.float64(1), deque(), defaultdict(int), Counter(a=np.ones(1))])
def test_what_would_not_load_is_refused_before_it_is_saved(value, tmp_path):
    with pytest.raises(ValueError, match=r"the state\['own'\].* holds a"):
        require_plain({"own": value}, "the state")
    save_tensors({"own": value}, tmp_path / "file")
    with pytest.raises(ValueError, match="damaged"):
        load_tensors(tmp_path / "file")
