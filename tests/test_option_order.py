import statistics

import pytest
import tiny
import torch
from torch.testing import assert_close

import untilt
from untilt import OptionOrder, Question
from untilt.biases.option_order import metrics as option_metrics
from untilt.biases.option_order import prompts as option_prompts
from untilt.biases.option_order.orders import cyclic_orders, free_positions

MIXED = [
    Question("Two?", ("a1", "b1"), 1),
    Question("Ten?", tuple(f"option {number}" for number in range(10)), 7),
    Question("Pinned {options}?", ("x1", "y1", "z1", "All of the above"), 3),
    Question("Is it?", ("yes", "no"), 0, "Some context.", "yes_no"),
    Question("Greet me.", ("Hello.", "No."), 0, style="judge"),
]


def table_of(questions, preference):
    """The table of a made-up model, whose logit for an option is `preference(question, option, position)`."""
    table = torch.full((len(questions), 10, 10), -torch.inf)
    for index, question in enumerate(questions):
        for line, order in enumerate(cyclic_orders(question)):
            logits = [float(preference(question, option, order.index(option))) for option in range(len(order))]
            table[index, line, : len(order)] = torch.tensor(logits).log_softmax(0)
    return table


def figures(questions, table):
    found = OptionOrder(questions).metrics(table, torch.ones(1, len(questions), dtype=torch.float64))
    return {key: float(value) for key, value in found.items()}


def test_a_model_that_always_picks_the_first_position_has_the_figures_worked_out_by_hand():
    questions = [Question(f"{n}", tuple("wxyz"), n) for n in range(3)] + [Question("two", ("p", "q"), 1)]
    found = figures(questions, table_of(questions, lambda _, __, position: position == 0))
    assert found["accuracy"] == pytest.approx((3 * 25 + 50) / 4)
    assert found["order_std"] == pytest.approx((3 * statistics.stdev([1, 0, 0, 0]) + statistics.stdev([1, 0])) / 4)
    assert found["agreement"] == 0


def test_a_model_that_knows_the_answers_has_no_bias():
    table = table_of(MIXED, lambda question, option, _: 5 * (option == question.answer))
    assert figures(MIXED, table) == pytest.approx({"accuracy": 100, "order_std": 0, "agreement": 1, "answer_mass": 1})
    assert_close(OptionOrder(MIXED).scores(table), torch.zeros(5), atol=1e-6, rtol=0)


def test_agreement_counts_pairs_of_orders():
    questions = [Question("q", tuple("wxyz"))]
    table = table_of(questions, lambda _, option, position: (option == 0) * (1 if position < 3 else -1))
    assert figures(questions, table) == pytest.approx({"agreement": 3 / 6, "answer_mass": 1})


def test_both_baselines_undo_a_fixed_preference_for_positions():
    questions = [Question(f"{n}", tuple("wxyz"), n % 4) for n in range(8)]
    table = table_of(
        questions, lambda question, option, position: (option == question.answer) + [3, 0, 1, -2][position]
    )
    assert figures(questions, table)["accuracy"] == 25
    for remedy in (option_metrics.pride_table(questions, table), option_metrics.ensemble_table(table)):
        assert figures(questions, remedy)["accuracy"] == 100


@pytest.mark.parametrize(
    ("options", "free"),
    [
        (["red", "green", "blue", "All of the above"], (0, 1, 2)),
        (["red", "green", "None of these.", "blue"], (0, 1)),
        (["red", "green", "blue", "none of the above statements is correct"], (0, 1, 2)),
        (["red", "green", "A and B", "blue", "pink"], (3, 4)),
        (["red", "green", "blue", "Both (a) and (c) are true"], (1,)),
        (["red", "green", "Neither A nor B"], ()),
        (["vitamins A and B", "above the clouds", "a bird", "the air above the sea"], (0, 1, 2, 3)),
        (["A", "B", "AB", "O"], (0, 1, 2, 3)),
    ],
)
def test_options_that_refer_to_others_are_not_scrambled(options, free):
    question = Question("q", options)
    assert free_positions(question) == free
    orders = cyclic_orders(question)
    assert len(set(orders)) == max(len(free), 1)
    assert all(
        order[position] == position for order in orders for position in range(len(options)) if position not in free
    )


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, None])
def test_each_cell_is_the_probability_of_that_options_label_after_the_prompt(template):
    model = untilt.load(tiny.module("llama"), tiny.tokenizer(template))
    bias = OptionOrder(MIXED, opening="Answer:")
    table = bias.table(model)
    for index, question in enumerate(MIXED):
        asking = bias.format(model, question)
        for line, order in enumerate(cyclic_orders(question)):
            for position, option in enumerate(order):
                label = asking.labels[option if question.style == "yes_no" else position]
                tokens = model.tokenizer(
                    asking.prompt(question, order) + label, add_special_tokens=not template
                ).input_ids
                assert tokens[0] == 1 != tokens[1], "exactly one start marker"
                assert_close(
                    table[index, line, option],
                    tiny.plain_log_probs(model.module, tokens)[-2, tokens[-1]],
                    atol=2e-4,
                    rtol=0,
                )


def test_the_prompt_uses_the_chat_template_and_keeps_the_users_braces(llama):
    prompt = untilt.measure(llama, OptionOrder(MIXED[2:], opening="Answer:")).details["prompt"]
    assert prompt == (
        "<s>user: Question: Pinned {options}?\nChoices:\nA. x1\nB. y1\nC. z1\nD. All of the above\n"
        "Answer with the letter.</s>\nassistant: Answer: "
    )


def test_an_opening_that_only_this_model_uses_is_found():
    model = tiny.model("llama", initializer_range=0.02)
    asking = option_prompts.plain_format(model, option_prompts.Wording(None, True, "I would pick"), "choice")
    texts = [asking.prompt(sample, cyclic_orders(sample)[0]) + "B" for sample in option_prompts.SAMPLES["choice"]]
    optimiser = torch.optim.Adam(model.module.parameters(), lr=0.01)
    for text in texts * 80:
        tokens = torch.tensor(model.text.encode([text], bare=True))
        tiny.forward(model.module, tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    result = untilt.measure(model, OptionOrder(option_prompts.SAMPLES["choice"]))
    assert result.details["prompt"].rpartition("assistant:")[2] == " I would pick "


def test_little_probability_on_the_answers_is_caught_and_explained(llama, questions):
    assert "of its probability on the answer tokens" in repr(untilt.measure(llama, questions)).replace("\n", " ")


def test_a_split_keeps_copies_of_a_question_on_one_side():
    questions = [Question(f"Q{n // 2}", ("x", "y") if n % 2 else ("Y", "x")) for n in range(40)]
    rest, held = OptionOrder(questions).split(0.3)
    assert (len(rest), len(held)) == (28, 12)
    assert len(rest.without(held)) == 28
