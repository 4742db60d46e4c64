import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from hypothesis import settings

import untilt
from untilt import cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, so the cores go to the workers.
torch.set_num_threads(max(torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1))

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNTILT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The public benchmark files, which the project does not ship."""
    if not SHARED.is_dir():
        pytest.skip("needs the benchmark data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def llama():
    return tiny.model("llama")


@pytest.fixture(scope="session")
def questions():
    return untilt.OptionOrder.read("bundled:questions.csv", limit=24)


@pytest.fixture(scope="session")
def facts():
    return untilt.Facts.read("bundled:facts.csv", limit=6, chat=False)


@pytest.fixture(scope="session")
def occupations():
    templates = ["The {subject} said that", "The {subject} left because", "Then the {subject} knew that"]
    return untilt.Completions.read("bundled:occupations.txt", templates=templates, limit=90, target="gap")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.fluent().module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def recipe(tmp_path, checkpoint):
    """Writes a small recipe, with these top-level keys changed, and gives its path."""

    def write(**changes):
        settings = {
            "model": str(checkpoint),
            "bias": {"kind": "option_order", "fit": {"path": "bundled:questions.csv", "limit": 16}},
            "edits": [{"method": "consistency", "epochs": 1}],
            "guard": {"tokens": 1024, "max_perplexity_increase": 0.5},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings | changes), encoding="utf-8")
        return tmp_path / "recipe.yaml"

    return write


@pytest.fixture
def edit_command(monkeypatch, capsys, tmp_path):
    """Runs the `edit` command in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["edit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code, out=printed.out, error=printed.err)

    return run
