import os

import pytest

from fullcount import InputError, Parallelism
from fullcount.engine import parallelism


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(parallelism, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(parallelism, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/box\n", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 16),
        ("3:cpu:/a\n", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_default_workers_respect_affinity_and_container_limits(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert Parallelism().worker_count == cores
    assert Parallelism(beam_args=["--direct_num_workers=0"]).worker_count == cores


def test_default_budget_is_half_the_containers_memory(cgroups):
    cgroups("0::/box\n", {"box/memory.max": "2000000000"})
    assert Parallelism().memory_bytes == 10**9


def test_a_component_overrides_only_what_it_sets():
    pipeline = Parallelism(workers=8, memory="4GB", mode="processes").to_beam_args()
    component = Parallelism(workers=3).within(pipeline)
    assert (component.worker_count, component.memory_bytes, component.worker_mode) == (
        3,
        4 * 10**9,
        "processes",
    )


def test_stock_beam_arguments_are_honoured():
    args = ["--direct_num_workers", "5", "--direct_running_mode=multi_processing"]
    stock = Parallelism().within([*args, "--runner=DirectRunner"])
    assert (stock.worker_count, stock.worker_mode, stock.is_local) == (5, "processes", True)
    assert not Parallelism(beam_args=["--runner=DaskRunner"]).is_local


@pytest.mark.parametrize(
    ("text", "size"), [("1GB", 10**9), ("1.5 GiB", 3 * 2**29), ("800m", 8 * 10**8), (2**30, 2**30)]
)
def test_memory_spellings(text, size):
    assert Parallelism(memory=text).memory_bytes == size


def test_every_bad_setting_is_listed():
    with pytest.raises(InputError, match=r"(?s)workers must.*memory must.*mode must"):
        Parallelism(workers=-1, memory="lots", mode="fibers")
