"""The API reference lists every public name, with a valid docstring and a typed signature."""

import inspect
import pkgutil
import re

import pytest
from numpydoc.validate import Validator, get_doc_object, validate

from fysolve.oracles.base import Polytope
from tests.manual import ROOT

MODULES = ["fysolve", *(f"fysolve.{m}" for m in ("jax", "plot", "sklearn", "testing", "torch"))]
# The summary is on the opening line, and an extended summary and See Also are optional.
IGNORED_CHECKS = {"GL01", "ES01", "SA01"}
# `fysolve.errors` is in a lower layer than `Solution`, so it cannot import that type.
UNTYPED_PARAMETERS = {"fysolve.ConvergenceError": ["solution"]}
DIRECTIVE = re.compile(r"^\.\. auto(\w+):: ([\w.]+).*\n((?: +\S.*\n)*)", re.MULTILINE)


class PublicValidator(Validator):
    def __init__(self, obj_name):
        super().__init__(get_doc_object(pkgutil.resolve_name(obj_name)))

    @property
    def signature_parameters(self):
        # For a polytope with no parameters, `inspect` reports the *args and **kwargs of `__new__`.
        if self.obj.__init__ is Polytope.__init__ and not inspect.isabstract(self.obj):
            return ()
        return super().signature_parameters


def list_exports(module_name):
    return [f"{module_name}.{name}" for name in pkgutil.resolve_name(module_name).__all__]


def get_function(member):
    """Return the function behind a method or a property, or None for any other attribute."""
    for attribute in ("fget", "func", "__func__"):
        member = getattr(member, attribute, member)
    return member if inspect.isfunction(member) else None


def list_own_members(cls):
    """List the public methods and properties that the body of `cls` defines."""
    return [name for name, value in vars(cls).items() if name[0] != "_" and get_function(value)]


def read_reference():
    """Return the names of the objects in the reference, and those of their members."""
    names, members = [], []
    for kind, name, options in DIRECTIVE.findall((ROOT / "docs/reference.rst").read_text("utf-8")):
        if kind == "module":
            for export in list_exports(name):
                names.append(export)
                if inspect.isclass(value := pkgutil.resolve_name(export)):
                    members += [f"{export}.{member}" for member in list_own_members(value)]
        elif kind in ("method", "property"):
            members.append(name)
        else:
            names.append(name)
            cls = pkgutil.resolve_name(name)
            for member in re.findall(r"\w+", options.partition(":members:")[2]):
                if get_function(inspect.getattr_static(cls, member)):
                    members.append(f"{name}.{member}")
    return names, members


def get_signature_source(name):
    """Return the function whose signature the reference shows for `name`, or None."""
    parent, _, attribute = name.rpartition(".")
    value = inspect.getattr_static(pkgutil.resolve_name(parent), attribute)
    if inspect.isclass(value):
        return get_function(value.__init__)
    return get_function(inspect.unwrap(value) if callable(value) else value)


NAMES, MEMBERS = read_reference()


@pytest.mark.parametrize("module_name", MODULES)
def test_reference_lists_every_export(module_name):
    assert set(list_exports(module_name)) - set(NAMES) == set()


@pytest.mark.parametrize("name", NAMES + MEMBERS)
def test_docstring_is_valid(name):
    ignored = IGNORED_CHECKS | ({"EX01"} if name in MEMBERS else set())
    errors = validate(name, PublicValidator)["errors"]
    assert [error for error in errors if error[0] not in ignored] == []


@pytest.mark.parametrize("name", [name for name in NAMES + MEMBERS if get_signature_source(name)])
def test_signature_has_no_bare_any(name):
    annotations = get_signature_source(name).__annotations__
    # A union with Any is Any. Any as a type argument, such as NDArray[Any], is allowed.
    top_level = {key: re.sub(r"\[.*\]", "", str(value)) for key, value in annotations.items()}
    untyped = [key for key, text in top_level.items() if re.search(r"\bAny\b", text)]
    assert untyped == UNTYPED_PARAMETERS.get(name, [])


@pytest.mark.parametrize("name", [n for n in NAMES if inspect.isclass(pkgutil.resolve_name(n))])
def test_inspect_finds_no_unrelated_source(name):
    """A class that reports its package as its module must not keep its line number."""
    cls = pkgutil.resolve_name(name)
    if hasattr(inspect.getmodule(cls), "__path__"):
        with pytest.raises(OSError, match="source code not available|could not find class"):
            inspect.getsource(cls)
    else:
        assert f"class {cls.__name__}" in inspect.getsource(cls)
