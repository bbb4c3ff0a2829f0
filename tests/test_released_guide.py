"The code of the guide of release 0.1.0 runs unchanged. It makes its own assertions."

import runpy

import pytest
from conftest import ROOT


@pytest.mark.parametrize("page", ["00_running", "02_own_policy", "03_own_data"])
def test_released_guide_runs_unchanged(page):
    runpy.run_path(str(ROOT / f"tests/data/guide-0.1.0/{page}.py"), run_name="__main__")
