"""The manual's pages, taken apart. docs/contributing.md says what their comments mean."""

import re
from pathlib import Path
from typing import NamedTuple

from support import ROOT

_FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?( *)```(\w*)\n(.*?)^ *```$", re.M | re.S)
_TABLE = re.compile(r"^(\|.*\|)\n\|[ |-]+\n((?:\|.*\|\n)+)", re.M)


class Block(NamedTuple):
    language: str
    comment: str
    code: str
    line: int


class Page(NamedTuple):
    path: Path
    text: str

    @classmethod
    def at(cls, name):
        return cls(ROOT / name, (ROOT / name).read_text())

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    @property
    def blocks(self):
        return [
            Block(
                language=fence[3],
                comment=fence[1] or "",
                code=re.sub(rf"(?m)^{fence[2]}", "", fence[4]),
                line=self.text.count("\n", 0, fence.start(4)) + 1,
            )
            for fence in _FENCE.finditer(self.text)
        ]

    @property
    def prose(self):
        return _FENCE.sub("", self.text)

    def section(self, title):
        """Up to the next heading of any level, and empty if there is none of that title."""
        found = re.search(rf"(?ms)^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", self.prose)
        return Page(self.path, found[1] if found else "")

    def rows(self, first):
        """Of the tables whose first column is called so, each as column -> cell."""
        return [
            dict(zip(columns, _cells(line), strict=True))
            for header, body in _TABLE.findall(self.prose)
            if (columns := _cells(header))[0] == first
            for line in body.splitlines()
        ]


def _cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def spans(text):
    """What is set as code within lines."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def by_architecture(row):
    """A support table's row as architecture -> word."""
    cells = [(arch, cell) for column, cell in row.items() for arch in re.findall(r"sm_\d+", column)]
    assert len(dict(cells)) == len(cells), "an architecture is in two columns"
    return dict(cells)


def backend_support():
    """(backend, operation) -> architecture -> the word in docs/support.md."""
    rows = Page.at("docs/support.md").rows("backend")
    return {(*spans(r["backend"]), *spans(r["operation"])): by_architecture(r) for r in rows}


def quotes(quote, text):
    """Whether the text has it, with anything for each `...`."""
    return bool(re.search(".*".join(map(re.escape, quote.split("..."))), text, re.S))


PAGES = [
    Page.at(path)
    for pattern in ("*.md", "docs/**/*.md", "plugins/*/README.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
