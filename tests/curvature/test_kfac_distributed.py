"""Two ranks of DistributedDataParallel against one process that sees their joint batches."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ocar_repro import KFAC

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
CASES = ["wrapper", "inner", "static graph", "idle expert", "padding", "one updates", "separate"]


class Experts(nn.Module):
    def __init__(self, routes):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 4) for _ in range(1 + routes))
        self.head, self.aside = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        h = self.experts[0](x)
        if len(self.experts) > 1 and len(rows := (x[:, 0] > 0).nonzero()[:, 0]):
            h = h.index_add(0, rows, self.experts[1](x[rows]))
        return {"logits": self.head(h.tanh()), "aside": self.aside(h)}


def train(case, rank):
    """With `rank` None, the one process that the ranks must match."""
    torch.manual_seed(0)
    model = net = Experts(case == "idle expert").double()
    wraps = rank is not None and case != "separate"
    kfac = KFAC(model, 0.1, "exact" if case == "padding" else "probe", seed=0)
    if wraps:
        options = {"static_graph": case == "static graph"}
        net = DistributedDataParallel(model, find_unused_parameters="idle" in case, **options)
    if wraps and case == "wrapper":
        kfac = KFAC(net, 0.1, seed=0)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for index in range(5):
        x, real = torch.randn(8, *[4] * (case == "padding"), 3).double(), torch.rand(8, 4) < 0.6
        x[:4, 0], x[4:, 0] = x[:4, 0].abs(), -x[4:, 0].abs()  # only rank 0 needs the second expert
        if rank is not None or case == "separate":
            x, real = x.chunk(2)[rank or 0], real.chunk(2)[rank or 0]
        output = net(x)
        if index % 2 == 0 and case != "one updates":
            kfac.update(output, real if case == "padding" else None)
        elif index % 2 == 0 and not rank:
            kfac.update(output if wraps else model(x[:4]))
        (
            F.log_softmax(output["logits"], -1)[..., 0].mean() + output["aside"].mean()
        ).neg().backward()
        kfac.precondition()
        sgd.step()
        sgd.zero_grad()
    return copy.deepcopy(model.state_dict())


def work(rank, folder):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    torch.save({case: train(case, rank) for case in CASES}, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES[:-1])
def test_the_ranks_stay_equal_and_take_the_step_of_the_joint_batch(ranks, case):
    assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)
    assert_close(ranks[0][case], train(case, None))


def test_processes_with_separate_models_exchange_nothing(ranks):
    assert_close(ranks[0]["separate"], train("separate", None))
    assert not torch.equal(*(rank["separate"]["head.weight"] for rank in ranks))
