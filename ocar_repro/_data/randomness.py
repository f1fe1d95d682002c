"""Seeding a Dataset's random transforms, so that it gives the same data every time.

A run knows its data by a digest, so it can resume only if the data is the same again. A transform
may draw from PyTorch, NumPy or Python's `random`, and from their global generators or from one of
its own.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LONGEST = 1000  # a longer list holds samples, not transforms


def _generators(sources: Any) -> list[Any]:
    "The generators among the attributes of `sources`, of their attributes, and so on."
    found = []
    level = [sources]
    met = set()
    for _ in range(16):
        below: list[Any] = []
        for value in level:
            if id(value) in met or isinstance(value, type | ModuleType | random.SystemRandom):
                continue
            met.add(id(value))
            if isinstance(value, _GENERATORS):
                found.append(value)
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                if len(items) <= _LONGEST:
                    below += items
            else:
                below += getattr(value, "__dict__", {}).values()
        level = below
    return found


def _is_unseeded(bits: Any) -> bool:
    "NumPy keeps the seed, and draws one of 128 bits when it is given none."
    entropy = getattr(bits.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


@contextmanager
def fixed_randomness(sources: Any) -> Iterator[None]:
    "Seed the global generators and those that `sources` hold, and afterwards put them back."
    with ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(devices=[]))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        for seed, own in enumerate(_generators(sources), 1):
            if isinstance(own, random.Random):
                restore.callback(own.setstate, own.getstate())
                own.seed(seed)
            elif isinstance(own, torch.Generator):  # which starts from a fixed seed anyway
                restore.callback(own.set_state, own.get_state())
            elif isinstance(own, np.random.RandomState):
                restore.callback(own.set_state, own.get_state(legacy=False))
                if _is_unseeded(own._bit_generator):
                    own.set_state(dict(type(own._bit_generator)(seed).state, has_gauss=0, gauss=0))
            else:
                bits = own.bit_generator
                restore.callback(setattr, bits, "state", bits.state)
                if _is_unseeded(bits):
                    bits.state = type(bits)(seed).state
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield
