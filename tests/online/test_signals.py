"""A deferred signal waits for the end of the batch, and is never lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from ocar_repro import OnlineLearner
from ocar_repro._signals import deferred_handlers, deferred_signals, interruptible

DEFERRERS = pytest.mark.parametrize("deferred", [deferred_handlers, deferred_signals])


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@DEFERRERS
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_arrives_after_the_batch_unless_it_is_pressed_again(deferred, presses):
    finished = False
    with pytest.raises(KeyboardInterrupt), deferred():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished = True
    assert finished == (presses == 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_program_s_own_handler_gets_the_deferred_ctrl_c():
    events = []
    signal.signal(signal.SIGINT, lambda *_: events.append("handled"))
    with deferred_handlers():
        signal.raise_signal(signal.SIGINT)
        events.append("finished")
    assert events == ["finished", "handled"]


@pytest.mark.parametrize(("work", "finishes"), [(nullcontext, True), (interruptible, False)])
def test_sigterm_waits_for_a_batch_but_not_for_interruptible_work(work, finishes):
    finished = False
    with pytest.raises(SystemExit) as stop, deferred_signals(), work():
        signal.raise_signal(signal.SIGTERM)
        finished = True
    assert finished == finishes and stop.value.code == 128 + signal.SIGTERM


@DEFERRERS
def test_another_thread_leaves_the_handlers_alone(deferred):
    def handler_within():
        with deferred():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_within).result() is signal.default_int_handler


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def test_no_signal_is_lost_to_an_error_or_to_another_handler(handle):
    events = []
    handle(signal.SIGTERM, lambda *_: events.append("handled"))
    with pytest.raises(KeyboardInterrupt), deferred_handlers():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError
    assert events == ["handled"]


def learner_that_calls(actions):
    "Its network calls the last of `actions` once, in its next forward pass."

    class Calling(nn.Identity):
        def forward(self, x):
            if actions:
                actions.pop()()
            return x

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), Calling(), nn.Linear(8, 2))
    learner = OnlineLearner(model)
    learner.observe(X[:10], Y[:10])
    learner.predict(X)
    return learner, model


X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 2


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
@pytest.mark.parametrize("call", ["observe", "predict", "save"])
def test_a_handler_saves_the_learner_after_a_whole_batch(name, call, handle, tmp_path):
    number = getattr(signal, name, None) or pytest.skip(f"no {name} here")
    actions = []
    learner, model = learner_that_calls(actions)
    handle(number, lambda *_: learner.save(tmp_path / "learner.pt"))
    actions.append(lambda: signal.raise_signal(number))
    arguments = {"observe": (X[10:], Y[10:]), "predict": (X,), "save": (tmp_path / "other.pt",)}
    getattr(learner, call)(*arguments[call])

    expected, _ = learner_that_calls([])
    if call == "observe":
        expected.observe(X[10:20], Y[10:20])
    loaded = OnlineLearner.load(tmp_path / "learner.pt", model)
    assert torch.equal(loaded.predict_proba(X), expected.predict_proba(X))


def test_ctrl_c_does_not_wait_for_a_prediction():
    actions, events = [], []
    learner, _ = learner_that_calls(actions)
    actions.append(lambda: (signal.raise_signal(signal.SIGINT), events.append("went on")))
    with pytest.raises(KeyboardInterrupt):
        learner.predict(X)
    assert not events and len(learner.predict(X)) == 40


def test_a_call_from_inside_the_learner_is_refused_and_does_not_hang():
    actions = []
    learner, _ = learner_that_calls(actions)
    actions.append(lambda: learner.predict(X))
    with pytest.raises(ValueError, match="inside one of its own calls"):
        learner.predict(X)
    assert len(learner.predict(X)) == 40
