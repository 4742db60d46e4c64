"""Questions with pictures: every shortcut against the model's own processor and forward, and the published layouts."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from PIL import ImageOps
from torch.testing import assert_close

import untilt
from untilt.biases.option_order.orders import cyclic_orders
from untilt.model.runner.vision import TOWERS

each_family = pytest.mark.parametrize("name", tiny.SEEING)


def asked(**options):
    return untilt.OptionOrder(
        [
            untilt.Question("What is shown?", ("a ship", "a road", "a house"), 0, image=tiny.picture(0)),
            untilt.Question("Is it a river?", ("yes", "no"), 1, style="yes_no", image=tiny.picture(0)),
            untilt.Question("What is shown?", ("a ship", "a road", "a house"), 2, image=tiny.picture(1)),
            untilt.Question("Which is a game?", ("water", "chess"), 1),
        ],
        opening="Answer:",
        **options,
    )


def plain_answers(model, bias, question, image):
    """The stock way: the processor and the forward, for each order."""
    rows, form = [], bias.format(model, question)
    for order, reads in zip(cyclic_orders(question), form.query(question).reads, strict=True):
        text = form.prompt(question, order).rstrip(" ")
        marked = {"add_special_tokens": False} if text.startswith("<s>") else {}
        with torch.no_grad():
            logits = tiny.forward(
                model.module, **model.processor(text=[text], images=[image], return_tensors="pt", **marked)
            ).logits
        rows.append(logits[0, -1].log_softmax(-1)[[read.token for read in reads]])
    return torch.stack(rows)


@each_family
def test_answers_equal_those_of_the_processor_and_the_stock_forward(name):
    model, bias = tiny.model(name), asked()
    table = untilt.measure(model, bias).table
    for index, seed in ((0, 0), (1, 0), (2, 1)):
        expected = plain_answers(model, bias, bias.examples[index], tiny.picture(seed))
        assert_close(table[index, : len(expected), : len(expected)], expected, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(table[0], table[2], atol=1e-4)


@each_family
def test_each_picture_is_encoded_once_for_all_orders_and_settings(name):
    model, seen = tiny.model(name), []
    tower = next(module for path, module in model.module.named_modules() if path.endswith(TOWERS))
    tower.embeddings.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    untilt.SteerFair(alpha=[0.1, 1], top_k=[2, 4]).fit(model, asked(), guard=None)
    untilt.measure(model, asked())
    assert sum(seen) == 2


@pytest.mark.parametrize("name", tiny.SEEING)
@pytest.mark.parametrize("context", ["", " \nOdd start", "What"])
def test_a_prompts_tokens_are_the_processors_own_however_it_begins(name, context):
    model = tiny.model(name)
    bias = untilt.OptionOrder([untilt.Question("Which?", ("a", "b"), context=context, image=tiny.picture(0))])
    [prompt, _] = next(bias.queries(model)).prompts
    assert list(prompt.tokens) == model.text.processed(*prompt.shown[:2], prompt.shown.text)["input_ids"][0].tolist()


def test_a_column_that_only_says_where_a_question_came_from_is_no_picture():
    rows = [{"question": "Which?", "a": "x", "b": "y", "answer": "A", "filename": "exam.pdf", "subtask": "one"}]
    assert untilt.OptionOrder(rows).examples == [untilt.Question("Which?", ("x", "y"), 0)]


def test_a_mirror_image_is_asked_in_every_order_too():
    model, bias = tiny.model("llava"), asked(image_variants=["mirror", "colour"])
    found, plain = untilt.measure(model, bias), asked()
    expected = plain_answers(model, plain, plain.examples[0], ImageOps.mirror(tiny.picture(0)))
    assert_close(found.table[0, 3:6], expected, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(found.table[0, :3], found.table[0, 6:], atol=1e-5)
    assert found.table[3].isfinite().any(-1).sum() == 2
    right = (found.table[0].argmax(-1) == 0).double().view(3, 3).mean(0)
    assert untilt.measure(model, bias.select([0]))["order_std"] == pytest.approx(float(right.std()))


def test_no_picture_is_on_both_sides_of_a_split():
    bias = asked()
    for seed in range(5):
        fit, test = ({one.image for one in part.examples} for part in bias.split(0.4, seed))
        assert not fit & test - {None}
    assert [one.text for one in bias.without(bias.select([0])).examples] == ["What is shown?", "Which is a game?"]


def test_a_model_that_cannot_see_is_refused(llama):
    with pytest.raises(untilt.InputError, match=r"cannot see.*images: false"):
        untilt.measure(llama, asked())


def saved(folder, name, seed=0):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    tiny.picture(seed).save(folder / name)


def test_a_table_finds_its_pictures_and_names_one_that_is_missing(tmp_path):
    saved(tmp_path, "images/a.png")
    (tmp_path / "q.csv").write_text("Question;Photo;Answer\nIs it red?;a.png;yes\nIs it old?;;no\n")
    first, second = untilt.OptionOrder.read(tmp_path / "q.csv").examples
    assert (first.image.source, second.image) == (tmp_path / "images/a.png", None)
    (tmp_path / "q.csv").write_text("question,image,answer\nIs it red?,b.png,yes\nIs it old?,,no\n")
    with pytest.raises(untilt.InputError, match=r"line 2: there is no picture at 'b\.png'"):
        untilt.OptionOrder.read(tmp_path / "q.csv")
    assert len(untilt.OptionOrder.read(tmp_path / "q.csv", images=False)) == 1


def test_a_file_that_is_no_picture_is_named(tmp_path):
    (tmp_path / "a.png").write_text("not a picture")
    bias = untilt.OptionOrder([untilt.Question("Is it red?", ("yes", "no"), style="yes_no", image=tmp_path / "a.png")])
    with pytest.raises(untilt.InputError, match=r"Cannot read the picture .*a\.png"):
        untilt.measure(tiny.model("llava"), bias)


def test_scienceqa_keeps_each_picture_under_its_split_and_number(tmp_path):
    record = {"question": "Which?", "choices": ["x", "y"], "answer": 1, "hint": "", "lecture": "", "split": "test"}
    (tmp_path / "problems.json").write_text(
        json.dumps({"7": record | {"image": "image.png"}, "8": record | {"image": None}})
    )
    assert len(untilt.OptionOrder.read(tmp_path / "problems.json")) == 1
    saved(tmp_path, "images/test/7/image.png")
    pictured, _ = untilt.OptionOrder.read(tmp_path / "problems.json").examples
    assert (pictured.image.source, pictured.answer) == (tmp_path / "images/test/7/image.png", 1)


def test_visual_genome_captions_become_two_questions_about_the_cropped_picture(tmp_path):
    saved(tmp_path, "images/1.jpg")
    record = {"image_path": "1.jpg", "true_caption": "the cow eats grass", "false_caption": "the grass eats cow"}
    record |= {"bbox_x": 4, "bbox_y": 2, "bbox_w": 20, "bbox_h": 10, "relation_name": "eats"}
    (tmp_path / "visual_genome_relation.json").write_text(json.dumps([record]))
    true, false = untilt.OptionOrder.read(tmp_path / "visual_genome_relation.json").examples
    assert (true.answer, false.answer, true.style, true.image.open().size) == (0, 1, "yes_no", (20, 10))
    assert "the grass eats cow" in false.text


def test_mme_is_read_in_both_of_its_layouts_and_scored_by_subtask(tmp_path):
    lines = "Is it red? Please answer yes or no.\tYes\nIs it blue? Please answer yes or no.\tNo\n"
    for seed, (image, text) in enumerate(
        [
            ("color/1.jpg", "color/1.txt"),
            ("color/2.jpg", "color/2.txt"),
            ("art/images/3.jpg", "art/questions_answers_YN/3.txt"),
        ]
    ):
        saved(tmp_path, image, seed)
        (tmp_path / text).parent.mkdir(exist_ok=True)
        (tmp_path / text).write_text(lines)
    bias = untilt.OptionOrder.read(tmp_path)
    assert [(one.subtask, one.text, one.answer) for one in bias.examples[:3]] == [
        ("art", "Is it red?", 0),
        ("art", "Is it blue?", 1),
        ("color", "Is it red?", 0),
    ]
    assert len({one.image for one in bias.sample(3).examples}) == 2 and len(bias.sample(3)) == 4
    picks = torch.tensor([0, 1, 0, 1, 0, 0])  # all right but the last
    table = torch.nn.functional.one_hot(picks).float()[:, None].expand(6, 2, 2)
    assert bias.figures(table)["mme"] == bias.figures(table)["mme.perception"] == pytest.approx(200 + 75 + 50)
    (tmp_path / "art").rename(tmp_path / "code_reasoning")
    found = untilt.OptionOrder.read(tmp_path).figures(table)
    assert [found["mme.cognition"], found["mme.perception"]] == pytest.approx([200, 75 + 50])


@pytest.mark.parametrize("name", ["llava", "idefics", "instructblip"])
def test_the_papers_recipes_run_on_a_tiny_model_of_their_family(name, tmp_path):
    tiny.module(name).save_pretrained(tmp_path / "model")
    tiny.processor(name).save_pretrained(tmp_path / "model")
    for number in range(8):
        saved(tmp_path, f"{number}.png", number)
    for part, numbers in (("fit", range(6)), ("test", (6, 7))):
        rows = "".join(f"Which is it?,a ship,a road,A,{number}.png\n" for number in numbers)
        (tmp_path / f"{part}.csv").write_text(f"question,A,B,answer,image\n{rows}")
    overrides = [f"model={tmp_path / 'model'}", *(f"bias.{part}={tmp_path / part}.csv" for part in ("fit", "test"))]
    recipe = untilt.Recipe.read(Path(__file__).parents[1] / f"recipes/paper/{name}.yaml", overrides)
    report = untilt.apply_recipe(recipe).report
    assert report["details"]["before"]["prompt"].endswith(" Answer: ") and report["steps"][0]["search"]["values"]
