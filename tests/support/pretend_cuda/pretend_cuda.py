"""Gives PyTorch's CPU build one "cuda" device. `tools/pretend_gpu.py` builds and starts it.

Tensors lie in ordinary memory, and `backend.cpp` holds each operator to CUDA's rules. This file
stands in for the rest of `torch.cuda`, so a failure may be its own. No result from it is a GPU's.
"""

import copy
import ctypes
import itertools
import os
import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from tape import Tape
from torch._subclasses import FakeTensor

_backend = ctypes.CDLL(os.environ["PRETEND_CUDA"])
_backend.install()
torch.autograd.set_multithreading_enabled(False)
waits = _backend.count_waits  # how often the host has waited for the device

CARD = torch.device("cuda", 0)
_state = SimpleNamespace(capturing=None, debug_mode="default")


def _nothing(*_, **__):
    return None


def _synchronize(*_):
    if _state.capturing:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _set_sync_debug_mode(mode):
    _state.debug_mode = mode
    _backend.refuse_waits(mode == "error")


class Stream:
    """Work is done at once, so a stream is only a name. As in PyTorch, there are 32 of them."""

    device, wait_stream, wait_event, synchronize = CARD, _nothing, _nothing, _synchronize
    _pool = itertools.cycle(range(1, 33))

    def __init__(self, device=None, *, stream_id=None):
        self.stream_id = next(self._pool) if stream_id is None else stream_id


_state.stream = Stream(stream_id=0)


@contextmanager
def _on_stream(stream):
    before, _state.stream = _state.stream, stream or _state.stream
    try:
        yield
    finally:
        _state.stream = before


class Event:
    __init__ = wait = _nothing
    synchronize = _synchronize

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


class CUDAGraph:
    """A tape. Recording also takes the step, which a capture does not, so one replay is skipped."""

    tape, pool = None, _nothing

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not _state.stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        _state.capturing, self.is_taken = Tape(CARD).__enter__(), True
        _backend.refuse_waits(True)

    def capture_end(self):
        self.tape, _state.capturing = _state.capturing, None
        self.tape.__exit__(None, None, None)
        _set_sync_debug_mode(_state.debug_mode)

    def replay(self):
        if self.tape is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        if not self.is_taken:
            self.tape.replay()
        self.is_taken = False

    def reset(self):
        self.tape = None


@contextmanager
def _graph(graph):
    with _on_stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


_card = SimpleNamespace(name="pretend", total_memory=16 << 30, major=9, minor=0)
_IDLE = "_lazy_init manual_seed manual_seed_all set_rng_state set_device".split()
vars(torch.cuda).update(
    {name: lambda *_, **__: None for name in _IDLE},
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda *_: _card.name,
    get_device_properties=lambda *_: _card,
    get_rng_state=lambda *_: torch.zeros(16, dtype=torch.uint8),
    is_bf16_supported=lambda *_, **__: True,
    is_current_stream_capturing=lambda: bool(_state.capturing),
    current_stream=lambda *_: _state.stream,
    synchronize=_synchronize,
    empty_cache=lambda: _synchronize(),
    set_sync_debug_mode=_set_sync_debug_mode,
    stream=_on_stream,
    graph=_graph,
    Stream=Stream,
    Event=Event,
    CUDAGraph=CUDAGraph,
)
torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = _nothing
torch.accelerator.synchronize = lambda *_: _synchronize()  # Dynamo wants a function of its own
_empty, _deepcopy = torch.empty, torch.Tensor.__deepcopy__
torch.empty = lambda *sizes, pin_memory=False, **options: _empty(*sizes, **options)


def _pin_memory(self, *_):
    if isinstance(self, FakeTensor):  # in a trace, where PyTorch's own rule holds
        return torch.ops.aten._pin_memory(self)
    return self.clone() if self.is_cpu else self.numpy()  # which raises


def _deepcopy_by_clone(self, memo):  # this build cannot allocate a bare storage on the device
    if not (self.is_cuda and self.is_leaf):
        return _deepcopy(self, memo)
    twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
    twin.grad = copy.deepcopy(self.grad, memo)
    return twin


torch.Tensor.pin_memory, torch.Tensor.__deepcopy__ = _pin_memory, _deepcopy_by_clone
for _name in ("nms", "qnms"):  # lets torchvision's CUDA build be imported beside this one
    schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    torch.library.define(f"torchvision::{_name}", schema)
