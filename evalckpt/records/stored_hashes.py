"""Hashes of stored values that need no decoding, so they are the same in every process.

`encoding.digest` hashes a live value. A reader that lacks the user's classes gets plain data back
from a run, and would compute another hash than the writer did.
"""

from typing import Any

import msgspec

from evalckpt.records.decoding import ReadBlob, parsed
from evalckpt.records.encoding import TAG, digest_tree

_UNORDERED = ("set", "frozenset", "dict")
_FIELD_DIGITS = 12


def _canonical(tree: Any) -> Any:
    """Drop what may differ between two stored forms of one value."""
    if type(tree) is list:
        return list(map(_canonical, tree))
    if type(tree) is not dict:
        return tree
    if TAG not in tree or "v" not in tree:
        return {name: _canonical(member) for name, member in tree.items()}
    content = _canonical(tree["v"])
    if tree[TAG] in _UNORDERED and type(content) is list:
        content.sort(key=digest_tree)
    return {TAG: tree[TAG], "v": content}


def _tree(json: bytes | msgspec.Raw, read_blob: ReadBlob) -> Any:
    tree = parsed(bytes(json))
    if type(tree) is dict and tree.get(TAG) == "json":
        tree = parsed(read_blob(tree["blob"]))
    return _canonical(tree)


def stored_hash(values: list[msgspec.Raw], read_blob: ReadBlob) -> str:
    """Return one hash of some stored values."""
    return digest_tree([_tree(json, read_blob) for json in values])


def field_hashes(json: msgspec.Raw, read_blob: ReadBlob) -> frozenset[str]:
    """Return a hash of the name and value of each field. A value with no fields counts as one."""
    tree = _tree(json, read_blob)
    fields = tree.get("v") if type(tree) is dict and TAG in tree else tree
    pairs = fields.items() if type(fields) is dict and fields else [("", tree)]
    return frozenset(digest_tree(list(pair))[:_FIELD_DIGITS] for pair in pairs)
