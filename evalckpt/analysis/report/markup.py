"""Renders Markdown as HTML that can neither run nor load anything."""

import re
from functools import cache
from html import escape
from typing import Any

_LONGEST = 100_000  # A longer text is shown as it is.
_TAGS = {
    *"p br hr pre code em strong s blockquote ul ol li table thead tbody tr th td u".split(),
    *(f"h{level}" for level in range(1, 7)),
}
# Plain text must stay as it is, so a last line of "#### 18", or "2*3*4", does not match.
_LOOKS_LIKE_MARKDOWN = re.compile(
    r"```|^~~~|`[^`\n]+`|\*\*\w[^\n]{0,200}\*\*|(?<!\S)\*\w[^*\n]{0,200}\w\*(?!\w)|\]\(\S"
    r"|^\|? ?:?-{3,}:? ?\||^(#{2,6} .+\n|# .+\n(\n|[-*] ))\s*\S"
    r"|^([-*+]|\d+\.) .+\n+([-*+]|\d+\.) |^> \S",
    re.MULTILINE,
)


def _multiplication(state: Any, silent: bool) -> bool:
    """A parser rule that keeps the star in `a*b` from starting emphasis."""
    if not re.fullmatch(r"[\w)]\*[\w(]", state.src[max(state.pos - 1, 0) : state.pos + 2]):
        return False
    state.pending += "" if silent else "*"
    state.pos += 1
    return True


def _link_end(self: Any, tokens: Any, number: int, *_: Any) -> str:
    start = next(token for token in reversed(tokens[:number]) if token.type == "link_open")
    return "</u>" if start.markup == "autolink" else f"</u> ({escape(start.attrs['href'])})"


def _image(self: Any, tokens: Any, number: int, *_: Any) -> str:
    return escape(f"[image {tokens[number].content}: {tokens[number].attrs['src']}]")


@cache
def _parser_and_cleaner() -> tuple[Any, Any]:
    import nh3
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    # Backslashes and ampersands stay, as formulas need them.
    parser.enable(["table", "strikethrough"]).disable(["escape", "entity", "lheading", "reference"])
    parser.inline.ruler.before("emphasis", "multiplication", _multiplication)
    parser.add_render_rule("link_open", lambda *_: "<u>")
    parser.add_render_rule("link_close", _link_end)
    parser.add_render_rule("image", _image)
    return parser, nh3.Cleaner(tags=_TAGS, attributes={"*": set(), "ol": {"start"}})


def rendered(text: str) -> str | None:
    """The text as HTML, or None if it is not Markdown. Links and images become plain addresses."""
    if len(text) > _LONGEST or not _LOOKS_LIKE_MARKDOWN.search(text):
        return None
    parser, cleaner = _parser_and_cleaner()
    return str(cleaner.clean(parser.render(text)))
