"""Duly works outside the checkout, installed as users install it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from duly.model.errors import install_line
from tests.support.manual import blocks, shell
from tests.support.postgres import free_port

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
NOT_COMPILED = shutil.ignore_patterns("__pycache__")
# The projects in examples/, each with what it installs, and the arguments to Python that run its tests.
PROJECTS = {
    "django_shop": (["django", "psycopg[binary]"], ["manage.py", "test"]),
    "fastapi_shop": (["-r", "requirements.txt"], ["-m", "pytest"]),
}


def a_users_environment():
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_", "DJANGO_")
    return {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}


def run(*command, cwd, **settings):
    env = a_users_environment() | settings
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(UV, "build", "--wheel", "--python", sys.executable, cwd=source)
    [built] = source.glob("dist/duly-*.whl")
    return built


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def data_files(package):
    files = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package) for path in files if path.suffix not in (".py", ".pyc")}


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_tutorial_and_the_example_projects_work_from_a_fresh_environment(
    tmp_path, postgres_server
):
    """uv installs the wheel and its dependencies, and pip then installs the same from a git URL."""
    home, source = tmp_path / "home", tmp_path / "source"
    home.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=home)
    pinned = ["-c", ROOT / "requirements/constraints.txt"]
    uv = [UV, "pip", "install", "--python", home / "venv/bin/python", *pinned]
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-compile"]

    with snapshot(source):
        built = shutil.copy(wheel(source), home)
    run(*uv, built, "pytest", cwd=home)
    check_installed(home)
    follow_the_tutorial(home / "tutorial", home / "venv/bin")

    for name, (needs, command) in PROJECTS.items():
        project = shutil.copytree(ROOT / "examples" / name, home / name, ignore=NOT_COMPILED)
        run(*uv, f"{built}[postgres]", *needs, cwd=project)
        with psycopg.connect(postgres_server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        database = f"{postgres_server.url.rpartition('/')[0]}/{name}"
        run(home / "venv/bin/python", *command, cwd=project, DATABASE_URL=database)

    from_wheel = installed_files(home)
    with snapshot(source):
        run(*pip, "--force-reinstall", "--no-deps", *pinned, git_url(source), cwd=home)
    assert installed_files(home) == from_wheel
    shutil.copy(ROOT / "examples/invoices.py", home)
    ask = ["quote.ask", "--app", "invoices.py:app", "--value", '{"customer": "acme", "seats": 3}']
    assert "3600" in run("venv/bin/duly", "run", *ask, cwd=home)
    assert "quote.ask" in run("venv/bin/duly", "list", "--state", "completed", "--json", cwd=home)


@contextmanager
def snapshot(source):
    """A copy of what is packaged, which is gone before the installed Duly runs."""
    shutil.copytree(ROOT / "src", source / "src", ignore=NOT_COMPILED)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    yield
    shutil.rmtree(source)


def installed_files(home):
    """Both packages, and what the installer was told of their dependencies and commands."""
    [site] = home.glob("venv/lib/*/site-packages")
    patterns = "duly/**/*", "pytest_duly/**/*", "duly-*/METADATA", "duly-*/entry_points.txt"
    files = (path for pattern in patterns for path in site.glob(pattern) if path.is_file())
    return {path: path.read_bytes() for path in files if path.suffix != ".pyc"}


def check_installed(home):
    [installed] = home.glob("venv/lib/*/site-packages/duly")
    assert Path("py.typed") in data_files(installed) == data_files(ROOT / "src/duly")
    run("venv/bin/python", "-c", "import duly.testing, duly.web", cwd=home)


def follow_the_tutorial(folder, tools):
    page = "tutorial/first-steps.md"
    folder.mkdir()
    (folder / "billing.py").write_text("\n".join(blocks(page, "python")))
    steps = "".join(blocks(page, "sh")).replace("8000", str(free_port()))
    output = shell(steps, folder, a_users_environment(), tools)
    story = (
        r'accepted.*accepted.*completed.*(\{"number":"[\w-]+"\}).*(?i:idempotency-replayed: true).*\1'
        r'.*"state":"dead_lettered","attempts":3.*\*4242.*ConnectionError: the bank'
        r'.*"state":"completed".*1 passed'
        r'.*"outcome":"paid 500 cents"'
    )
    assert re.search(story, output, re.DOTALL), output
    [number] = set(re.findall(r"printing (\S+)", (folder / "worker.log").read_text()))
    assert f"printing {number}" in output  # by the next worker, for the same invoice


@pytest.mark.parametrize("extra", ["postgres", "redis", "kafka", "grpc", "xlsx"])
def test_the_advice_for_a_missing_extra_installs_its_packages(extra):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pip, verb, *packages = shlex.split(install_line(extra))
    assert (pip, verb) == ("pip", "install")
    assert sorted(packages) == sorted(declared["optional-dependencies"][extra])


def test_no_page_or_message_would_fetch_duly_from_an_index():
    by_name = re.compile(r"""(install|add)\s+["']?duly\b(?!\.)|["'`]duly\[""")
    files = [ROOT / "README.md"]
    for folder, pattern in (
        ("docs", "*.md"),
        ("examples", "*.md"),
        ("src", "*.py"),
        ("deploy", "*.*"),
    ):
        files += (ROOT / folder).rglob(pattern)
    assert [path for path in files if by_name.search(path.read_text())] == []
