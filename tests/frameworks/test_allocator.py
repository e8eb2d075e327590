import pytest

from raysearch.frameworks.allocator import fragmentation
from raysearch.job.launch import Launch
from raysearch.job.presets import PRESETS
from tests.ascend_jobs import DENSE, job_of

NPU = PRESETS["ascend-910b"]


@pytest.mark.parametrize(
    ("hardware", "settings", "expected"),
    [
        (NPU, "", 0.05),
        (NPU, "expandable_segments:False", 0.05),
        (NPU, "expandable_segments:True", 0.025),
        (NPU, "base_addr_aligned_kb:16, expandable_segments:True", 0.025),
        (NPU.replace(fragmentation=0.1), "expandable_segments:True", 0.1),
        (PRESETS["a100"], "expandable_segments:True", 0.05),
    ],
)
def test_only_expandable_segments_earn_the_smaller_margin(tmp_path, hardware, settings, expected):
    variables = {"PYTORCH_NPU_ALLOC_CONF": settings}
    launch = Launch(entry_point="pretrain_gpt.py", args=(), directory=tmp_path, variables=variables)
    assert fragmentation(hardware, launch) == expected


def test_a_job_has_its_scripts_margin(tmp_path):
    assert job_of(tmp_path, DENSE).hardware.fragmentation == 0.025
