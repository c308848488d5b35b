"""A container's quota is read from control groups of either version, here from copies of their files."""

import math

import pytest

from quivers.errors import InferenceError
from quivers.ir import memory

GB = 10**9
V2 = {"memory.max": 4 * GB, "memory.current": 3 * GB, "memory.stat": f"anon 5\nactive_file 0\ninactive_file {GB}"}
V1 = {
    "memory.limit_in_bytes": 4 * GB,
    "memory.usage_in_bytes": 3 * GB,
    "memory.stat": f"inactive_file 7\ntotal_inactive_file {GB}",
}
CASES = {
    "version 2 in its own namespace": ("0::/", {"": V2}, 2 * GB),
    "a parent's quota": ("0::/pod/app", {"pod": V2, "pod/app": V2 | {"memory.max": "max"}}, 2 * GB),
    "the tighter of two": ("0::/pod/app", {"pod": V2, "pod/app": V2 | {"memory.max": 3 * GB}}, GB),
    "version 1 under the host's path": ("5:cpu:/x\n4:memory:/docker/1f\n0::/", {"memory": V1}, 2 * GB),
    "no quota": ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, math.inf),
    "no control groups": (None, {}, math.inf),
}


@pytest.mark.parametrize(("memberships", "groups", "left"), CASES.values(), ids=CASES)
def test_work_past_the_quota_is_refused(memberships, groups, left, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    if memberships:
        (tmp_path / "cgroup").write_text(memberships)
    for folder, files in groups.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    assert memory.quota_left() == left
    memory.check_memory(GB // 10, "this")
    if left < math.inf:
        with pytest.raises(InferenceError, match=f"2.4 GB more .* quota leaves {left / GB} GB"):
            memory.check_memory(3 * GB // 10, "this")
