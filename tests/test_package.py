"""distckpt as users get it: installed away from the checkout, running the README's example."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import distckpt

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[1]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))
}
OPTIONAL = ["accelerate", "gcsfs", "s3fs", "torch_xla", "torchdata", "transformers"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, less what git ignores, as a repository of its own."""
    copy = tmp_path_factory.mktemp("source") / "distckpt"
    ignored = [line.strip("/") for line in (REPOSITORY / ".gitignore").read_text().split()]
    shutil.copytree(
        REPOSITORY, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", "shared", *ignored)
    )
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--no-verify", "-m", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from a source distribution, so that both are known to be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_package_its_type_marker_and_the_licence(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (licence,) = (name for name in names if name.endswith("/licenses/LICENSE"))
        assert b"MIT License" in archive.read(licence)
    modules = {path.relative_to(source).as_posix() for path in (source / "distckpt").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == modules | {"distckpt/py.typed"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_the_readme_example(origin, source, wheel, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    requirement = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    # torch and the rest are borrowed. The lender's own .pth files, and so its editable install, stay unread.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))

    example = re.search(r"```python\n(.*?)```", (source / "README.md").read_text(), re.DOTALL)[1]
    report = f"import sys, distckpt\nprint(distckpt.__file__, *(m for m in {OPTIONAL} if m in sys.modules))"
    work = tmp_path / "work"
    work.mkdir()
    (work / "example.py").write_text(f"{example}\n{report}\n")
    assert run(python, "example.py", cwd=work).splitlines()[-1] == str(packages / "distckpt" / "__init__.py")
    newest = max(work.rglob("manifest.json")).parent
    assert distckpt.read(newest)["model"]
