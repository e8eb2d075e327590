import pytest

from raysearch.cluster.meter import Meter
from raysearch.job.budget import Budget
from tests.users import JOB


@pytest.mark.parametrize(
    ("text", "seconds", "device_hours"),
    [
        ("90s", 90, None),
        ("1h30m", 5400, None),
        ("1,5 Hours", 5400, None),
        ("8dh", None, 8),
        ("2 GPU-hours", None, 2),
    ],
)
def test_a_budget_is_a_time_or_device_hours(text, seconds, device_hours):
    assert Budget.model_validate(text) == Budget(seconds=seconds, device_hours=device_hours)


@pytest.mark.parametrize("text", ["30", "soon", "-5m", "0s"])
def test_a_budget_without_a_unit_or_a_size_is_refused(cli, text):
    status, _, err = cli("run", JOB, f"--budget={text}")
    assert status == 2 and "budget" in err


def test_device_hours_are_shared_among_the_devices():
    meter = Meter(Budget(device_hours=2))
    assert meter.left_s(16) == pytest.approx(450, abs=2) and Meter().left_s(16) == float("inf")
