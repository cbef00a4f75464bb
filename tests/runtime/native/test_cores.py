"""The default number of threads, on made-up systems that are modelled on real machines."""

import functools
import os
import sys
from typing import NamedTuple

import pytest

from gorgon import Engine
from gorgon.runtime.backends.cpu import library
from tests.runtime.native.support import PROGRAMS, SOURCES, run
from tests.support.folders import write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

NO_LIMIT = 1000
CORTEX_A55 = 0x412FD050
CORTEX_A76 = 0x414FD0B0


class Cluster(NamedTuple):
    cores: int
    megahertz: int = 0
    capacity: int = 0
    smt: int = 1
    atom: bool = False
    midr: int = 0


def sysfs(*clusters):
    """Returns the files of such a machine, and its number of CPUs."""
    files = {}
    atoms = []
    first = 0
    for cluster in clusters:
        end = first + cluster.cores * cluster.smt
        for cpu in range(first, end):
            core = cpu - (cpu - first) % cluster.smt
            own = {
                "topology/thread_siblings_list": ",".join(map(str, range(core, core + cluster.smt))),
                "cpufreq/cpuinfo_max_freq": cluster.megahertz * 1000,
                "cpu_capacity": cluster.capacity,
                "regs/identification/midr_el1": cluster.midr and f"{cluster.midr:#018x}",
            }
            files |= {f"sys/devices/system/cpu/cpu{cpu}/{name}": f"{text}\n" for name, text in own.items() if text}
        if cluster.atom:
            atoms.append(f"{first}-{end - 1}" if end - first > 1 else str(first))
        first = end
    if atoms:
        files["sys/devices/cpu_atom/cpus"] = ",".join(atoms) + "\n"
    return files, first


