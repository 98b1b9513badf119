"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest


def imports_by_module(package):
    files = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for name, path in files.items():
        imported = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names if alias.name in graph)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                targets = (f"{source}.{alias.name}" for alias in node.names)  # a module, or a name in `source`
                imported.update({target if target in graph else source for target in targets} & set(graph))
    return graph


def test_no_files_import_each_other_directly_or_through_others():
    graph = imports_by_module(Path(__file__).parents[1] / "torchgmm")
    assert "torchgmm.result" in graph["torchgmm.selection"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the files


def test_a_cycle_through_a_type_annotation_is_found(tmp_path):
    (package := tmp_path / "toy").mkdir()
    (package / "one.py").write_text("from toy import other")
    (package / "other.py").write_text("if TYPE_CHECKING:\n    from .one import Thing")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_by_module(package)).prepare()
