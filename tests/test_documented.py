"""Every public Python name has a docstring, and every flag is in the manual."""

import importlib
import inspect
import pkgutil
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python_items(name="demitasse"):
    """Each public module, class, function and property, with its full name."""
    module = importlib.import_module(name)
    yield name, module
    for member in module.__all__:
        item = getattr(module, member)
        if not inspect.ismodule(item):
            yield f"{name}.{member}", item
        if inspect.isclass(item):
            own = [base for base in item.__mro__ if base.__module__.startswith("demitasse")]
            for attribute in {attribute for base in own for attribute in vars(base)}:
                if not attribute.startswith("_") or attribute == "__call__":
                    yield f"{name}.{member}.{attribute}", getattr(item, attribute)
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from python_items(f"{name}.{child.name}")


def flags(program, *words):
    """The flags of a command and of its subcommands, from their help."""
    text = subprocess.check_output([program, *words, "-h"], encoding="utf-8")
    yield from re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    commands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for command in set(re.findall(r"^  (\w\S*)", commands, re.MULTILINE)) - {"help"}:
        yield from flags(program, *words, command)


def test_every_python_name_has_a_docstring():
    assert not [name for name, item in python_items() if not inspect.getdoc(item)]


def test_the_manual_has_every_flag(cli):
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    offered = set(flags(cli))
    assert "--input" in offered
    assert not offered - set(re.findall(r"--[\w-]+", page))
