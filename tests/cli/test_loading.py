import sys
from importlib.metadata import version

import pytest


def test_version(cli):
    assert cli("--version").stdout == f"duly {version('duly')}\n"


@pytest.mark.cold_start
def test_python_m_duly_is_the_same_command(cli):
    assert cli.start("-m", "duly", "list", "--nonsense", program=sys.executable).exit_code() == 2


def test_store_flag_beats_the_app_which_beats_the_environment(cli):
    stores = {"DULY_STORE": "sqlite:///env.db", "SHOP_STORE": "sqlite:///app.db"}
    cli("migrate", "--store", "sqlite:///flag.db", **stores)
    assert {path.name for path in cli.folder.glob("*.db")} == {"flag.db"}
    cli("migrate", **stores)
    assert {path.name for path in cli.folder.glob("*.db")} == {"flag.db", "app.db"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "needs an app"),
        ("shop", "module:attribute"),
        ("shoq:app", "there is no module shoq"),
        ("shoq.py:app", "there is no file"),
        ("shop:ap", "did you mean shop:app?"),
        ("shop:echo", "not a duly.App"),
    ],
)
def test_a_wrong_app_is_explained(cli, spec, message):
    assert message in cli.refuses("build", code=2, DULY_APP=spec)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("app.operation('echo')(twin)", "echo"),
        ("import absent", "No module named 'absent'"),
    ],
)
def test_a_mistake_at_import_names_its_line(cli, line, message):
    (cli.folder / "bad.py").write_text(
        f"from shop import *\ndef twin(value: Note) -> None: ...\n{line}\n"
    )
    error = cli.refuses("worker", "bad:app", code=2)
    assert message in error.splitlines()[0]
    assert "bad.py:3" in error


def test_a_file_named_like_another_module_is_refused(cli):
    (cli.folder / "shop.py").rename(cli.folder / "json.py")
    assert "rename it" in cli.refuses("worker", "json.py:app", code=2)


@pytest.mark.parametrize("package", ["", "inner."])
def test_included_modules_get_the_app_of_a_file(cli, package):
    folder = cli.folder / "deep" / "inner"
    folder.mkdir(parents=True)
    if package:
        (folder / "__init__.py").touch()
    (folder / "main.py").write_text(f"import duly\napp = duly.App(include=['{package}jobs'])\n")
    (folder / "jobs.py").write_text(
        f"from {package}main import app\nfrom shop import Note\n"
        "@app.operation('job')\ndef job(value: Note) -> None: ...\n"
    )
    assert cli.json("run", "job", "--app", "deep/inner/main.py:app")["state"] == "completed"
