"""The public surface as text: the Rust library, the Python package and the command."""

import html
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output_of(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def rust_library():
    """Read from rustdoc's pages: cargo-public-api reads its JSON, which needs nightly Rust."""
    output_of("cargo", "doc", "--no-deps", "--package", "demitasse")
    metadata = json.loads(output_of("cargo", "metadata", "--no-deps", "--format-version", "1"))
    pages = Path(metadata["target_directory"], "doc/demitasse")
    index = (pages / "all.html").read_text(encoding="utf-8")
    items = re.findall(r'href="((?:\w+/)*)(\w+)\.(\w+)\.html"', index)
    for folder, kind, name in sorted(items, key=lambda item: (item[0], item[2])):
        page = (pages / f"{folder}{kind}.{name}.html").read_text(encoding="utf-8")
        declaration, *members = _rust_item(page)
        yield re.sub(rf"\b{name}\b", folder.replace("/", "::") + name, declaration, count=1)
        yield from (f"    {member}" for member in members)


def _rust_item(page):
    """The declaration, then any variants, methods and implementations."""
    [declaration] = _code(page, "pre", "rust item-decl")[:1]
    sections = dict(re.findall(r'<h2 id="([\w-]+)"(.*?)(?=<h2 id=|\Z)', page, re.DOTALL))

    def headers(section, level):
        return _code(sections.get(section, ""), level, "code-header")

    variants = []
    if " enum " in declaration:
        declaration, _, body = declaration.partition(" {")
        variants = re.findall(r"(?:#\[\w+\] ?)?\w+(?:\(.*?\)| \{.*?\})?", body)
    traits = headers("trait-implementations", "h3") + headers("foreign-impls", "h3")
    traits += headers("synthetic-implementations", "h3")
    # Which of the compiler's other marker traits are listed depends on its version.
    unstable = r"\b(Freeze|Structural\w+|\w*Unpin|\w*UnwindSafe) for "
    traits = [each for each in traits if not re.search(unstable, each)]
    return [declaration, *variants, *sorted(headers("implementations", "h4")), *sorted(traits)]


def _code(page, tag, css_class):
    """The text of each such element, on one line, however rustdoc has laid it out."""
    rules = [
        (r"Show \d+ \w+", ""),
        (r"/\* private fields \*/", ".."),
        (r"\s+", " "),
        (r"\]pub", "] pub"),
        (r"<'_>| ⓘ|,$", ""),
        (r"\( ", "("),
        (r",? \)", ")"),
        (r", \}", " }"),
    ]
    lines = []
    for markup in re.findall(rf'<{tag} class="{css_class}">(.*?)</{tag}>', page, re.DOTALL):
        line = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
        for pattern, replacement in rules:
            line = re.sub(pattern, replacement, line)
        lines.append(line.strip())
    return lines


def python_items(name="demitasse"):
    """Each public module, class, function and property, with its full name."""
    module = importlib.import_module(name)
    yield name, module
    for member in sorted(module.__all__):
        item = getattr(module, member)
        if not inspect.ismodule(item):
            yield f"{name}.{member}", item
        if inspect.isclass(item):
            own = [base for base in item.__mro__ if base.__module__.startswith("demitasse")]
            for attribute in sorted({attribute for base in own for attribute in vars(base)}):
                if not attribute.startswith("_") or attribute == "__call__":
                    yield f"{name}.{member}.{attribute}", getattr(item, attribute)
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from python_items(f"{name}.{child.name}")


def python_package():
    for name, item in python_items():
        if inspect.ismodule(item):
            yield f"module {name}"
        elif inspect.isclass(item):
            base = next(each for each in item.__mro__ if "demitasse" not in each.__module__)
            can_be_made = item.__text_signature__ or "__init__" in vars(item)
            yield f"class {name}{_parameters(item) if can_be_made else ''}: {base.__name__}"
        else:
            yield name + (_parameters(item) if callable(item) else "")


def _parameters(function):
    """Annotations are left out, since versions of Python and of NumPy print them differently."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def command_line(program, *words):
    """Each command's usage and flags, from its help."""
    text = output_of(program, *words, "-h")
    yield re.search(r"^Usage: (.*)", text, re.MULTILINE)[1]
    flags = re.findall(r"^ +((?:-\w, )?--[\w-]+(?: <\S+)?)", text, re.MULTILINE)
    yield from (f"    {flag}" for flag in sorted(flags))
    commands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for command in sorted(set(re.findall(r"^  (\w\S*)", commands, re.MULTILINE)) - {"help"}):
        yield from command_line(program, *words, command)
