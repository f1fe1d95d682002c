"""PyTorch's switches of precision are global, so each case has a process of its own."""

import subprocess
import sys

import pytest
import torch

SCRIPT = """
import os, torch
from ocar_repro._gpu.precision import cuda_settings, full_precision
b = torch.backends
def switches():
    owners = b, b.cuda.matmul, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.mkldnn, b.mkldnn.matmul
    return [o.fp32_precision for o in owners], b.cudnn.benchmark, b.cudnn.deterministic
for choice in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cuda.matmul.allow_tf32 = b.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium')",
]:
    if not os.fork():
        exec(choice)
        before = switches()
        with cuda_settings(), full_precision(torch.device("cpu")):
            assert {x.matmul.fp32_precision for x in (b.cuda, b.mkldnn)} <= {"ieee", "none"}
            assert b.cudnn.conv.fp32_precision == "tf32" and b.cudnn.deterministic
        assert switches() == before, choice
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="PyTorch before 2.9")
@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_every_choice_of_precision_is_borne_and_put_back():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
