"""A stand-in for CUDA graphs: it repeats operators on the same tensors, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITS_OR_COPIES = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh}
WAITS_OR_COPIES |= {aten.equal, aten._unique2, aten.unique_dim, aten.bincount}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.calls = device, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masks = op.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and any(
            index.dtype == torch.bool for index in tensors_in(args[1])
        )
        if op.overloadpacket in WAITS_OR_COPIES or masks or kwargs.get("generator"):
            raise RuntimeError(f"{op} cannot be captured")
        result = op(*args, **kwargs)
        if self.device.type != "cpu":
            if any(t.is_cpu and t.numel() for t in tensors_in([args, kwargs, result])):
                raise RuntimeError(f"{op} uses a tensor of the host")
        if not op.is_view and not any(t.is_meta for t in tensors_in(result)):
            self.calls.append((op, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for op, args, kwargs, result in self.calls:
                anew = op(*args, **kwargs)
                for old, new in zip(tensors_in(result), tensors_in(anew), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class TapeCapture:
    """Recording also takes the step, which a capture does not. So the first replay is skipped."""

    def __init__(self, device):
        self.device, self.alive = device, 0

    def __call__(self, step):
        with Tape(self.device) as tape:
            output = step()
        self.alive, taken = self.alive + 1, [True]

        def replay():
            taken.pop() if taken else tape.replay()
            return output

        return replay

    def release(self):
        self.alive = 0
