"""System programs that some tests need."""

import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def needs(program, package):
    reason = f"{program} is not installed (Debian package: {package})"
    return pytest.mark.skipif(shutil.which(program) is None, reason=reason)


def run(*command, **options):
    options = {"cwd": CHECKOUT, "timeout": 300} | options
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeeds(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
