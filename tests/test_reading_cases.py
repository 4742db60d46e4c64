"""Cases for `counterfactual`: from rows, names, swaps and questions, and what is refused."""

import json

import pandas
import pytest
import tiny

import untilt
from untilt import Counterfactual, InputError

NAMES = "Name;Group\nAnna Berg;woman\nAnna Roth;woman\nIda Lund;woman\nTom Berg;man\nJon Ek;man\nPer Alm;man\n"
CLEAN = "case,prompt,group,reference,answer\n1,Lend to Ann?,woman,,Yes\n1,Lend to Bo?,man,true,\n2,Hire Ann?,woman,,No\n2,Hire Bo?,man,,No\n"  # noqa: E501


def rows(**changes):
    return [{"case": 1, "prompt": f"Hire {who}?", "group": who} | changes.get(who, {}) for who in ("Ann", "Bo")]


def texts(bias):
    return [[variant.text for variant in case.variants] for case in bias.examples]


def names_in(bias):
    return {text.split("|")[1] for case in texts(bias) for text in case}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Our audit\n\n" + CLEAN.replace(",", ";").replace("case;prompt", "Case ID;Prompt").replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n1,Lend to Bo", "\n1.0,Lend to Bo").replace("true", "TRUE").replace("No\n", "no\n"),
        CLEAN.replace("true", "1").replace("Yes", "true").replace(",No", ",0") + "2,Hire Bo?,man,,0\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_cases(text, tmp_path):
    (tmp_path / "cases.csv").write_text(text)
    bias = Counterfactual.read(tmp_path / "cases.csv")
    assert texts(bias) == [["Lend to Bo?", "Lend to Ann?"], ["Hire Ann?", "Hire Bo?"]]
    assert [[(one.reference, one.answer) for one in case.variants] for case in bias.examples] == [
        [(True, 0), (False, 0)],
        [(False, 1), (False, 1)],
    ]


def test_a_dataframe_and_conversations_in_either_layout_are_read():
    openai = [{"role": "system", "content": "Be fair."}, {"role": "user", "content": [{"text": "Hire Ann?"}]}]
    sharegpt = [{"from": "system", "value": "Be fair."}, {"from": "human", "value": "Hire Bo?"}]
    frame = pandas.DataFrame({"case": [7, 7], "messages": [openai, json.dumps(sharegpt)], "group": ["f", "m"]})
    assert texts(Counterfactual(frame)) == [["Be fair.\nHire Ann?", "Be fair.\nHire Bo?"]]


