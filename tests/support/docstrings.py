"""The public names, which are those that `docs/api/` lists, and what their docstrings must say."""

import ast
import doctest
import importlib
import inspect
import re
import textwrap
from typing import NamedTuple

import yaml

import support

PAGES = sorted((support.ROOT / "docs/api").glob("*.md"))
ENTRY = re.compile(r"^::: (\S+)\n((?:    .*\n)*)", re.MULTILINE)
SECTION = re.compile(r"^(\w+):\n((?:    .*\n|\n)+)", re.MULTILINE)


class Public(NamedTuple):
    path: str
    shown: str
    """The name by which users reach it, where a package of that name hides it from mkdocstrings."""
    is_called: bool = True
    """False for a class that only optiframe constructs, such as a report."""

    @property
    def needs_hosts(self):
        return self.path.startswith("optiframe_torch.hosts")

    @property
    def value(self):
        parts = self.path.split(".")
        found = importlib.import_module(parts[0])
        for end, name in enumerate(parts[1:], 2):
            # A function, such as `optiframe.compare`, may hide the package of its name.
            is_inside = end < len(parts) and not name[0].isupper()
            found = (
                importlib.import_module(".".join(parts[:end]))
                if is_inside
                else getattr(found, name)
            )
        return found

    @property
    def docstring(self):
        """Empty for a type alias, whose docstring exists only in the source."""
        return inspect.cleandoc(self.value.__doc__ or "") + "\n" if self.has_docstring else ""

    @property
    def has_docstring(self):
        value = self.value
        is_ours = getattr(getattr(value, "fget", value), "__module__", "").startswith("optiframe")
        return is_ours and (callable(value) or isinstance(value, property))

    def paths(self):
        """Its own, and those of the attributes that its docstring lists."""
        return [self.shown, *(f"{self.shown}.{name}" for name in self.items("Attributes"))]

    def section(self, title):
        return dict(SECTION.findall(self.docstring)).get(title, "")

    def items(self, title):
        return set(re.findall(r"^    \**([\w.]+)[^:\n]*:", self.section(title), re.MULTILINE))


def entries():
    for page in PAGES:
        for path, settings in ENTRY.findall(page.read_text()):
            yield path, (yaml.safe_load(settings) or {}).get("options", {})


def public():
    for path, options in entries():
        shown = options.get("heading", path)
        yield Public(path, shown, options.get("merge_init_into_class", True))
        yield from (Public(f"{path}.{x}", f"{shown}.{x}") for x in options.get("members", ()))


def gaps(name):
    """What the docstring leaves out, of the purpose, the arguments, the result and the errors."""
    if not name.has_docstring:
        return []
    if not name.docstring.strip():
        return ["a docstring"]
    value, found = name.value, []
    if inspect.isclass(value):
        fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
        told = name.items("Attributes") | name.items("Args")
        found += [f"the attribute {x}" for x in fields if x not in told and x[0] != "_"]
        if fields or not name.is_called:
            return found
        value = value.__init__
    function = inspect.unwrap(getattr(value, "__func__", value))
    if not inspect.isfunction(function):
        return found
    signature = inspect.signature(function)
    arguments = {x for x in signature.parameters if x not in ("self", "cls") and x[0] != "_"}
    is_open = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
    found += [f"the argument {x}" for x in sorted(arguments - name.items("Args"))]
    found += [f"no argument {x}" for x in sorted(name.items("Args") - arguments) if not is_open]
    has_result = signature.return_annotation not in (None, "None", signature.empty)
    if has_result and not (name.section("Returns") or name.section("Yields")):
        found.append("the result")
    return found + [f"the error {x}" for x in sorted(_raised(function) - name.items("Raises"))]


def _raised(function):
    """The errors that the function's own body raises by name."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = (node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise))
    names = {ast.unparse(call.func) for call in calls if isinstance(call, ast.Call)}
    return {name for name in names if name.endswith("Error") and name != "NotImplementedError"}


def run_example(name):
    """Each example starts without variables, so it works as it is pasted."""
    example = doctest.DocTestParser().get_doctest(name.docstring, {}, name.path, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with support.precision(32), support.registries():
        assert runner.run(example).failed == 0
