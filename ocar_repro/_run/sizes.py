"""Memory footprints: what a run will need on its device, and what a learner keeps."""

import gc
import math
from dataclasses import replace
from types import FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset, Inputs, in_parts
from ocar_repro._build.config import Config
from ocar_repro._build.device import memory_of
from ocar_repro._errors import UsageError
from ocar_repro._gpu.precision import home_of_float64
from ocar_repro._nn.networks import mlp
from ocar_repro._run.stream import benchmark_of

_BYTES_A_PIXEL = 400  # a ResNet-18 keeps more than this of activations, for each input pixel
_SHARE_FOR_DATA = 0.1  # of a GPU's memory


def _moved(inputs: Inputs, device: torch.device) -> Inputs:
    is_too_wide = inputs.dtype == torch.float64 and home_of_float64(device) != device
    dtype = torch.float32 if is_too_wide else inputs.dtype
    if isinstance(inputs, Tensor):
        return inputs.to(device, dtype)
    size = math.prod(inputs.shape) * dtype.itemsize
    if device.type != "cuda" or size > _SHARE_FOR_DATA * memory_of(device):
        return inputs
    return torch.cat([part.to(device) for part in in_parts(inputs, torch.arange(len(inputs)))])


def on_device(dataset: Dataset, device: torch.device) -> Dataset:
    """`dataset`, with its inputs on `device`.

    Inputs that are on disk stay there, unless they fit in a tenth of a GPU's memory. A GPU would
    otherwise wait while the validation images are read again for each evaluation.
    """
    train, test = (_moved(inputs, device) for inputs in (dataset.train_inputs, dataset.test_inputs))
    return replace(dataset, train_inputs=train, test_inputs=test)


def kept_bytes(*things: object) -> int:
    """The memory footprint of `things`: the size of all the tensors and arrays that they hold.

    This follows references, since a `state_dict` would give another number. K-FAC's lists whole
    factors where the learner holds half of each, and a user's method may leave tensors out.
    """
    sizes: dict[int, int] = {}  # by address, so that views of one storage count once
    seen: dict[int, object] = {}  # holding each object keeps its id from being reused
    waiting = list(things)
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, type | ModuleType):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, Tensor) and thing.layout == torch.strided:
            sizes[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
        elif isinstance(thing, np.ndarray):
            sizes[id(thing)] = thing.nbytes
        elif isinstance(thing, FunctionType):  # whose globals are not the learner's
            waiting += thing.__closure__ or ()
        else:
            waiting += gc.get_referents(thing)
    return sum(sizes.values())


def require_room(
    config: Config, dataset: Dataset, device: torch.device, is_our_network: bool
) -> None:
    """Refuse a run that is sure not to fit: its replay buffer and the activations of one step.

    Running out of memory on a CPU often ends with the process killed, and no message.
    """
    rules = config.protocol
    count, *shape = dataset.train_inputs.shape
    stored = min(rules.memory_size, count)
    replayed = min(stored, config.hyperparameters.get("replay_size", rules.replay_size))
    needs = {"memory_size": stored * math.prod(shape) * dataset.train_inputs.dtype.itemsize}
    is_image = len(shape) == 3 and min(shape[:2]) >= 32
    if is_our_network and is_image and benchmark_of(config).network is not mlp:
        pixels = (min(rules.batch_size, count) + replayed) * shape[0] * shape[1]
        needs["batch_size and replay_size"] = pixels * _BYTES_A_PIXEL
    total = sum(needs.values())
    room = memory_of(device)
    if total > room:
        lower = max(needs, key=lambda name: needs[name])
        if "image_size" in config.options:
            lower += ", or image_size"
        raise UsageError(
            f"this run needs over {total / 1e9:.0f} GB, and {device} has {room / 1e9:.0f}: "
            f"lower {lower}"
        )
