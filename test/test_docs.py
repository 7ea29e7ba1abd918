"""Every example in the docs runs, and every link between pages leads somewhere."""

import re
import runpy
import textwrap
from urllib.parse import unquote

import pytest
from fresh_python import ROOT, marks_of, run_python
from models import located

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "bench/README.md"]
QUICK_PAGE = ROOT / "docs/check_accuracy.md"  # It needs neither transformers nor a compiler.
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script_of(text):
    """A page's Python blocks, each on its own lines, so that a traceback gives the page's line numbers."""
    script = ""
    for block in _BLOCK.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples():
    for page in PAGES:
        if script := script_of(page.read_text(encoding="utf-8")):
            downloads, marks = marks_of(script)
            marks += [] if page == QUICK_PAGE else [pytest.mark.slow]
            yield pytest.param(script, downloads, id=name_of(page), marks=marks)


@pytest.mark.parametrize("script, downloads", list(examples()))
def test_the_examples_of_a_page_run_in_order(script, downloads, tmp_path):
    for name in downloads:
        script = script.replace(f'"{name}"', repr(located(name)))
    run_python(script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")


def test_only_python_blocks_run_and_they_keep_their_line_numbers():
    text = "Text\n```sh\nls\n```\n```python\na = 1\n```\n- A list\n  ```python\n  b = a\n  ```\n"
    assert script_of(text) == "\n" * 5 + "a = 1\n" + "\n" * 3 + "b = a\n"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {link}"
        if anchor and target.suffix == ".md":
            assert anchor in anchors_of(target), f"{page.name} links to {link}"


def test_the_files_that_contributing_names_exist():
    paths = re.findall(r"`(?:python )?([\w.]+/[\w./]*)", prose_of(ROOT / "CONTRIBUTING.md"))
    places = [ROOT, ROOT / "f8sub", ROOT / "f8sub/kernels", ROOT / "f8sub/checkpoint"]
    assert paths and [path for path in paths if not any((place / path).exists() for place in places)] == []


def test_the_readme_links_to_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [name for name in map(name_of, PAGES) if f"]({name})" not in readme] == ["README.md"]


def test_every_benchmark_is_listed():
    listing = (ROOT / "bench/README.md").read_text(encoding="utf-8")
    assert not [script.name for script in ROOT.glob("bench/*.py") if not re.search(rf"[`/]{script.name}", listing)]


@pytest.mark.slow
def test_every_benchmark_imports(tmp_path):
    imports = [f"import {script.stem}" for script in ROOT.glob("bench/*.py")]
    run_python(f"import sys; sys.path.insert(0, {str(ROOT / 'bench')!r})", *imports, cwd=tmp_path)


def test_the_chart_shows_the_current_figures(capsys):
    runpy.run_path(str(ROOT / "bench/chart.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/reference/speed.svg").read_text(encoding="utf-8")
