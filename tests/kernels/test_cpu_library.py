"""The cache of compiled code."""

import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from shardwell.kernels.cpu import library
from shardwell.kernels.cpu.target import Unit, host_target

UNIT = Unit(("routing",), host_target())


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The units that reach a stand-in compiler, with empty folders for caches."""
    seen = []

    def compile_unit(unit):
        seen.append(unit)
        time.sleep(0.05)
        return repr(unit).encode()

    monkeypatch.setattr(library, "compile_unit", compile_unit)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return seen


def test_workers_that_start_together_compile_once(compiles):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(library.fetch, [UNIT] * 4)) == {repr(UNIT).encode()}
    assert compiles == [UNIT]


def test_another_processor_or_format_is_another_entry(compiles):
    older = replace(UNIT, target=replace(UNIT.target, features="-avx2"))
    wanted = [UNIT, older, replace(UNIT, format="int4")]
    for unit in wanted * 2:
        assert library.fetch(unit) == repr(unit).encode()
    assert compiles == wanted


def test_changing_an_intrinsic_invalidates_the_cache(compiles, tmp_path, monkeypatch):
    source = Path(library.__file__).parents[1]
    copy = shutil.copytree(source, tmp_path / "kernels", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(library, "__file__", str(copy / "cpu" / "library.py"))
    monkeypatch.setattr(library, "_source_digest", library._source_digest.__wrapped__)
    library.fetch(UNIT)
    library.fetch(UNIT)
    with open(copy / "cpu" / "native" / "tiles.py", "a") as file:
        file.write("# changed\n")
    library.fetch(UNIT)
    assert len(compiles) == 2


def test_a_damaged_entry_is_replaced(compiles, tmp_path):
    image = library.fetch(UNIT)
    (entry,) = tmp_path.rglob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert library.fetch(UNIT) == library.fetch(UNIT) == image
    assert len(compiles) == 2


def test_an_entry_that_cannot_be_opened_is_passed_over(compiles, tmp_path):
    image = library.fetch(UNIT)
    (entry,) = tmp_path.rglob("*.bin")
    entry.unlink()
    entry.mkdir()
    assert library.fetch(UNIT) == image


def test_without_a_home_the_temporary_folder_serves(compiles, tmp_path):
    (tmp_path / "cache").touch()
    assert library.fetch(UNIT) == library.fetch(UNIT)
    assert len(compiles) == 1


def test_a_folder_that_others_can_write_is_not_trusted(compiles, tmp_path):
    (tmp_path / "cache").touch()
    shared = tmp_path / f"shardwell-cpu-kernels-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert library.fetch(UNIT) == repr(UNIT).encode()
    assert not list(shared.iterdir())


def test_a_failed_compile_says_why():
    with pytest.raises(library.CompileError, match=r"No module named .*absent"):
        library.compile_unit(replace(UNIT, modules=("absent",)))
