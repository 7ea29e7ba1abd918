"""The examples that commit 881695d's pages showed still run, whatever the pages show now."""

import pytest
from fresh_python import marks_of, run_python
from models import located
from released.uses import GOLDEN


def examples():
    for path in sorted(GOLDEN.glob("examples/*.py.txt")):
        script = path.read_text(encoding="utf-8")
        downloads, marks = marks_of(script)
        yield pytest.param(script, downloads, id=path.name.removesuffix(".py.txt"), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("script, downloads", list(examples()))
def test_the_examples_of_a_released_page_run_in_order(script, downloads, tmp_path):
    for name in downloads:
        script = script.replace(f'"{name}"', repr(located(name)))
    run_python(script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
