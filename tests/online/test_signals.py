"""A deferred signal waits for the end of the batch, and is never lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from ocar_repro._signals import deferred_interrupt, deferred_signals, interruptible

DEFERRERS = pytest.mark.parametrize("deferred", [deferred_interrupt, deferred_signals])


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
    with deferred_interrupt():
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
