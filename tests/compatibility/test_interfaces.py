"""The public names of 0.1.0 keep their parameters, and each pair keeps its kind of solver."""

import json
import pkgutil
from pathlib import Path

import pytest

from fysolve.solvers.registry import prepare_problem
from tests.compatibility import cases

FIXTURES = Path(__file__).parent / "0.1.0"
SIGNATURES = json.loads((FIXTURES / "signatures.json").read_text("utf-8"))
SOLVERS = json.loads((FIXTURES / "solvers.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_name_is_kept(name):
    module_name, path = name.split(":")
    pkgutil.resolve_name(name)
    exported = getattr(pkgutil.resolve_name(module_name), "__all__", None)
    assert exported is None or path.split(".")[0] in exported


@pytest.mark.parametrize("name", [name for name in SIGNATURES if SIGNATURES[name] is not None])
def test_parameters_are_kept(name):
    expected = SIGNATURES[name]
    actual = cases.describe_parameters(pkgutil.resolve_name(name))
    positional = [parameter for parameter in expected if parameter[1] != "KEYWORD_ONLY"]
    assert actual[: len(positional)] == positional
    assert [parameter for parameter in expected if parameter not in actual] == []
    added = [parameter for parameter in actual if parameter not in expected]
    assert [key for key, kind, default in added if default is None and "VAR" not in kind] == []


def get_solver_kind(theta, oracle, omega):
    kinds = {"fysolve.solvers.frank_wolfe": "frank_wolfe", "fysolve.solvers.vertex": "vertex"}
    try:
        return kinds.get(type(prepare_problem(theta, oracle, omega)[2]).__module__, "specialized")
    except ValueError:
        return "ValueError"


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_selection_is_kept(name):
    oracle, theta = cases.make_oracles()[name]
    regularizers = cases.make_regularizers()
    actual = {key: get_solver_kind(theta, oracle, omega) for key, omega in regularizers.items()}
    assert actual == SOLVERS[name]
