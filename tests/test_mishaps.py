"""Damaged files, full disks, interruptions and runs that meet each other. Earlier results stay whole."""

import json
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.torch import save_file

import untilt
from untilt import caching
from untilt.biases import BIASES
from untilt.edits.origin import Origin
from untilt.methods import METHODS
from untilt.recipes.folder import fresh_run_folder
from untilt.settings import tag

ORIGIN = Origin("model", (1, 2), 1e-7, {"point": [0.5]})
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
TENSORS = arrays("float32", array_shapes(), elements=st.floats(-1e6, 1e6, width=32)).map(torch.from_numpy)
CHANGES = st.one_of(
    st.builds(untilt.Affine, st.text(), TENSORS, TENSORS),
    st.builds(untilt.Steer, st.text(), TENSORS, st.booleans()),
    st.builds(untilt.WeightDelta, st.text(), TENSORS, TENSORS),
    st.builds(untilt.LowRank, st.text(), TENSORS, TENSORS, TENSORS),
)


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [place for key, part in inner for place in places(part, (*path, key))]


def with_one_value_changed(document, data):
    changed = holder = json.loads(json.dumps(document))
    *path, last = data.draw(st.sampled_from(places(document)))
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(ANYTHING)
    return changed


@contextmanager
def scratch(name):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


@given(st.lists(CHANGES, max_size=4), st.text())
def test_any_edit_is_stored_exactly(changes, summary):
    with scratch("edit") as path:
        untilt.Edit(tuple(changes), ORIGIN, ({"summary": summary},)).save(path)
        loaded = untilt.Edit.load(path)
    assert loaded.steps == ({"summary": summary},)
    for ours, theirs in zip(changes, loaded.changes, strict=True):
        assert (type(ours), ours.point) == (type(theirs), theirs.point)
        assert all(torch.equal(tensor, theirs.tensors()[name]) for name, tensor in ours.tensors().items())


@settings(max_examples=200)
@given(st.data())
def test_an_edit_with_any_damage_to_its_header_is_refused_or_is_usable(data):
    header = {
        "format_version": 1,
        "origin": vars(ORIGIN) | {"shape": [1, 2]},
        "changes": [{"kind": "steer", "point": "blocks.0.attn.hook_z", "keep_norm": True}],
        "steps": [{"summary": "Steered."}],
    }
    with scratch("edit.safetensors") as file, suppress(untilt.InputError):
        save_file({"0.shift": torch.ones(2)}, file, {"untilt": json.dumps(with_one_value_changed(header, data))})
        edit = untilt.Edit.load(file)
        assert repr(2 * edit + edit).startswith("Edit(")
        assert all(isinstance(change.point, str) for change in edit.changes)


@settings(max_examples=300)
@given(st.sampled_from(METHODS), st.data())
def test_a_recipe_with_any_value_changed_is_refused_or_survives_being_saved(method, data):
    kind, step = next(bias for bias in BIASES if method.accepts(bias)).kind(), {"method": tag(method, "method")}
    step |= {"path": "edit"} if "path" in method.model_fields else {}
    whole = untilt.Recipe.parse({"model": "a/b", "bias": {"kind": kind, "fit": "fit.csv"}, "edits": [step]})
    with scratch("recipe.yaml") as file:
        file.write_text(yaml.safe_dump(with_one_value_changed(whole.model_dump(mode="json"), data)), encoding="utf-8")
        try:
            recipe = untilt.Recipe.read(file)
        except untilt.InputError as error:
            assert str(error).startswith("recipe.yaml")
        else:
            file.write_text(recipe.to_yaml(), encoding="utf-8")
            assert untilt.Recipe.read(file) == recipe


@given(st.text(), st.lists(st.text(alphabet="=.0edits{[:'", max_size=12), max_size=1))
def test_any_text_that_is_no_recipe_gets_a_message(text, overrides):
    with scratch("recipe.yaml") as file, pytest.raises(untilt.InputError):
        file.write_text(f"edits: [rome]\n{text}", encoding="utf-8")
        untilt.Recipe.read(file, overrides)


def test_a_huge_file_given_as_a_recipe_is_refused_unread(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as sparse:
        sparse.truncate(2**36)
    with pytest.raises(untilt.InputError, match="more than 100,000 characters"):
        untilt.Recipe.read(tmp_path / "weights.bin")


@contextmanager
def full_disk():
    """The system itself refuses to write past the first kilobyte of any file."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_full_disk_gets_a_message_and_leaves_earlier_results_whole(edit_command, recipe, tmp_path):
    assert edit_command("apply", recipe(), "--out", "run").code == 0
    edit, earlier = untilt.Edit.load("run"), contents(tmp_path)
    with full_disk():
        failed = [
            edit_command("apply", "recipe.yaml", "--out", "run", "--force"),
            edit_command("export", "run", "--to", "out"),
        ]
        with pytest.raises(OSError, match="too large"):
            (0.5 * edit).save("run", overwrite=True)
    assert all(one.code == 1 and "too large" in one.error for one in failed)
    assert contents(tmp_path) == earlier


def test_ctrl_c_while_fitting_leaves_earlier_results_and_the_users_model_whole(
    edit_command, recipe, tmp_path, llama, questions, monkeypatch
):
    assert edit_command("measure", recipe(), "--out", "run").code == 0
    earlier, unedited = contents(tmp_path), questions.table(llama)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: signal.raise_signal(signal.SIGINT))
    assert edit_command("apply", "recipe.yaml", "--out", "run", "--force").code == 130
    assert edit_command("apply", "recipe.yaml").code == 130
    assert contents(tmp_path) == earlier and not any((tmp_path / "runs").iterdir())
    with pytest.raises(KeyboardInterrupt):
        untilt.Consistency().fit(llama, questions)
    assert torch.equal(questions.table(llama), unedited)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in llama.module.modules())


def test_a_reader_of_a_shared_cache_gets_a_whole_value_or_none():
    def write_and_read(number):
        caching.keep("shared/value", torch.full((200_000,), float(number)))
        return len(caching.recall("shared/value").unique())

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}


def test_a_run_that_finishes_while_another_uses_its_cache_changes_nothing(recipe, tmp_path, monkeypatch):
    def fit_after_a_whole_other_run(*given, **named):
        monkeypatch.undo()
        others.append(untilt.apply_recipe(recipe(), tmp_path / "other"))
        return untilt.Consistency.fit(*given, **named)

    others = []
    monkeypatch.setattr(untilt.Consistency, "fit", fit_after_a_whole_other_run)
    run = untilt.apply_recipe(recipe(), tmp_path / "run")
    assert run.report["after"] == others[0].report["after"] == untilt.Run.open(tmp_path / "other").report["after"]


def test_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to(tmp_path / "purged")
    with fresh_run_folder("recipe") as one, fresh_run_folder("recipe") as other:
        assert (one, other) == (Path("runs/recipe"), Path("runs/recipe-2"))


@pytest.mark.parametrize("switch", [True, False])
def test_a_switch_is_not_read_as_a_number(switch):
    with pytest.raises(untilt.InputError, match="`max_perplexity_increase` takes a number"):
        untilt.Guard.parse({"max_perplexity_increase": switch})
