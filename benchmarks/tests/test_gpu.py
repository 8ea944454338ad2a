"""The GPU's sections run through, here on a CPU and at tiny sizes."""

import pytest

from benchmarks.sections import gpu

TINY = {"name": "hifigan", "size": "tiny", "batch_size": 1}


@pytest.mark.parametrize(
    ("section", "workload", "targets"),
    [
        (gpu.dcgan, gpu.DCGAN | {"size": 16, "width": 4}, ["at most 1.05", "at most 1.05", "at most 0.4"]),
        (gpu.watched, TINY, ["at most 1.05", "at most 1.1"]),
        (gpu.recipe, TINY, ["at least 1.7", "at least 2.5"]),
    ],
)
def test_each_target_gets_a_figure(section, workload, targets):
    judged = [figure for figure in section("cpu", workload, turns=2, steps=1).figures if figure.target]
    assert [figure.target for figure in judged] == targets
    assert all(float(figure.measured) > 0 for figure in judged)
