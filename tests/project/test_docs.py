"""The README and the docs: their Python runs, and what they point to exists."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)
SHELLS = {"sh", "bash", "shell", "console"}
# A path into one of the project's folders, or a script anywhere. Other names are the reader's own files.
PROJECT_PATH = re.compile(
    r"(?<![\w./-])(?:\./)?"
    r"((?:\.ci|benchmarks|cuda_src|cupy_rnnt|docs|examples|scripts|tests)/[\w./*-]*|[\w-]+/[\w/-]+\.(?:py|sh)\b)"
)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def python_of(text):
    """Return a page's Python blocks as one script, with every line on its own line number."""
    lines = [""] * (text.count("\n") + 1)
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            first = text.count("\n", 0, block.start("code"))
            for number, line in enumerate(block["code"].splitlines(), first):
                lines[number] = line.removeprefix(block["indent"])
    return "\n".join(lines)


def anchors_of(text):
    headings = re.findall(r"^#+ +(.*?) *$", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", prose):
        if re.match(r"[a-z]+:", link):
            continue
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        is_section = anchor and target.suffix == ".md"
        if not target.exists() or (is_section and anchor not in anchors_of(target.read_text(encoding="utf-8"))):
            yield link


def missing_files(text):
    shell = "".join(block["code"] for block in FENCE.finditer(text) if block["language"] in SHELLS)
    return [name for name in PROJECT_PATH.findall(shell) if not any(ROOT.glob(name.rstrip("/.")))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page.read_text(encoding="utf-8")).strip()], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path):
    # A process of its own, so that a page's seeds, process groups and compiler settings reach no other test.
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(python_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, f"The line numbers are those of {page.name}.\n{result.stderr}"


@every_page
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@every_page
def test_shell_blocks_name_files_that_exist(page):
    assert missing_files(page.read_text(encoding="utf-8")) == []


def test_the_checks_see_faults(tmp_path):
    page = tmp_path / "page.md"
    text = (
        "# A `title`\n[a](#a-title) [b](#absent) [c](absent.md) [d](page.md) `x[0](y)`\n"
        "- item\n  ```python\n  x = 1\n  ```\n"
        "```sh\npython examples/quickstart.py mine.npz && .venv/bin/python examples/absent.py\n```\n"
    )
    page.write_text(text)
    assert list(broken_links(page)) == ["#absent", "absent.md"]
    assert missing_files(text) == ["examples/absent.py"]
    assert python_of(text).rstrip() == "\n\n\n\nx = 1"
