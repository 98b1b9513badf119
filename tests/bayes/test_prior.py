"""The example in `Prior`'s docstring runs."""

import doctest

import pytest

from torchgmm import Prior


def test_the_example_runs():
    pytest.importorskip("pyro")
    example = doctest.DocTestParser().get_doctest(Prior.__doc__, {}, "Prior", None, None)
    assert doctest.DocTestRunner().run(example) == (0, 5)
