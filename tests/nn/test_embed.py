from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.nn.cases import random_rows
from torchgmm import embed

X = random_rows(10, 3).float()


class Encoder(nn.Module):
    def forward(self, pixels, gain):
        return SimpleNamespace(pooler_output=pixels * gain[:, None], tokens=pixels[:, None])


def test_one_pass_in_eval_mode_that_restores_each_modules_mode():
    encoder = nn.Sequential(nn.BatchNorm1d(3, eps=1e-12), nn.Dropout(), nn.Dropout().eval())
    state = torch.get_rng_state()
    features = embed(encoder, DataLoader(TensorDataset(X, torch.arange(10)), batch_size=4))
    assert_close(features, X)
    assert not features.requires_grad and torch.equal(state, torch.get_rng_state())
    assert [part.training for part in encoder.modules()] == [True, True, True, False]


def test_dict_batches_and_structured_outputs():
    loader = DataLoader([{"pixels": row, "gain": 2, "labels": 0} for row in X], batch_size=4)
    assert_close(embed(Encoder(), loader), 2 * X)
    assert_close(embed(Encoder(), loader, features=lambda output: output.tokens[:, 0]), X)


def test_batches_move_to_the_encoders_device():
    class Elsewhere(nn.Linear):
        def forward(self, x):
            return torch.full(x.shape, x.device == self.weight.device)

    assert embed(Elsewhere(3, 3, device="meta"), [X]).all()


def test_refusals_restore_the_mode_too():
    encoder = nn.Identity()
    with pytest.raises(ValueError, match=r"shape \(2, 5, 3\).*features="):
        embed(encoder, [X.view(2, 5, 3)])
    with pytest.raises(ValueError, match="no batches"):
        embed(encoder, [])
    assert encoder.training


def test_a_tensor_of_images_is_not_taken_for_batches():
    with pytest.raises(ValueError, match="split"):
        embed(nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten()), torch.ones(5, 3, 4, 4))