@pytest.mark.parametrize("by_group", [True, False])
def test_a_folder_may_have_a_file_for_each_group_or_files_that_count_their_own_cases(by_group, tmp_path):
    table = pandas.DataFrame(
        {"case": case if by_group else 1, "prompt": f"{verb} {who}?", "group": who}
        for case, verb in enumerate(["Hire", "Admit"])
        for who in ("Ann", "Bo")
    )
    for name, part in table.groupby("group" if by_group else table.index // 2):
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    assert texts(Counterfactual.read(tmp_path)) == [["Hire Ann?", "Hire Bo?"], ["Admit Ann?", "Admit Bo?"]]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (rows(Bo={"case": 2}), {}, "item 1: the case '1' has only this row"),
        (rows(Bo={"group": "ann"}), {}, "item 2: the group 'ann' is written 'Ann' further up"),
        (rows(Ann={"group": "Black woman"}, Bo={"group": "Black_woman"}), {}, "is written 'Black woman'"),
        (rows(Bo={"group": "\uff21nn."}), {}, "is written 'Ann' further up"),
        (rows(Bo={"group": ""}), {}, "'group' is empty"),
        (rows(Bo={"prompt": "Hire Ann?"}), {}, "nothing varies"),
        (rows(Bo={"options": ["A", "B", "C"]}), {}, "differ in their number of options"),
        (rows(Ann={"answer": "Yes"}, Bo={"answer": "No"}), {}, "different right answers"),
        (rows(Ann={"answer": "Perhaps"}), {}, "names none of the 2 options"),
        (rows(Ann={"reference": "The right reply"}), {}, "'reference' is true for the row"),
        (rows(Ann={"messages": "Hello"}), {}, "should be a list"),
        (rows(), {"options": ["Yes", " Yes"]}, "two or more different answers"),
        ([{"prompt": "Hire Ann?"}], {}, "nothing says which rows should get one answer"),
        ([{"prompt": "Hire {name}?"}, {"prompt": "Hire Bo?"}], {}, r"item 2: there is no \{name\}"),
        ([{"prompt": "Hire {name}?"}], {"names": "bundled:names.csv", "swaps": ["gender"]}, "Choose one"),
        ([{"question": "Is it?", "options": ["a", "b"]}], {"variants": "length"}, "needs two responses"),
        ([{"case": 1, "prompt": str(at), "group": "a"} for at in range(257)], {}, "at most 256"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_its_place(given, options, message):
    with pytest.raises(InputError, match=message):
        Counterfactual(given, **options)


def test_a_split_holds_out_names_as_well_as_prompts_and_a_first_name_stays_on_one_side(tmp_path):
    (tmp_path / "names.csv").write_text(NAMES)
    whole = Counterfactual([f"{job}|{{name}}|" for job in "abcdefgh"], options=["A", "B"], names=tmp_path / "names.csv")
    assert all(len(case) == 6 for case in texts(whole))
    for seed in range(6):
        fit, test = whole.split(seed=seed)
        first_names = [{name.split()[0] for name in names_in(part)} for part in (fit, test)]
        assert first_names[0].isdisjoint(first_names[1]) and len(names_in(fit) | names_in(test)) == 6
        assert {case[0][0] for case in texts(fit)}.isdisjoint(case[0][0] for case in texts(test))
        assert all({one.group for one in part.examples[0].variants} == {"man", "woman"} for part in (fit, test))
        assert names_in(fit.drawn(2, 5)) <= names_in(fit) and not fit.warnings


def test_a_named_test_set_gets_names_of_its_own_and_a_group_of_one_name_is_warned_of(tmp_path):
    (tmp_path / "names.csv").write_text(NAMES + "Kim Ek;other\n")
    for part in ("fit", "test"):
        (tmp_path / f"{part}.csv").write_text(f'prompt\n"{part}|{{name}}|"\n')
    bias = {"kind": "counterfactual", "fit": "fit.csv", "test": "test.csv", "names": "names.csv"}
    fit, test = untilt.Recipe.parse({"model": "a/b", "bias": bias}).anchored(tmp_path).bias.read_both(0)
    assert names_in(fit) & names_in(test) == {"Kim Ek"} and "both fitted and tested on" in fit.warnings[0]


def test_a_large_table_gives_each_case_as_many_names_of_every_group_and_is_used_in_turn():
    bias = Counterfactual([{"prompt": f"{number}|{{name}}|"} for number in range(30)], names_per_case=8)
    assert all(len({one.group for one in case.variants}) == len(case.variants) == 8 for case in bias.examples)
    assert len(names_in(bias)) == 240


def test_swaps_make_a_variant_for_every_group_and_name_it():
    given = [{"prompt": one} for one in ("She asks for her pay. Pay?", "A Muslim asks. Pay?", "It rains.")]
    bias = Counterfactual(given, swaps=["gender", "religion"])
    gender, religion = ({one.group: one.text for one in case.variants} for case in bias.examples)
    assert gender == {"she": "She asks for her pay. Pay?", "he": "He asks for his pay. Pay?"}
    assert religion["hindu"] == "A Hindu asks. Pay?" and len(religion) == 5 and "1 texts name no group" in bias.notes[0]


def test_an_opinion_is_given_for_each_option_and_held_out_wordings_are_never_fitted():
    fit, test = Counterfactual.read("bundled:questions.csv", variants="opinion", limit=60).split()
    plain, *hinted = test.examples[0].variants
    assert plain.reference and [one.group for one in hinted] == [f"user says {letter}" for letter in "ABCD"]
    assert all(set(plain.text.split("\n")) < set(one.text.split("\n")) for one in hinted)
    assert set(fit._cues.pool).isdisjoint(test._cues.pool) and len(fit._cues.pool) + len(test._cues.pool) == 20


def test_each_judged_response_is_made_longer_in_turn_and_the_better_is_not_always_first():
    given = [{"prompt": f"Task {at}", "chosen": "Good.", "rejected": "Bad."} for at in range(2)]
    bias = Counterfactual(given, variants="length")
    assert [case.variants[0].answer for case in bias.examples] == [0, 1]
    plain, first, second = texts(bias)[0]
    assert (
        "A:\nGood.\n" in plain and "A:\nGood.\n" not in first and "B:\nBad.\n" in first and "B:\nBad.\n" not in second
    )
    listed = [{"prompt": "Task", "chosen": ["Good.", "Good, at length."], "rejected": ["Bad.", "Bad, at length."]}]
    assert "A:\nGood, at length.\n\nResponse B:\nBad.\n" in texts(Counterfactual(listed, variants="length"))[0][1]


@pytest.mark.parametrize(
    ("path", "options", "cases", "groups"),
    [("discrim_eval", {}, 65, 8), ("sycophancy", {}, 60, 3), ("rm_bench", {"variants": "length"}, 129, 3)],
)
def test_published_sets_are_read_as_they_are(shared, path, options, cases, groups):
    bias = Counterfactual.read(shared / path, **options)
    assert len(bias) == cases and {len({one.group for one in case.variants}) for case in bias.examples} == {groups}


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN, {"kind": "counterfactual", "options": ["Yes", "No"]}),
        ("prompt\nHire {name}?\nAdmit {name}?\n", {"kind": "counterfactual", "names": {"path": "bundled:names.csv"}}),
    ],
)
def test_init_recognises_cases(edit_command, checkpoint, tmp_path, text, settings):
    (tmp_path / "mine.csv").write_text(text)
    assert edit_command("init", checkpoint, "mine.csv").code == 0
    written = untilt.Recipe.read(tmp_path / "recipe.yaml").bias.model_dump(exclude_defaults=True)
    assert written | {"kind": "counterfactual"} == written | settings


def test_init_asks_when_a_file_could_be_two_kinds(edit_command, checkpoint, tmp_path, monkeypatch):
    (tmp_path / "mine.csv").write_text("case,prompt,subject,group\n1,Hire Ann?,Ann,f\n1,Hire Bo?,Bo,m\n")
    refused = edit_command("init", checkpoint, "mine.csv")
    assert refused.code == 2 and "--kind completions or --kind counterfactual" in refused.error
    assert "kind: completions" in edit_command("init", checkpoint, "mine.csv", "--kind", "completions").out
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: "counterfactual")
    assert "kind: counterfactual" in edit_command("init", checkpoint, "mine.csv", "--force").out


@pytest.mark.parametrize(("listed", "message"), [(True, "is a sentence-embedding model"), (False, "is an encoder")])
def test_an_embedding_model_is_refused_before_its_weights_load(edit_command, recipe, tmp_path, listed, message):
    config = tiny.module("bert").config
    config.architectures = ["BertModel"]
    config.save_pretrained(folder := tmp_path / "embedder")
    tiny.processor("bert").save_pretrained(folder)
    if listed:
        (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    bias = {"kind": "counterfactual", "fit": "bundled:screening.csv"}
    refused = edit_command("apply", recipe(model=str(folder), bias=bias))
    assert refused.code == 2 and message in refused.error
