"""`tilegrad.profile`."""

import json

import tilegrad
from tilegrad import Tensor


def test_it_lists_each_launch_and_no_view(each_device, tmp_path):
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    with tilegrad.profile() as profile:
        total = (x.T[::-1] * x).sum()
    assert (total * 2).item() == 2 * (2 + 8 + 3 + 12)
    assert [launch.kernel for launch in profile.launches] == ["pointwise", "reduce"]
    assert all(launch.seconds > 0 for launch in profile.launches)
    assert "2 launches in" in str(profile)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["name"], event["cat"]) for event in events] == [
        ("pointwise", "mul"),
        ("reduce", "Sum"),
    ]
