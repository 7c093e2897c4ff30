"""What import-linter cannot see."""

import ast

import evalckpt
from evalckpt import errors
from tests.rigs.needs import ROOT

TREES = {
    str(file.relative_to(ROOT / "evalckpt")): ast.parse(file.read_text("utf-8"))
    for file in ROOT.glob("evalckpt/**/*.py")
}


def test_nothing_outside_the_store_reaches_through_to_its_index_or_journal():
    reached = [
        (name, node.lineno)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if not name.startswith("store/")
        and isinstance(node, ast.Attribute)
        and node.attr in ("index", "_index", "journal", "_journal")
        and ast.unparse(node.value).endswith(("rules", "recorder", "view"))
    ]
    assert reached == []


def test_every_module_says_what_it_is_for():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_one_file_knows_how_systems_differ():
    marks = ("sys.platform", "os.name", "os.uname", "os.getuid", "os.register_at_fork", "fcntl")
    nodes = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
    endings = {mark.rpartition(".")[2] for mark in marks}  # Unparsing every node is slow.
    named = [(name, n) for name, n in nodes if getattr(n, "attr", getattr(n, "id", "")) in endings]
    assert {name for name, node in named if ast.unparse(node) in marks} == {"fs/system.py"}


def test_every_error_is_exported():
    assert {name for name in vars(errors) if not name.startswith("_")} <= set(evalckpt.__all__)