I7_13700H = (Cluster(6, 5000, 1024, smt=2), Cluster(8, 3700, 1024, atom=True))
SNAPDRAGON_888 = (Cluster(4, 1805, 325), Cluster(3, 2419, 828), Cluster(1, 2842, 1024))
MACHINES = {
    "Core i7-13700H, 6P+8E": (I7_13700H, 6),
    "Core i9-13900K, 8P+16E": ([Cluster(6, 5500, smt=2), Cluster(2, 5800, smt=2), Cluster(16, 4300, atom=True)], 8),
    "Core Ultra 9 285K, 8P+16E": ([Cluster(8, 5700, 1024), Cluster(16, 4600, 768, atom=True)], 8),
    "Core i5-1235U, 2P+8E": ([Cluster(2, 4400, smt=2), Cluster(8, 3300, atom=True)], 10),
    "Core Ultra 7 155U, 2P+8E+2LP": (
        [Cluster(2, 4800, smt=2), Cluster(8, 3800, atom=True), *[Cluster(1, 2100, atom=True)] * 2],
        10,
    ),
    "6P+8E without frequencies": ([Cluster(6, smt=2), Cluster(8, atom=True)], 6),
    "N100, 4E": ([Cluster(4, 3400, atom=True)], 4),
    "Ryzen 9 7950X3D, preferred cores": ([Cluster(2, mhz, 1024, smt=2) for mhz in range(5050, 5800, 100)], 16),
    "Ryzen AI 9 HX 370, 4+8": ([Cluster(4, 5158, smt=2), Cluster(8, 3290, smt=2)], 12),
    "Core i5-7200U, two cores with SMT": ([Cluster(2, 3100, smt=2)], 4),
    "a cloud's two vCPUs": ([Cluster(1, smt=2)], 2),
    "Snapdragon 888, 1+3+4": (SNAPDRAGON_888, 4),
    "Snapdragon 8 Elite, 2+6": ([Cluster(6, 3533, 765), Cluster(2, 4320, 1024)], 8),
    "Tensor G1, 2+2+4": ([Cluster(4, 1803, 160), Cluster(2, 2253, 498), Cluster(2, 2802, 1024)], 4),
    "Helio G99, 2+6": ([Cluster(6, 2000, 380), Cluster(2, 2200, 1024)], 2),
    "RK3588 without capacities": (
        [Cluster(4, 1800, 1024, midr=CORTEX_A55), Cluster(4, 2400, 1024, midr=CORTEX_A76)],
        4,
    ),
    "eight little cores": ([Cluster(4, 1800, midr=CORTEX_A55), Cluster(4, 2300, midr=CORTEX_A55)], 8),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @functools.cache
    def built(*flags):
        folder = tmp_path_factory.mktemp("cores")
        run("cc", "-c", *flags, f"-I{PROGRAMS / 'systems'}", SOURCES / "platform" / "cores.c", cwd=folder)
        run("cc", f"-I{SOURCES}", PROGRAMS / "default_threads.c", "cores.o", "-o", "program", cwd=folder)
        return folder / "program"

    return built


@pytest.fixture
def on_linux(program, tmp_path):
    def threads(files, allowed, most=NO_LIMIT):
        return int(run(program('-DGORGON_SYSTEM_ROOT="."'), most, *allowed, cwd=write_files(tmp_path, files)))

    return threads


@pytest.mark.parametrize("name", MACHINES)
def test_linux_and_android(on_linux, name):
    clusters, expected = MACHINES[name]
    files, cpus = sysfs(*clusters)
    assert on_linux(files, range(cpus)) == expected


def test_only_the_allowed_cores_count(on_linux):
    laptop, cpus = sysfs(*I7_13700H)
    assert on_linux(laptop, range(12, cpus)) == 8
    assert on_linux(laptop, range(0, 12, 2)) == 6
    assert on_linux(laptop, range(8, cpus)) == 10
    assert on_linux(laptop, range(cpus), most=3) == 3


def test_a_phone_s_app_in_the_background_gets_the_little_cores(on_linux):
    assert on_linux(sysfs(*SNAPDRAGON_888)[0], range(3)) == 3


def test_siblings_may_be_numbered_after_all_cores(on_linux):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert on_linux({name.format(cpu): f"{cpu % 8},{cpu % 8 + 8}\n" for cpu in range(16)}, range(16)) == 8


def test_files_that_are_missing_or_say_nothing_leave_no_core_out(on_linux):
    assert on_linux({}, range(12)) == 12
    assert on_linux({}, [], most=5) == 5
    files, cpus = sysfs(*SNAPDRAGON_888)
    folder = "sys/devices/system/cpu/cpu7"
    files |= {f"{folder}/cpu_capacity": "", f"{folder}/cpufreq/cpuinfo_max_freq": "<unknown>\n"}
    assert on_linux(files, range(cpus)) == 8


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({"Performance": 4, "Efficiency": 4}, 4),
        ({"Performance": 2, "Efficiency": 4}, 2),
        ({"Performance": 12, "Efficiency": 4}, 12),
        ({"Super": 6, "Performance": 12}, 18),
        ({}, 8),
    ],
    ids=["M1", "A15", "M3 Max", "two fast levels", "an Intel Mac"],
)
def test_apple(program, levels, expected):
    keys = {"hw.physicalcpu": "8", "hw.logicalcpu": "16"}
    for level, (name, cores) in enumerate(levels.items()):
        keys["hw.nperflevels"] = str(len(levels))
        own = {"name": name, "physicalcpu": cores, "logicalcpu": cores}
        keys |= {f"hw.perflevel{level}.{key}": str(value) for key, value in own.items()}
    assert int(run(program("-D__APPLE__"), NO_LIMIT, env=keys)) == expected


@pytest.mark.parametrize(
    ("performance", "efficiency", "affinity", "expected"),
    [(6, 8, {}, 6), (2, 8, {}, 10), (8, 0, {}, 8), (6, 8, {"ALLOWED": str(0xF << 12)}, 4)],
)
def test_windows(program, performance, efficiency, affinity, expected):
    cores = [f"{int(efficiency > 0)}:{3 << 2 * core}" for core in range(performance)]
    cores += [f"0:{1 << 2 * performance + core}" for core in range(efficiency)]
    assert int(run(program("-D_WIN32"), NO_LIMIT, env={"CORES": " ".join(cores), **affinity})) == expected


def test_the_engine_asks_its_library_unless_it_is_given_threads(tiny_folder, monkeypatch):
    """A quota above the affinity leaves the choice to the library, which sees that only one CPU is allowed."""
    monkeypatch.setattr(library, "available_cores", lambda: NO_LIMIT)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        for given, expected in ((None, 1), (3, 3)):
            with Engine(tiny_folder, "f32", "off", threads=given) as engine:
                assert engine.threads == expected
    finally:
        os.sched_setaffinity(0, allowed)
