"""Reads the page's files, and joins the modules in `script/` into one script."""

import re
from importlib.resources import files

_IMPORT = re.compile(r'^import [^;]*"\./(\w+)\.js";\n', re.MULTILINE)


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def script(source: str) -> str:
    """The module `source`, "embedded" or "served", preceded by all that it imports.

    A page that makes no requests cannot import. The modules share one scope once they are joined,
    so their top-level names must differ.
    """
    joined: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in joined:
            text = asset(f"script/{name}.js")
            for imported in _IMPORT.findall(text):
                add(imported)
            joined[name] = re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.MULTILINE)

    add(source)
    return "\n".join(joined.values())
