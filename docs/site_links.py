"""Hooks for MkDocs. In the repository a page links to a program's real place; the site has a copy of it."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files: Any, config: Any) -> Any:
    for path in (ROOT / "examples" / "source").rglob("*.qvr"):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../../examples/source/", "](../examples/source/")
