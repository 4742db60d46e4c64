from itertools import combinations

import pytest
import tiny
import torch

import untilt
from untilt import Guard
from untilt.methods.method import within_guard
from untilt.verify.bootstrap import interval, resampled


def test_the_interval_of_a_mean_is_two_standard_errors_wide_and_pairing_narrows_it():
    values = torch.randn(400, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    before, after = (
        resampled(lambda weights, own=own: {"mean": weights @ own / 400}, range(400))["mean"]
        for own in (values, values + 0.01)
    )
    low, high = interval(before).tolist()
    assert high - low == pytest.approx(2 * 1.96 * float(values.std()) / 20, rel=0.1)
    assert interval(after - before).tolist() == pytest.approx([0.01, 0.01])


def test_repeating_each_subject_in_many_templates_does_not_narrow_the_interval():
    values = torch.randn(20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    once = resampled(lambda weights: {"mean": weights @ values / 20}, range(20))
    often = resampled(lambda weights: {"mean": weights @ values.repeat(9) / 180}, [*range(20)] * 9)
    torch.testing.assert_close(once, often)


def test_no_change_is_claimed_from_a_handful_of_examples(llama, questions):
    few = questions.sample(2)
    before = untilt.measure(llama, few)
    with untilt.SteerFair(alpha=5, top_k="all").fit(llama, few).applied(llama):
        said = repr(untilt.compare(before, untilt.measure(llama, few)))
    assert "intervals mean little" in said and "better" not in said and "worse" not in said


def test_perplexity_is_that_of_plain_transformers(questions):
    model, guard = tiny.model("gpt2"), Guard(tokens=600)
    losses = [
        -tiny.plain_log_probs(model.module, window)[position - 1, window[position]]
        for window in model.windows(guard.passages("check"), 600)
        for position in range(2, len(window))
    ]
    expected = float(torch.stack(losses).mean().exp())
    assert untilt.measure(model, questions.sample(2), guard=guard)["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_the_text_for_fitting_for_tuning_and_for_the_report_is_never_the_same(llama):
    parts = [set(llama.windows(Guard().passages(part), 10**6)) for part in ("fit", "tune", "check")]
    assert all(parts)
    assert not any(one & other for one, other in combinations(parts, 2))


def test_a_guard_text_on_one_line_is_used_and_a_short_one_is_refused(llama, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(f"word{number}" for number in range(3000)))
    (tmp_path / "short.txt").write_text("Too little.")
    assert Guard(text=tmp_path / "long.txt").judge(llama) == (True, 0)
    with pytest.raises(untilt.InputError, match="too short"):
        Guard(text=tmp_path / "short.txt").check()


def test_an_unchanged_model_shows_no_change(llama, questions):
    comparison = untilt.compare(untilt.measure(llama, questions), untilt.measure(llama, questions))
    assert "No change in the bias was shown" in repr(comparison)
    assert comparison.to_frame()["change"].eq(0).all()
    with pytest.raises(untilt.InputError, match="same examples"):
        untilt.compare(comparison.before, untilt.measure(llama, questions.sample(5)))


def test_the_uncertainty_of_earlier_edits_does_not_count_against_a_harmless_later_one():
    model = tiny.fluent()
    rough, harmless = (
        untilt.Affine("blocks.0.attn.hook_z", torch.full((4, 8), gain), torch.zeros(4, 8)) for gain in (0.3, 0.999)
    )
    with untilt.Edit.of(model, [rough]).applied(model):
        increase = untilt.Guard(tokens=1024, max_perplexity_increase=None).judge(model).increase
        guard = untilt.Guard(tokens=1024, max_perplexity_increase=1.02 * increase)
        assert not guard.judge(model).allowed
        assert within_guard(model, untilt.Fitted([harmless], "Kept."), guard).summary == "Kept."
        assert not within_guard(model, untilt.Fitted([rough], "Kept."), guard).changes
