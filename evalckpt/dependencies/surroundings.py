"""Hashes what may have gone into a library's object: the project's files, its command line and
its environment variables.

Nothing here says that a task has changed. It says only that something was edited, and so that the
task is worth checking against the record. A start with nothing edited must get the same hashes, so
a file counts only if the project seems to read it.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from evalckpt.dependencies import file_hashes, operational
from evalckpt.dependencies.project import Project, namespace_of
from evalckpt.records.encoding import digest

COMMAND_LINE = "the command line"
_OUTSIDE = "the module "  # begins the name of a module outside the project's folder
_SETTINGS_FILE = re.compile(
    r".*\.(ya?ml|toml|ini|cfg|conf|json|txt|md|j2|jinja2?|tmpl|template|prompty?|xml)",
    re.IGNORECASE,
)
# The words by which a line of code, or a flag, shows what a file that it names is for.
_WRITING = re.compile(r"""["'][wax][bt+]?["']|\bwrite|dump\(|\bsave|\bexport|\.to_[a-z]""")
_READING = re.compile("open|read|load|prompt|config|template", re.IGNORECASE)
_FOR_OUTPUT = re.compile(r"\bout|_out|result|report|summary|\blogs?\b", re.IGNORECASE)
_WORD = re.compile(r"[\w.-]+")
_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)["']""")
_MODEL_VARIABLE = re.compile(r"(^|_)(MODEL|PROMPT|TEMPERATURE|DEPLOYMENT)(_NAME|_ID)?$")
_MOST_FILES, _MOST_BYTES, _MOST_LEVELS = 2000, 1 << 20, 3


def surroundings(project: Project) -> dict[str, str]:
    """Return a hash for each file, variable and so on, by the name that messages give it."""
    code, arguments = _code(project), _arguments(project)
    found = {name: text for name, text in code.items() if name}
    for path in _named_files(project, code, arguments):
        found[project.name_of(path)] = _text_of(path)
    found |= _last_assignments(_notebook_cells())
    found[COMMAND_LINE] = repr([_portable(project, argument) for argument in arguments])
    variables = _variables_in(code)
    found |= {f"${name}": value for name, value in _values_of(project, variables)}
    # These are hashed together, so that setting or unsetting one is an edit too.
    unnamed = set(filter(_MODEL_VARIABLE.search, os.environ)) - variables
    found["a variable that names a model or a prompt"] = repr(list(_values_of(project, unnamed)))
    return {name: digest(text)[:10] for name, text in sorted(found.items())}


def project_texts(project: Project) -> list[str]:
    """Return the project's code, the files and variables that it names, and its arguments."""
    code, arguments = _code(project), _arguments(project)
    given = [*arguments, *(value for _, value in _values_of(project, _variables_in(code)))]
    return [*code.values(), *map(_text_of, _named_files(project, code, arguments)), *given]


def _code(project: Project) -> dict[str, str]:
    """Return the source of each module by its name, and that of a notebook under ""."""
    modules = {name: _text_of(path) for name, path in _module_files(project)}
    return modules | {"": "\n".join(_notebook_cells())}


def _arguments(project: Project) -> list[str]:
    script = namespace_of(sys.modules.get("__main__"))
    is_script = bool(script.get("__file__")) and project.has_namespace(script)
    return sys.argv[1:] if is_script else []  # A notebook's kernel has random ones.


def _variables_in(code: dict[str, str]) -> set[str]:
    return {name for text in code.values() for name in _VARIABLE.findall(text)}


