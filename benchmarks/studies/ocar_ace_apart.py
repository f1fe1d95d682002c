"""OCAR-ACE with new and replayed images sent through the network apart, as in the reference.

ocar run --method benchmarks/studies/ocar_ace_apart.py:ocar_ace_apart --no-probe --out DIR
"""

from ocar_repro import Replay, Setup
from ocar_repro._methods.methods import ocar_ace


def ocar_ace_apart(setup: Setup) -> Replay:
    learner = ocar_ace(setup, refresh_every=5)
    learner.separate = True
    return learner
