"""A user's method or network is known by the code and the values that it reaches."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from ocar_repro._build.digests import UNKNOWN, function_digest, network_digest
from ocar_repro._build.own_method import find_method

IMPORTS = """
import abc, collections, dataclasses, enum, functools, logging, os, random, re, sys, threading
import types, typing
import numpy as np, torch, torch.nn.functional as F
from numpy.random import rand
from random import shuffle
from torch import nn
from ocar_repro import Replay, method
"""
# In each, `m` depends on the number that takes the place of §.
REACHED = {
    "its body": "def m(s): return §",
    "a default": "def m(s, a=§): pass",
    "a keyword's default": "def m(s, *, a=[§]): pass",
    "a keyword of a call": "def m(s): return s(a§=0)",
    "a global": "A = §\ndef m(s): return A",
    "a helper's helper": "def g(): return §\ndef f(): return g()\ndef m(s): return f",
    "a recursive helper": "def f(n): return m(n) + f(n - §)\ndef m(s): return f(s)",
    "a lambda within": "A = §\ndef m(s): return lambda: [A for _ in s]",
    "a class within": "A = §\ndef m(s):\n class C:\n  'Text.'\n  a = A\n return C",
    "a closure": "def make(a): return lambda s: a\nm = make(§)",
    "a partial's argument": "def f(s, a): pass\nm = functools.partial(f, a=§)",
    "a partial's function": "def f(s): return §\nm = functools.partial(f)",
    "a base class": "class B(Replay):\n def f(self): return §\nclass m(B): pass",
    "an abstract class": "class m(abc.ABC):\n @abc.abstractmethod\n def f(self): return §",
    "a class attribute": "class C: a = §\ndef m(s): return C",
    "a property": "class m:\n @property\n def a(self): return §",
    "a cached property": "class m:\n @functools.cached_property\n def a(self): return §",
    "a static method": "class m:\n @staticmethod\n def a(): return §",
    "a callable object": "class C:\n def __call__(self, s): pass\nm = C()\nm.a = §",
    "a bound method": "class C:\n def f(self, s): pass\nc = C()\nc.a = §\nm = c.f",
    "slots": "class C: __slots__ = ('a',)\nc = C()\nc.a = §\ndef m(s): return c",
    "a dataclass": "@dataclasses.dataclass\nclass C: a: int = §\nc = C()\ndef m(s): return c.a",
    "a named tuple": "class C(typing.NamedTuple): a: int\nc = C(§)\ndef m(s): return c",
    "an enum": "class E(enum.Enum): A = §\ndef m(s): return E.A",
    "a namespace": "c = types.SimpleNamespace(a=§)\ndef m(s): return c.a",
    "a registry": "D = collections.OrderedDict(a=lambda: §)\ndef m(s): return D[s]",
    "a set": "S = {'a', 'b', ('c', §), F.relu}\ndef m(s): return s in S or s in {'x', 'y', 'z'}",
    "a cycle": "L = [§]\nL.append(L)\ndef m(s): return L",
    "a log that is read": "L = [§]\ndef m(s): L.append(len(L))",
    "a tensor": "T = torch.ones(9999).bfloat16()\nT[5000] = §\ndef m(s): return T",
    "an array": "A = np.ones(9999)\nA[5000] = §\ndef m(s): return A",
    "a teacher": "torch.manual_seed(§)\nT = nn.Sequential(nn.Linear(2, 2))\ndef m(s): return T",
    "a generator's seed": "G = torch.Generator().manual_seed(§)\ndef m(s): return G",
    "a library's function": "f = [0, torch.relu, np.tanh][§]\ndef m(s): return f",
    "a library's object": "f = nn.CrossEntropyLoss(label_smoothing=.§)\ndef m(s): return f",
    "no_grad": "@torch.no_grad()\ndef f(): return §\ndef m(s): return f",
    "a cache": "@functools.cache\ndef f(): return §\ndef m(s): return f",
    "wraps": "@functools.wraps(F.relu)\ndef f(): return §\ndef m(s): return f",
    "a declaration": "@method(regression={'a': §})\ndef m(s, a=0): pass",
    "an except clause": "def m(s):\n try: s()\n except [0, OSError, KeyError][§]: pass",
    "globals()": "def f(): return §\ndef m(s): return globals()[s]",
    "the environment": "os.environ['ALPHA'] = '§'\ndef m(s): return os.environ['ALPHA']",
    "a value beside what decides nothing": (
        "A = § , threading.Lock(), logging.getLogger('a'), re.compile('a'), sys.__stderr__\n"
        "def m(s): return A, rand, shuffle, random.random(), torch.float32, np.float32"
    ),
}


def digest(source, number=1, before=""):
    "As in a notebook, there is no file."
    scope = {"__name__": "__main__"}
    exec(before + IMPORTS + source.replace("§", str(number)), scope)
    return function_digest(scope["m"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("ALPHA", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("beside", None)


@pytest.mark.parametrize("source", REACHED.values(), ids=REACHED)
def test_an_edit_to_what_is_reached_counts_and_a_moved_line_does_not(source):
    assert digest(source) == digest(source, before="\n# A comment.\n\n") != digest(source, 2)


def test_another_process_finds_the_same_digests(request):
    script = (
        "import json, test_digests as t; print(json.dumps([*map(t.digest, t.REACHED.values())]))"
    )
    paths = os.pathsep.join(map(str, [request.path.parent, request.config.rootpath]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "100"}
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert dict(zip(REACHED, theirs, strict=True)) == {k: digest(v) for k, v in REACHED.items()}


@pytest.mark.parametrize(
    "source",
    [
        "A = §\ndef f(): return §\ndef m(s): return s",
        "def m(s):\n 'Version §.'\n class C: 'Version §.'",
        "class m:\n 'Version §.'",
        "def m(s: typing.Literal[§]): pass",
        "L = [0] * §\ndef m(s): L.append(s)",
        "D = torch.device([0, 'cpu', 'meta'][§])\ndef m(s): return D",
        "os.environ['ALPHA'] = '§'\ndef m(s): return os.environ.get('BETA')",
        "@functools.cache\ndef f(n): pass\nf(§)\ndef m(s): return f",
    ],
)
def test_what_is_not_reached_does_not_count(source):
    assert digest(source, 1) == digest(source, 2)


def test_layout_and_the_order_of_definitions_do_not_count():
    one = "class m:\n def f(self, a):\n  return F.relu(a) if a else 0\n def g(self): pass"
    other = "class m:\n def g(self):\n  pass\n def f(self, a):\n"
    other += "  return (\n F\n.relu(a)\n if a\n else 0)"
    assert digest(one) == digest(other)


def test_the_extent_of_a_try_counts():
    inside = "def m(s):\n try:\n  s(1)\n  s(2)\n except OSError: pass"
    before = "def m(s):\n s(1)\n try:\n  s(2)\n except OSError: pass"
    assert digest(inside) != digest(before)


def test_a_patch_of_a_library_counts(monkeypatch):
    source = "def m(s): return Replay(s, F.relu)"
    digests = {digest(source)}
    for target in ("ocar_repro.Replay.draw_replay", "torch.nn.functional.relu"):
        monkeypatch.setattr(target, lambda *_: None)
        digests.add(digest(source))
    assert len(digests) == 3


@pytest.mark.parametrize(
    "source",
    [
        "import beside\ndef m(s): return beside.f()",
        "from beside import f\ndef m(s): return f()",
        "def m(s):\n from beside import f\n return f()",
    ],
)
def test_a_module_counts_as_it_was_imported_and_by_what_is_used(source, project):
    def edit(used, unused):
        text = f"A = {used}\ndef g(): return {unused}\ndef f(): return A"
        (project / "beside.py").write_text(text)

    edit(1, 1)
    first = digest(source)
    edit(2, 1)
    assert digest(source) == first  # the old code is what would run
    del sys.modules["beside"]
    assert digest(source) != first
    del sys.modules["beside"]
    edit(1, 2)
    assert digest(source) == first
    sys.modules["beside"].A = 3
    assert digest(source) != first


@pytest.mark.parametrize(
    "source",
    ["import beside\ndef m(s): return getattr(beside, s)", "def m(s):\n import beside"],
)
def test_a_module_that_is_used_whole_counts_whole(source, project):
    (project / "beside.py").write_text("A = 1")
    first = digest(source)
    assert digest(source) == first
    sys.modules["beside"].A = 2
    assert digest(source) != first


def test_a_library_is_not_imported_for_the_digest_s_sake():
    assert not digest("def m(s):\n import this, no_such_module").startswith(UNKNOWN)
    assert "this" not in sys.modules


def test_an_installed_method_is_followed_within_its_package(project, monkeypatch):
    (installed := project / "site-packages").mkdir()
    (installed / "beside.py").write_text("A = 1\ndef m(s): return A")
    monkeypatch.syspath_prepend(installed)
    first = find_method("beside:m").code
    sys.modules["beside"].A = 2
    assert find_method("beside:m").code != first


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        ("G = (n for n in [1])\ndef m(s): return G", "G leads to a generator"),
        ("import importlib\ndef m(s): return importlib.import_module(s)", "an import"),
        ("def m(s): return sys.modules[s]", "an import"),
        ("L = []\nfor _ in range(9999): L = [L]\ndef m(s): return L", "RecursionError"),
    ],
)
def test_what_cannot_be_followed_equals_nothing(source, obstacle):
    first = digest(source)
    assert first.startswith(UNKNOWN) and obstacle in first and digest(source) != first


NETWORK = """
MEAN = torch.tensor({mean})
def helper(x): return (x - MEAN) * {helper}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.layer = {p}, nn.Linear(2, 2)
        self.layer.register_forward_hook(lambda *_: {hook})
    def forward(self, x): return F.dropout(helper(self.layer(x)), self.p, self.training)
"""


def test_a_network_is_known_by_its_code_and_attributes_but_not_its_weights():
    def network(**changes):
        scope = {}
        values = {"helper": 1, "mean": 0, "p": 0.1, "hook": None} | changes
        exec(IMPORTS + NETWORK.format(**values), scope)
        return scope["Net"]()

    first = network_digest(network())
    assert network_digest(network().eval()) == first
    edits = [{"helper": 2}, {"mean": 1}, {"p": 0.2}, {"hook": 0}]
    assert first not in [network_digest(network(**edit)) for edit in edits]
    assert network_digest(nn.Sequential(nn.Linear(2, 2), nn.ReLU())) is None
    layers = (nn.TransformerEncoderLayer(2, 1, 2, activation=f) for f in ("gelu", torch.tanh))
    assert len(set(map(network_digest, layers))) == 2