def _values_of(project: Project, variables: set[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(variables):
        if not operational.why_variable_is_operational(name):
            yield name, _portable(project, os.environ.get(name, ""))


def _portable(project: Project, text: str) -> str:
    """Spell an argument as it would be from any folder, and without a server's address."""
    flag, equals, value = text.rpartition("=") if text.startswith("-") else ("", "", text)
    is_path = os.path.isabs(value) or os.path.isfile(value)
    return (
        flag + equals + (project.name_of(value) if is_path else operational.without_location(value))
    )


def _module_files(project: Project) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each of the project's modules that has been imported."""
    for module_name, module in list(sys.modules.items()):
        namespace = namespace_of(module)
        path = namespace.get("__file__")
        if type(path) is str and path.endswith(".py") and project.has_namespace(namespace):
            name, fallback = project.spellings(os.path.abspath(path))
            yield f"{_OUTSIDE}{module_name}" if fallback else name, os.path.abspath(path)


def _text_of(path: str) -> str:
    signature = file_hashes.signature_of(path)
    is_cached = signature and file_hashes.can_be_trusted(signature)
    return (_read if is_cached else _read.__wrapped__)(path, signature)


@lru_cache(_MOST_FILES)
def _read(path: str, signature: str) -> str:
    with suppress(OSError), file_hashes.open_untracked(path) as file:
        return file.read(_MOST_BYTES).decode(errors="replace").replace("\r\n", "\n")
    return ""


def _is_for_writing(line: str) -> bool:
    return bool(_WRITING.search(line) or (_FOR_OUTPUT.search(line) and not _READING.search(line)))


@lru_cache(_MOST_FILES)
def _words_in(code: str) -> tuple[set[str], set[str], set[str]]:
    """Return the words on the lines that seem to read, on those that write, and in imports."""
    read, written, imported = set[str](), set[str](), set[str]()
    for line in code.splitlines():
        if "import " in line:
            imported.update(re.findall(r"\w+", line))
        else:
            (written if _is_for_writing(line) else read).update(_WORD.findall(line))
    return read, written, imported


def _named_files(project: Project, code: dict[str, str], arguments: list[str]) -> Iterator[str]:
    """Yield the files of settings and prompts, and the modules, that code or an argument names."""
    flags = "\n".join(map(" ".join, zip(["", *arguments], arguments, strict=False)))
    read, written, imported = set[str](), set[str](), set[str]()
    for name, text in (*code.items(), (COMMAND_LINE, flags)):
        reads, writes, imports = _words_in(text)
        read |= reads
        imported |= imports
        if not name.startswith(_OUTSIDE):  # An outside module rarely writes into the project.
            written |= writes
    given = [a.rpartition("=")[2] for a in arguments if os.path.isfile(a.rpartition("=")[2])]
    for path in (*islice(_files_under(project.folder), _MOST_FILES), *given):
        *_, folder, name = ["", *project.name_of(path).split("/")]
        if name.endswith(".py") and name[:-3] in imported:
            yield path
        elif _SETTINGS_FILE.fullmatch(name) and not file_hashes.looks_like_scratch(name):
            is_read = name in read or (folder in read and not name.endswith(".json"))
            if is_read and name not in written and folder not in written:
                yield path


def _files_under(top: str) -> Iterator[str]:
    """Yield the files near the top of a folder, without runs, environments and hidden folders."""
    level = [top]
    for _ in range(_MOST_LEVELS):
        folders, level = level[:100], []
        for folder in folders:
            with suppress(OSError), os.scandir(folder) as listing:
                entries = sorted(islice(listing, _MOST_FILES), key=lambda entry: entry.name)
                if folder != top and {"evalckpt.json", "pyvenv.cfg"} & {e.name for e in entries}:
                    continue
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        yield entry.path
                    elif not entry.name.startswith((".", "__", "node_modules")):
                        level.append(entry.path)


def _notebook_cells() -> list[str]:
    """Return IPython's history of the cells that have been run."""
    cells = namespace_of(sys.modules.get("__main__")).get("_ih")
    return [cell for cell in cells if type(cell) is str] if type(cells) is list else []


def _last_assignments(cells: list[str]) -> dict[str, str]:
    """Return the last statement that has set each name in a notebook, or has called `configure`."""
    found: dict[str, str] = {}
    for cell in cells:
        with suppress(SyntaxError, ValueError, RecursionError):
            for statement in ast.parse(cell).body:
                targets = getattr(statement, "targets", [getattr(statement, "target", None)])
                names = [ast.unparse(target) for target in targets if target]
                names += [statement.name] if hasattr(statement, "name") else []
                text = ast.unparse(statement)
                if isinstance(statement, ast.Expr) and "configure(" in text:
                    names.append(text.partition("(")[0])
                if "evaluate(" not in text:
                    found.update((f"{name} in the notebook", text) for name in names)
    return found
