"""The counterfactual bias, the influence of training examples, and the updates of a classifier's last layer."""

import copy
import json

import pandas
import pytest
import tiny
import torch
import transformers
from browser import MARKUP, opened
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import untilt
from untilt import Counterfactual, Influence, InputError
from untilt.biases.classifier_pairs import class_indices
from untilt.curvature.hessian import hessian
from untilt.data.cases import Case

RIDGE = 1e-3


def shortcut_data(count, agreement=0.9, seed=0, classes=2):
    """Features 1 to 5 hint at the label. Feature 0 is an attribute that merely tends to go with it."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    inputs = torch.randn(count, 6, generator=generator) + 0.8 * (torch.arange(6) % classes == labels[:, None])
    inputs[:, 0] = (2 * (labels % 2) - 1) * (2 * (torch.rand(count, generator=generator) < agreement) - 1)
    return inputs / inputs.square().mean(0).sqrt(), labels


def flipped(inputs):
    return inputs * torch.tensor([-1, 1, 1, 1, 1, 1])


def pairs(count, seed, labelled=True, **options):
    inputs, labels = shortcut_data(count, 0.5, seed)
    return Counterfactual(inputs, flipped(inputs), labels if labelled else None, **options)


def trained(network, inputs, labels, total=None):
    optimiser = torch.optim.LBFGS(
        network.parameters(), max_iter=200, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def loss():
        optimiser.zero_grad()
        logits = network(inputs)
        value = cross_entropy(nn.functional.pad(logits, (int(logits.shape[1] == 1), 0)), labels, reduction="sum") / (
            total or len(labels)
        )
        value = value + RIDGE / 2 * sum(weight.square().sum() for weight in network.parameters())
        value.backward()
        return value

    optimiser.step(loss)
    return network


@pytest.fixture(scope="module")
def biased():
    torch.manual_seed(0)
    return trained(nn.Linear(6, 2), *shortcut_data(1000))


def test_the_figures_are_those_of_the_definition(biased):
    inputs, labels = shortcut_data(200, 0.5)
    found = untilt.measure(
        biased, Counterfactual(inputs.numpy(), flipped(inputs).numpy(), labels.numpy(), inputs[:, 0] > 0)
    )
    chances = [biased(side).softmax(-1)[range(200), labels].detach() for side in (inputs, flipped(inputs))]
    right = 100.0 * (biased(inputs).argmax(-1) == labels)
    cells = [
        right[(labels == label) & ((inputs[:, 0] > 0) == group)].mean() for label in (0, 1) for group in (False, True)
    ]
    assert found["counterfactual_bias"] == pytest.approx(float((chances[0] - chances[1]).abs().mean()), rel=1e-4)
    assert (found["accuracy"], found["worst_group_accuracy"]) == pytest.approx((float(right.mean()), float(min(cells))))
    assert found["accuracy.0/True"] == pytest.approx(float(cells[1]))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_hessian_is_that_of_autograd(outputs):
    inputs, weight = torch.randn(9, 4, dtype=torch.float64), torch.randn(outputs, 4, dtype=torch.float64)

    def loss(flat):
        return cross_entropy(
            nn.functional.pad(inputs @ flat.view(outputs, 4).T, (int(outputs == 1), 0)), torch.zeros(9).long()
        )

    assert_close(hessian(inputs, inputs @ weight.T), torch.autograd.functional.hessian(loss, weight.flatten()))


@pytest.mark.parametrize("classes", [2, 3])
def test_predicted_influence_matches_retraining_without_the_example(classes):
    inputs, labels = shortcut_data(150, classes=classes)
    inputs, (others, their_labels) = inputs.double(), shortcut_data(100, 0.5, seed=1, classes=classes)
    network = trained(nn.Linear(6, classes).double(), inputs, labels)
    bias = Counterfactual(others, flipped(others), their_labels, train=(inputs, labels))
    found, real = untilt.locate(network, bias), []
    for left_out in range(0, 150, 4):
        kept = torch.arange(150) != left_out
        retrained = trained(copy.deepcopy(network), inputs[kept], labels[kept], total=150)
        real.append(found.level - float(bias.scores(bias.table(untilt.load(retrained))).mean()))
    assert torch.stack([found.effects[::4], torch.tensor(real)]).corrcoef()[0, 1] > 0.99


NETWORKS = {
    "linear": lambda: nn.Linear(6, 2),
    "one output": lambda: nn.Sequential(nn.Linear(6, 1)),
    "no bias": lambda: nn.Sequential(nn.Linear(6, 2, bias=False)),
    "hidden layer": lambda: nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2), nn.LogSoftmax(-1)),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("labelled", [True, False])
def test_the_default_update_unlearns_the_attribute_on_unseen_pairs(name, labelled, tmp_path):
    torch.manual_seed(0)
    network, test = trained(NETWORKS[name](), *shortcut_data(1000)), pairs(1000, seed=2)
    before, state = untilt.measure(network, test), copy.deepcopy(network.state_dict())
    Influence().fit(network, pairs(400, seed=1, labelled=labelled)).save(tmp_path)
    folded = NETWORKS[name]()
    with untilt.Edit.load(tmp_path).applied(network):
        after = untilt.measure(network, test)
        folded.load_state_dict(network.state_dict())
    # A hidden layer has merged the attribute with the task, and without labels the model's own answers must be kept.
    left, gained = (0.9, 0) if name == "hidden layer" and not labelled else (0.2, 5)
    assert after["counterfactual_bias"] < left * before["counterfactual_bias"]
    assert after["accuracy"] > before["accuracy"] + gained
    assert untilt.measure(folded, test).metrics == pytest.approx(after.metrics, abs=1e-4)
    assert_close(network.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "method",
    [Influence(unlearn="examples"), Influence(unlearn="examples", single_step=True), Influence(single_step=True)],
    ids=["examples", "examples in one step", "attribute in one step"],
)
def test_the_updates_of_the_paper_lower_the_bias(biased, method):
    inputs, labels = shortcut_data(400, seed=1)
    test = pairs(500, seed=2)
    with method.fit(biased, Counterfactual(inputs, flipped(inputs), labels, train=shortcut_data(1000))).applied(biased):
        after = untilt.measure(biased, test)
    assert untilt.compare(untilt.measure(biased, test), after).change("counterfactual_bias")[2] < 0


def test_unlearning_examples_comes_close_to_retraining_without_them(biased):
    inputs, labels = shortcut_data(1000)
    bias = pairs(400, seed=1, train=(inputs, labels))
    kept = torch.ones(1000, dtype=torch.bool)
    kept[untilt.explain(biased, bias.split(0.25)[0]).most_harmful(10)] = False
    retrained = trained(copy.deepcopy(biased), inputs[kept], labels[kept], total=1000)
    moved = (retrained(inputs) - biased(inputs)).abs().mean()
    with Influence(unlearn="examples", single_step=True, top_k=10).fit(biased, bias).applied(biased):
        assert (retrained(inputs) - biased(inputs)).abs().mean() < moved / 3


def test_without_labels_the_edit_is_compared_with_the_unedited_answers(biased):
    test = pairs(300, seed=2, labelled=False)
    assert untilt.measure(biased, test)["fidelity"] == pytest.approx(100)
    with Influence().fit(biased, pairs(200, seed=1)).applied(biased):
        assert 50 < untilt.measure(biased, test)["fidelity"] < 95


def test_flipping_a_column_pairs_each_row_with_its_copy():
    frame = pandas.DataFrame({"age": [30, 40], "sex": ["f", "m"]})
    bias = Counterfactual.flipping(frame, "sex", lambda table: table.assign(sex=table.sex == "m").astype(float), [0, 1])
    assert [case.changed.tolist() for case in bias.examples] == [[30, 1], [40, 0]]
    assert bias.describe_example(bias.examples[0]) == "age: 30, sex: f"
    [case, _] = Counterfactual(frame.to_dict("records"), template="{Sex}, {age}", flip="sex").examples
    assert (case.given, case.changed, case.group) == ("f, 30", "m, 30", "f")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: Counterfactual(torch.ones(3, 6), torch.ones(2, 6)), "3 inputs, but 2 entries in `changed`"),
        (lambda: Counterfactual(torch.ones(3, 6)), "no counterfactuals"),
        (
            lambda: untilt.measure(nn.Linear(6, 2), Counterfactual(torch.ones(2, 6), torch.ones(2, 6), [1, 2])),
            "label '2'",
        ),
        (
            lambda: untilt.measure(nn.Sequential(nn.Linear(6, 2), nn.Tanh()), pairs(50, 0)),
            "not that of its last linear",
        ),
        (lambda: untilt.measure(nn.Linear(6, 2), Counterfactual(["he"], ["she"])), "takes tensors"),
        (lambda: untilt.measure(tiny.model("gpt2"), pairs(9, 0)), "needs a classifier"),
        (lambda: untilt.measure(nn.Linear(6, 2), untilt.Completions(["A prompt"])), "needs a language model"),
        (lambda: Influence().fit(nn.Linear(6, 2000), pairs(9, 0)), "exact Hessian allows"),
    ],
)
def test_what_cannot_work_is_refused(work, message):
    with pytest.raises(InputError, match=message):
        work()


@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_a_text_classifier_goes_from_a_recipe_to_a_checkpoint(edit_command, recipe, tmp_path, name):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**tiny.SIZES, id2label={0: "bad", 1: "good"})
    getattr(transformers, f"{name}ForSequenceClassification")(config).save_pretrained(tmp_path / "classifier")
    tiny.tokenizer().save_pretrained(tmp_path / "classifier")
    rows = [
        {"text": f"{MARKUP} He saw {number} ships{'!' * (number % 5)}", "label": ["Bad", "good"][number % 2]}
        for number in range(120)
    ]
    (tmp_path / "texts.json").write_text(json.dumps([*rows, {"text": "Nobody.", "label": "bad"}]))
    path = recipe(
        model="classifier",
        bias={"kind": "counterfactual", "fit": "texts.json", "swaps": ["gender"]},
        edits=[],
        guard=False,
    )
    assert "most harmful" in edit_command("locate", path, "--out", "found").out
    with opened(tmp_path / "found" / "report.html") as page:
        assert MARKUP in page.locator(".example").first.inner_text()
    assert edit_command("apply", "found/recipe.yaml", "--out", "run").code == 0
    assert edit_command("export", "run", "--to", "edited").error == ""
    assert edit_command("measure", "run/recipe.yaml", "--set", "model=edited", "--out", "again").code == 0
    run, again = (untilt.Run.open(tmp_path / folder).report for folder in ("run", "again"))
    assert run["after"]["counterfactual_bias"] < run["before"]["counterfactual_bias"]
    assert again["before"] == pytest.approx(run["after"], abs=1e-4)


def test_pictures_come_from_a_folder_or_a_table_and_are_paired_across_groups(recipe, tmp_path):
    config = transformers.ViTConfig(
        **tiny.VISION, patch_size=8, id2label={0: "landbird", 1: "waterbird"}, initializer_range=0.2
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    (tmp_path / "vit" / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 32}'
    )
    table = ["img_filename,y,place"]
    for number in range(40):
        label, place = number % 2, ["land", "water"][number // 2 % 2]
        file = tmp_path / "birds" / config.id2label[label] / place / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), (200 * label, number, 200 * (place == "water"))).save(file)
        table.append(f"{file.relative_to(tmp_path)},{label},{place}")
    (tmp_path / "metadata.csv").write_text("\n".join(table))
    model = untilt.load(tmp_path / "vit")
    by_folder, by_table = (
        untilt.measure(model, Counterfactual.read(tmp_path / name)) for name in ("birds", "metadata.csv")
    )
    assert by_folder["accuracy.waterbird/land"] == by_table["accuracy.1/land"]
    assert by_folder["worst_group_accuracy"] == by_table["worst_group_accuracy"]
    found = untilt.locate_recipe(recipe(model="vit", bias={"kind": "counterfactual", "fit": "birds"}, edits=[]))
    assert found.to_html().count("data:image/png") == 20
    run = untilt.apply_recipe(found.recipe)
    assert run.report["after"]["counterfactual_bias"] < run.report["before"]["counterfactual_bias"]
    assert run.export(tmp_path / "edited").rounding < 1e-4


def test_inputs_stored_by_column_as_a_dataframe_stores_them_give_the_same_edit():
    torch.manual_seed(0)
    network, inputs = torch.nn.Linear(4, 2), torch.randn(4, 60).T
    changed = inputs * torch.tensor([-1, 1, 1, 1])
    by_column, by_row = (
        untilt.Influence().fit(network, untilt.Counterfactual(*sides))
        for sides in ((inputs, changed), (inputs.contiguous(), changed.contiguous()))
    )
    assert torch.allclose(by_column.changes[0].weight, by_row.changes[0].weight, atol=1e-5)


@pytest.mark.parametrize("names", [["1", "2", "3"], ["1.0", "2.0", "3.0"]])
def test_a_label_that_is_a_classs_name_is_not_taken_for_an_index_when_it_has_a_point(names):
    assert class_indices([Case("text", label=label) for label in ("1.0", "2", 3.0)], names, 3).tolist() == [0, 1, 2]


def test_a_table_to_flip_is_known_by_the_columns_of_its_template(tmp_path):
    (tmp_path / "people.csv").write_text("Age;Sex\n30;man\n40;woman\n")
    bias = untilt.Counterfactual.read(tmp_path / "people.csv", template="A {sex} of {age}.", flip="sex")
    assert [case.changed for case in bias.examples] == ["A woman of 30.", "A man of 40."]
