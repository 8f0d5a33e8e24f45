"""Every Python example in the docs runs, and every link between the pages leads somewhere."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
SCRIPTS = {
    page: "\n".join(blocks)
    for page, text in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
}


@pytest.fixture
def database_url(postgres_server):
    """An empty database, which goes with its server."""
    name = f"page_{secrets.token_hex(6)}"
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server.url.rpartition('/')[0]}/{name}"


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_of_a_page_run_as_one_script(page, tmp_path, request, monkeypatch):
    if "DATABASE_URL" in SCRIPTS[page]:
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("database_url"))
    if "REDIS_URL" in SCRIPTS[page]:
        monkeypatch.setenv("REDIS_URL", request.getfixturevalue("redis_backend").url)
    (tmp_path / "example.py").write_text(SCRIPTS[page])
    defines_tests = re.search(r"^(async )?def test_", SCRIPTS[page], re.MULTILINE)
    runner = ["-m", "pytest", "--asyncio-mode=auto"] if defines_tests else []
    done = subprocess.run(
        [sys.executable, *runner, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "chore" not in done.stderr


def test_links_lead_to_files_and_the_readme_lists_every_page():
    def links(page):
        targets = re.findall(r"\]\(([^)#:]+)[#)]", PAGES[page])
        return {((ROOT / page).parent / target).resolve() for target in targets}

    assert [(page, link) for page in PAGES for link in links(page) if not link.exists()] == []
    assert {path.resolve() for path in ROOT.glob("docs/**/*.md")} <= links("README.md")
