"""Record the fixtures from release 0.1.0 (commit 1b91e2a), built in place in the directory OLD.

PYTHONPATH=OLD:. python -P -m tests.compatibility.make_fixtures
"""

import importlib
import inspect
import json
import pickle
import pkgutil
from pathlib import Path

import torch

import fysolve as fy
from tests.compatibility import cases
from tests.manual import extract_blocks

FIXTURES = Path(__file__).parent / "0.1.0"
RELEASE = Path(fy.__file__).parents[1]
SUBPACKAGES = "jax", "plot", "sklearn", "testing", "torch"
HOOKS = "maximize", "prepare", "checked_target", "check_point", "center", "structures", "ndim"
# Users never call these constructors, or the constructors are those of a built-in type.
NO_SIGNATURE = "Solution", "OracleError", "RegularizerError"


def record_objects():
    """Map each case to its pickle and its results. The outer pickle needs no fysolve class."""
    records = {"oracles": {}, "regularizers": {}, "estimators": {}, "modules": {}}
    for name, (oracle, theta) in cases.make_oracles().items():
        records["oracles"][name] = pickle.dumps(oracle), cases.evaluate_oracle(oracle, theta)
    for name, omega in cases.make_regularizers().items():
        records["regularizers"][name] = pickle.dumps(omega), cases.evaluate_regularizer(omega)
    for name, (estimator, X, y) in cases.make_estimators().items():
        results = cases.evaluate_estimator(estimator.fit(X, y), X, y)
        assert name.startswith(getattr(estimator, "target_kind_", "classifier"))
        records["estimators"][name] = pickle.dumps(estimator), results
    torch.manual_seed(0)
    for name, (module, inputs) in cases.make_modules().items():
        results = cases.evaluate_module(module, inputs)
        records["modules"][name] = pickle.dumps(module), module.state_dict(), results
    return records


def record_signatures():
    """Map each public name to its parameters, or to None if only the name is public."""
    names = ["fysolve.maps:entmax_vjp", "fysolve.maps:entmax_alpha_vjp"]
    names += [f"fysolve.oracles.base:Polytope.{hook}" for hook in HOOKS]
    for module_name in "fysolve", *(f"fysolve.{name}" for name in SUBPACKAGES):
        module = importlib.import_module(module_name)
        for name in module.__all__:
            names.append(f"{module_name}:{name}")
            value = getattr(module, name)
            # The methods of oracles and regularizers are private, except for the hooks.
            if inspect.isclass(value) and (module is not fy or value is fy.Solution):
                members = [key for key in vars(value) if not key.startswith(("_", "set_"))]
                names += [f"{module_name}:{name}.{member}" for member in members]
    signatures = {}
    for name in sorted(names):
        value = pkgutil.resolve_name(name)
        has_signature = callable(value) and name.split(":")[1] not in NO_SIGNATURE
        signatures[name] = cases.describe_parameters(value) if has_signature else None
    return signatures


def record_solvers():
    """Map each oracle and regularizer to the kind of solver that the pair selects."""
    from fysolve.prediction import plan

    kinds = {"fysolve.routes.base": "frank_wolfe", "fysolve.routes.vertex": "vertex"}

    def get_kind(theta, oracle, omega):
        try:
            return kinds.get(type(plan(theta, oracle, omega)[2]).__module__, "specialized")
        except ValueError:
            return "ValueError"

    regularizers = cases.make_regularizers()
    return {
        name: {key: get_kind(theta, oracle, omega) for key, omega in regularizers.items()}
        for name, (oracle, theta) in cases.make_oracles().items()
    }


def write_json(name, mapping):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main():
    (FIXTURES / "manual").mkdir(parents=True, exist_ok=True)
    (FIXTURES / "objects.pickle").write_bytes(pickle.dumps(record_objects()))
    write_json("signatures.json", record_signatures())
    write_json("solvers.json", record_solvers())
    for page in RELEASE / "README.md", *RELEASE.glob("docs/*.md"):
        if script := extract_blocks(page):
            (FIXTURES / "manual" / f"{page.stem}.txt").write_text(script, "utf-8")


if __name__ == "__main__":
    main()
