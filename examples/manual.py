"""Run the manual's worked analyses, and write their output and figures into its pages.

A `text` block straight after a `python` block holds what that prints. A page's picture is the `figure` that its code
leaves. Name some pages, or by default all are done. Then check the numbers in their prose.
"""

import contextlib
import io
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from quivers.files import render

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs" / "tutorial.md", *sorted((ROOT / "docs" / "how-to").glob("*.md"))]
_BLOCK = r"^ *```(?P<language>qvr|python)\n(?P<code>.*?)^ *```(\n\n```text\n(?P<output>.*?)^```)?"


def examples(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each block of a page, and its code. Blank lines in front make errors give the page's own line numbers."""
    for block in re.finditer(_BLOCK, text, re.MULTILINE | re.DOTALL):
        yield block, "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])


def refresh(page: Path) -> None:
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    parts, done = [], 0
    for block, code in examples(text):
        if block["language"] == "python":
            with contextlib.chdir(ROOT), contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, str(page), "exec"), namespace)
            if block["output"] is not None:
                parts += text[done : block.start("output")], printed.getvalue().rstrip() + "\n"
                done = block.end("output")
    page.write_text("".join(parts) + text[done:], "utf-8", newline="\n")
    if "figure" in namespace:
        render(lambda: namespace["figure"], page.with_suffix(".png"))


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        refresh(page)
