"""Running a Hugging Face model on the padded tokens that the replay buffer holds."""

import inspect
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from ocar_repro._data.text import TOKEN_KEYS, pack_tokens
from ocar_repro._nn.inference import evaluating

_MOST_TOKENS = 1024


def max_tokens(model: nn.Module | None) -> int:
    "The length to which texts are padded: the longest that `model` takes, up to 1,024."
    config = getattr(model, "config", None)
    return min(_MOST_TOKENS, getattr(config, "max_position_embeddings", 512))


class FromTokens(nn.Module):
    """A text `model` as a network that takes the output of `pack_tokens`.

    A batch is cut back to its longest sample, so the padding costs no arithmetic. An encoder
    without a classifier gets a linear head, on the mean of its tokens' states.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        arguments = inspect.signature(model.forward).parameters
        self.keys = [key for key in TOKEN_KEYS if key in arguments] or list(TOKEN_KEYS[:2])
        self.padding = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        weight = next(model.parameters())
        one_token = pack_tokens({"input_ids": [[1]]}, 1).to(weight.device)
        with evaluating(model), torch.no_grad():
            classifies, values = self._states(one_token)
            if classifies and "token_type_ids" in self.keys and self._embeds_types(one_token):
                self.keys.remove("token_type_ids")
        self.head = None if classifies else nn.Linear(values.shape[1], 1).to(weight)

    def _embeds_types(self, x: Tensor) -> bool:
        "Whether token types are looked up as words, as in GPT-2, whose tokenizer gives none."
        lookups: list[None] = []
        with suppress(AttributeError, NotImplementedError):  # it does not name its embedding
            words = cast(Any, self.model).get_input_embeddings()
            with words.register_forward_hook(lambda *_: lookups.append(None)):
                self._states(x)
        return len(lookups) > 1

    def _states(self, x: Tensor) -> tuple[bool, Tensor]:
        "Whether the model classifies, and its logits or else the mean of its last states."
        # Only an example batch has no tokens. It needs two positions to show how they are pooled.
        longest = int((x[:, 1] > 0).sum(1).max()) or 2
        x = x[..., :longest]
        ids = x[:, 0].where(x[:, 0] >= 0, self.padding)
        mask, types = x[:, 1:].clamp(min=0).unbind(1)
        tensors = zip(TOKEN_KEYS, (ids, mask, types), strict=True)
        output = self.model(**{key: value for key, value in tensors if key in self.keys})
        states = getattr(output, "last_hidden_state", None)
        if states is None:
            return True, getattr(output, "logits", output)
        weights = mask[..., None].to(states)
        return False, (states * weights).sum(1) / weights.sum(1).clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        _, values = self._states(x)
        return self.head(values) if self.head else values
