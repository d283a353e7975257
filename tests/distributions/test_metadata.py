"""What is written down twice says the same thing."""

import ast
import sys
from importlib import import_module

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.deployment import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDERS = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
PROJECTS = [tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in FOLDERS]
VERSIONS = {project["name"]: project["version"] for project in PROJECTS}

REQUIRED = {Requirement(line) for project in PROJECTS for line in project["dependencies"]}
OPTIONAL = {
    Requirement(line)
    for project in PROJECTS
    for lines in project.get("optional-dependencies", {}).values()
    for line in lines
}


def requirements(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return {Requirement(line) for line in lines if not line.startswith("#")}


def third_party(found):
    return {each for each in found if each.name not in VERSIONS}


def bound(requirement, operator):
    (version,) = (each.version for each in requirement.specifier if each.operator == operator)
    return requirement.name, Version(version)


def test_pants_is_given_the_ranges_that_the_distributions_declare():
    assert requirements("runtime.txt") == third_party(REQUIRED)


def test_the_oldest_set_is_the_lower_bound_of_every_range():
    pinned = {bound(each, "==") for each in requirements("oldest.txt")}
    assert pinned == {bound(each, ">=") for each in third_party(REQUIRED | OPTIONAL)}


def test_the_distributions_accept_each_others_versions():
    siblings = [each for each in REQUIRED | OPTIONAL if each.name in VERSIONS]
    assert siblings
    assert [each for each in siblings if VERSIONS[each.name] not in each.specifier] == []


def test_the_distributions_claim_the_same_pythons():
    claims = {
        (each["requires-python"], *(line for line in each["classifiers"] if "Python" in line))
        for each in PROJECTS
    }
    assert len(claims) == 1


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_distribution_has_the_repositorys_licence(folder):
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize("package", ["transport", "result-backend"])
def test_a_sibling_imports_from_common_only_what_common_declares(package):
    used = set()
    for path in (ROOT / "packages" / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and "celery_common" in (node.module or ""):
                used |= {(node.module, each.name) for each in node.names}
    used.remove(("kubemq_celery_common", "values"))  # A whole module, with its own list.
    assert {each for each in used if each[1] not in import_module(each[0]).__all__} == set()
