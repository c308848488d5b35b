"""Hooks for MkDocs. In the repository a page links to a program's real place; the site has a copy of it."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files: Any, config: Any) -> Any:
    """`docs/examples/source` links to the programs, except in a checkout on Windows that has no symbolic links."""
    for path in (ROOT / "examples" / "source").rglob("*.qvr"):
        if not files.get_file_from_path(name := path.relative_to(ROOT).as_posix()):
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../../examples/source/", "](../examples/source/")
