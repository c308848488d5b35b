"""Every `qvr` block in the README and under docs/ loads, and every `python` block runs.

The Python blocks of one page run in order, share a namespace, and start in the repository's root.
Give any other language, such as `text`, to a block that should not run.
"""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from manual import examples

from quivers.dsl import loads
from quivers.dsl.expressions import FUNCTIONS
from quivers.results.export import import_arviz

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    if "import arviz" in text:
        import_arviz()  # Another worker may be doing so too.
    for block, code in examples(text):
        if block["language"] == "qvr":
            loads(code)
        else:
            exec(compile(code, str(page), "exec"), namespace)


def test_the_reference_lists_every_function():
    assert set(FUNCTIONS) <= set(re.findall(r"\w+", (ROOT / "docs/language.md").read_text("utf-8")))


@pytest.mark.parametrize("module", ["quivers", "quivers.dsl", "quivers.inference", "quivers.changepoint"])
def test_the_api_page_lists_every_public_name(module):
    assert set(import_module(module).__all__) <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert (tmp_path / "examples" / "source" / "coal.qvr").exists()


def test_the_readme_links_to_every_page_and_to_nothing_absent():
    links = {ROOT / link for link in re.findall(r"]\((?!https:)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))}
    assert all(link.exists() for link in links)
    assert set((ROOT / "docs").glob("*.md")) - links == {ROOT / "docs" / "README.md"}
