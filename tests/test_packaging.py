"""What an installed copy can do, away from the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from parity.harness import registry

CHECKOUT = Path(__file__).parents[1]
SOURCES = ["parity", "models", "fixtures", "pyproject.toml", "README.md"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.nightly)])
def test_an_installed_copy_works_in_an_empty_folder(tmp_path, source):
    clone, home, empty = (tmp_path / name for name in ("clone", "environment", "empty"))
    clone.mkdir()
    empty.mkdir()
    for name in SOURCES:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(
            CHECKOUT / name, clone / name
        )
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=clone)
        (package,) = (clone / "dist").glob("*.whl")
    else:
        run("git", "init", cwd=clone)
        run("git", "add", ".", cwd=clone)
        run(
            "git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m.", cwd=clone
        )
        package = f"git+{clone.as_uri()}"
    venv.create(home)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package, cwd=empty)
    shutil.rmtree(clone)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    installed = {path.name for path in packages.iterdir() if "-info" not in path.name}
    assert installed == {"parity", "parity_fixtures", "parity_models"}

    # Borrow the frameworks. Paths named this way do not run the editable install's hook.
    (packages / "frameworks.pth").write_text("\n".join(site.getsitepackages()))
    assert str(packages) in run(python, "-c", "import parity; print(parity.__file__)", cwd=empty)
    assert "PASSED bert" in run(home / "bin" / "parity", "check", "bert", cwd=empty)
    suites = (python, "-m", "pytest", "--pyargs", "parity")
    listed = run(*suites, "--collect-only", cwd=empty)  # which imports every port
    assert all(f"[{name}]" in listed for name in registry.installed())
    assert " passed" in run(*suites, "--parity-port", "bert-classifier", cwd=empty)
    assert [path.name for path in empty.iterdir() if path.name[0] != "."] == ["reports"]
