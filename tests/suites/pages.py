"""Reads the code blocks of the manual, so that tests run the commands that a reader would copy."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from brokers import TESTS

ROOT = TESTS.parent
HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]+)|^(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    # The heading above the block. A heading's later blocks in the same language add " 2", " 3" and so on.
    name: str
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line} ({self.name})"


def all_pages() -> list[str]:
    return ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def blocks(page: str) -> list[Block]:
    source, heading, found = (ROOT / page).read_text(), "", []
    counts = Counter[tuple[str, str]]()
    for match in HEADING_OR_BLOCK.finditer(source):
        if match["heading"]:
            heading = match["heading"]
            continue
        counts[key := (heading, match["language"])] += 1
        name = heading if counts[key] == 1 else f"{heading} {counts[key]}"
        line = source.count("\n", 0, match.start()) + 1
        found.append(Block(page, line, name, match["language"], textwrap.dedent(match["text"])))
    return found


def block(page: str, name: str, language: str = "sh") -> str:
    for one in blocks(page):
        if (one.name, one.language) == (name, language):
            return one.text
    raise LookupError(f"{page} has no {language} block called {name!r}")


def filled_in(text: str, values: dict[str, str]) -> str:
    """Replaces an example's addresses and placeholders."""
    for placeholder, value in values.items():
        text = text.replace(placeholder, value)
    return text
