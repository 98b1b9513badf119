"""Collecting an encoder's features once, so that EM does not rerun the encoder."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_LABEL_KEYS = ("label", "labels")


def embed(
    encoder: Callable[..., Any], loader: Iterable[Any], features: Callable[[Any], Tensor] | None = None
) -> Tensor:
    """Run an encoder once over a data set, in eval mode and without gradients, and collect its features.

    Args:
        encoder: A module, whose modes are restored afterwards, or any function of a batch.
        loader: The batches, each of which is moved to the encoder's device. Of a tuple or list, the encoder gets the
            first item; a dict becomes keyword arguments, less any `label` or `labels`.
        features: Picks the (rows, d) tensor out of the encoder's output, as in
            `lambda out: out.last_hidden_state[:, 0]`. Without it the output must be such a tensor, or have one as
            `pooler_output`.

    Returns:
        The (n, d) features, in the loader's order, on the CPU.

    Example:
        >>> embed(nn.Linear(8, 3), torch.zeros(100, 8).split(32)).shape
        torch.Size([100, 3])
    """
    if isinstance(loader, Tensor):
        raise ValueError("loader is a tensor, which gives single inputs, not batches. Pass inputs.split(256).")
    module = encoder if isinstance(encoder, nn.Module) else nn.Module()
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    modes = {part: part.training for part in module.modules()}
    collected = []
    try:
        module.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a DataLoader draws from the global generator
            for batch in loader:
                output = _encode(encoder, batch, device)
                output = getattr(output, "pooler_output", output) if features is None else features(output)
                # A copy, as a slice of the output would keep all of it alive.
                collected.append(_as_features(output).to("cpu", copy=True))
    finally:
        for part, training in modes.items():
            part.training = training
    if not collected:
        raise ValueError("The loader gave no batches. Check that its dataset has rows, and that it was not used up.")
    return torch.cat(collected)


def _encode(encoder: Callable[..., Any], batch: Any, device: torch.device | None) -> Any:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, tuple | list) and not isinstance(batch[0], str):  # a list of texts is one input
        batch = batch[0]
    if isinstance(batch, Mapping):
        return encoder(**{name: moved(value) for name, value in batch.items() if name not in _LABEL_KEYS})
    return encoder(moved(batch))


def _as_features(output: Any) -> Tensor:
    if isinstance(output, Tensor) and output.ndim >= 2 and output.shape[2:].numel() == 1:  # (rows, d, 1, 1) is pooled
        return output.flatten(1)
    found = f"a tensor of shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise ValueError(
        f"The encoder gave {found}, not a (rows, d) tensor. Pick or pool the features with features=, "
        "as in features=lambda out: out.last_hidden_state.mean(1)."
    )
