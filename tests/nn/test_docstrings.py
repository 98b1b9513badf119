"""The module's public calls name each argument and their result, and their examples run."""

import doctest
import inspect

import pytest
from torch import nn

from torchgmm import GaussianMixture, embed
from torchgmm.nn.posterior import Posterior

CALLS = [GaussianMixture, GaussianMixture.forward, GaussianMixture.save, embed] + [
    getattr(owner, name)
    for owner in (GaussianMixture, Posterior)
    for name in vars(owner)
    if not name.startswith("_") and not hasattr(nn.Module, name)
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: getattr(call, "fget", call).__qualname__)
def test_docstring(call):
    assert call.__doc__
    if isinstance(call, property):
        return
    signature = inspect.signature(call)
    assert [name for name in signature.parameters if name != "self" and f"  {name}: " not in call.__doc__] == []
    assert ("Returns:" in call.__doc__) == (signature.return_annotation is not None)
    names = vars(inspect.getmodule(call))
    examples = doctest.DocTestParser().get_doctest(call.__doc__, dict(names), call.__name__, None, None)
    assert doctest.DocTestRunner().run(examples).failed == 0
