"""Every public name is documented, has examples that run, has a real type, and loads only when it is used."""

import doctest
import inspect
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import get_type_hints

import pandas as pd
import pytest
from matplotlib import pyplot
from torch import nn

import torchgmm
from torchgmm import GaussianMixture, metrics, plot, sklearn
from torchgmm.nn.posterior import Posterior

EXPORTED = {
    f"{module.__name__}.{name}": value
    for module in (torchgmm, metrics, plot, sklearn)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
# Users get the other classes from a call.
CONSTRUCTED = [GaussianMixture, torchgmm.Prior, *(getattr(sklearn, name) for name in sklearn.__all__)]
WITH_EXAMPLES = [value for name, value in EXPORTED.items() if ".plot." not in name]
WITH_EXAMPLES += [plot.clusters, plot.criterion, plot.pairs, plot.report, GaussianMixture.from_labels]


def classes():
    """The exported ones, and those that exported functions return."""
    functions = filter(inspect.isfunction, EXPORTED.values())
    returned = [get_type_hints(inspect.unwrap(call), localns={"pd": pd})["return"] for call in functions]
    found = dict.fromkeys(filter(inspect.isclass, [*EXPORTED.values(), *returned, Posterior]))
    return [owner for owner in found if owner.__module__.startswith("torchgmm")]


def members(owner):
    """Its methods and properties, inherited ones too, but for those that torch and scikit-learn define."""
    return {
        f"{owner.__module__}.{owner.__name__}.{name}": getattr(owner, name)
        for base in owner.__mro__
        if base.__module__.startswith("torchgmm")
        for name, member in vars(base).items()
        if isinstance(member, property | cached_property | classmethod | staticmethod) or inspect.isfunction(member)
        if not name.startswith("_") and (name == "forward" or not hasattr(nn.Module, name))
    }


SURFACE = {name.removeprefix("torchgmm."): value for name, value in EXPORTED.items()}
SURFACE |= {owner.__name__: owner for owner in classes() if owner not in SURFACE.values()}
SURFACE |= {name: member for owner in classes() for name, member in members(owner).items()}


def section(heading, text):
    found = re.search(rf"^{heading}:\n((?: .*\n|\n)+)", text + "\n", re.M)
    return found[1] if found else ""


@pytest.mark.parametrize("name", SURFACE)
def test_docstrings_name_every_argument_and_the_result(name):
    call = SURFACE[name]
    text = inspect.cleandoc(call.__doc__ or "")
    assert text and not text.startswith(f"{name}(")  # which a dataclass or named tuple makes up
    if inspect.isroutine(call) and not isinstance(call, cached_property):
        assert bool(section("Returns", text)) == (inspect.signature(call).return_annotation is not None)
    elif call not in CONSTRUCTED:
        return
    arguments = [argument for argument in inspect.signature(call).parameters if argument != "self"]
    assert re.findall(r"^    \**(\w+):", section("Args", text), re.M) == arguments


@pytest.mark.parametrize("name", [name for name, call in SURFACE.items() if ">>>" in (call.__doc__ or "")])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = SURFACE[name]
    names = {"torchgmm": torchgmm, **vars(inspect.getmodule(getattr(call, "fget", call)))}
    examples = doctest.DocTestParser().get_doctest(call.__doc__, names, name, None, None)
    failed = doctest.DocTestRunner().run(examples).failed
    pyplot.close("all")
    assert failed == 0


def test_the_main_calls_have_examples():
    assert [call.__qualname__ for call in WITH_EXAMPLES if ">>>" not in call.__doc__] == []


def test_a_type_checker_sees_every_exported_name_and_no_other(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import torchgmm", *(f"reveal_type({name})" for name in EXPORTED), "torchgmm.fit_selcet"]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    types = dict(zip(EXPORTED, re.findall(r'Revealed type is "(.*)"', output), strict=True))
    assert [name for name, found in types.items() if not found.startswith("def (")] == []
    # These return a DataFrame, which is Any unless pandas' stubs are installed.
    tables = {f"torchgmm.metrics.{name}" for name in ("confusion", "fit_table", "class_means", "class_predictors")}
    tables |= {"torchgmm.metrics.bivariate_residuals", "torchgmm.metrics.likelihood_ratio_test"}
    assert {name for name, found in types.items() if found.endswith("-> Any")} <= tables
    [error] = re.findall(r"error: (.*)", output)
    assert 'no attribute "fit_selcet"' in error


def test_importing_the_package_loads_nothing_else():
    code = "import sys, torchgmm; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith(("torch", "numpy", "pandas"))] == ["torchgmm"]
