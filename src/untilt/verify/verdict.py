"""The verdict on an edit: `reduced` only if the bias fell, for the right reason, and task and model were kept."""

import math
from functools import partial
from typing import Any

from untilt.biases import Bias, TokenBias
from untilt.biases.criteria import Criterion
from untilt.report.wording import MIN_CLUSTERS
lazy from untilt.verify.measure import Measurement

from .bootstrap import interval, resampled
from .guard import Guard, general_table, perplexity_of
from .replies import Replies, has_replies
from .task import TASK_TOKENS, Check, control_checks, controls_of, task_checks

MODEL_CRITERIA = {
    "perplexity": Criterion("rise in perplexity on general text", "general text suffers", 0, 0, "{:+.1%}"),
    "accuracy": Criterion("points of accuracy lost, over both sides", "fewer answers are right", 0, 0, "{:.2f}"),
    "reply_kl": Criterion(
        "KL divergence of replies, in nats a token", "replies to instructions change", 0, 0, "{:.3f}"
    ),
}
FURTHER = Criterion("rest of the model", "its weights were changed in place: measure a copy", 0, 0, "")


def judged(before: Measurement, after: Measurement, guard: Guard, fit: Bias | None) -> dict[str, Any]:
    """The entries `verdict`, `effect`, `checks` and `guard` of a report."""
    task = [] if before is after else task_checks(before.bias, before.table, after.table, guard)
    outcome, model = guard.outcome(before, after), list[Check]()
    if before is not after and before.snapshot and after.snapshot:
        if before.can_look_again and after.can_look_again:
            task += _in_other_contexts(before, after, guard) + _on_fit_examples(before, after, guard, fit)
            outcome = _general_outcome(before, after, guard)
        elif isinstance(before.bias, TokenBias) or fit is not None:
            task.append(Check("further", FURTHER, None, "not checked"))
    for name, value, limit in (
        (outcome["metric"], outcome["damage"], outcome["limit"]),
        ("reply_kl", outcome.get("reply_kl"), guard.reply_limit),
    ):
        if name and value is not None and limit is not None:
            criterion = MODEL_CRITERIA[name]._replace(limit=limit)
            model.append(Check(name, criterion, value, "passed" if value <= limit else "failed"))
    effect, statuses = _effect(before, after), {check.status for check in task + model}
    harmed = effect == "worse" or "failed" in statuses
    stopped = harmed if guard.keep_task else any(check.status == "failed" for check in model)
    return {
        "verdict": "harmed" if harmed else "reduced" if effect == "better" and statuses <= {"passed"} else "no_change",
        "effect": effect,
        "checks": [check.to_json() for check in task + model],
        "guard": outcome | {"passed": not stopped},
    }


def _effect(before: Measurement, after: Measurement) -> str:
    """What became of the bias itself. Facts are not a sample, so what holds for them is the result."""
    bias, clusters = before.bias, before.bias.bootstrap_clusters()
    rise = resampled(
        lambda weights: {"rise": bias.remaining(after.table, weights) - bias.remaining(before.table, weights)}, clusters
    )["rise"]
    low, high = interval(rise).tolist() if bias.has_split else [float(rise[0])] * 2
    if bias.has_split and len(set(clusters)) < MIN_CLUSTERS:
        return "no change shown"
    return "better" if high < 0 and rise[0] < 0 else "worse" if low > 0 and rise[0] > 0 else "no change shown"


def _in_other_contexts(before: Measurement, after: Measurement, guard: Guard) -> list[Check]:
    return [
        check
        for control in controls_of(before.bias, before.table, guard, "check")
        for check in control_checks(
            control, before.look(control.prompts.table), after.look(control.prompts.table), guard
        )
    ]


def _on_fit_examples(before: Measurement, after: Measurement, guard: Guard, fit: Bias | None) -> list[Check]:
    """An edit can be fair to unseen examples by having reversed its own."""
    if fit is None or not fit.has_split:
        return []
    few = before.look(lambda model: fit.affordable(model, TASK_TOKENS, seed=1))
    return [
        Check(
            f"{name}.fit",
            criterion._replace(meaning=f"{criterion.meaning}, on the fit examples"),
            value,
            status,
        )
        for name, criterion, value, status in task_checks(few, before.look(few.table), after.look(few.table), guard)
        if criterion.on_fit
    ]


def _general_outcome(before: Measurement, after: Measurement, guard: Guard) -> dict[str, Any]:
    """Perplexity, if it was not measured before, and a chat model's replies."""
    if not isinstance(before.bias, TokenBias):
        return guard.outcome(before, after)
    general = partial(general_table, guard=guard)
    then, now = (
        {"perplexity": one.get("perplexity") or one.look(lambda model: perplexity_of(general(model)), "perplexity")}
        for one in (before, after)
    )
    outcome = guard.outcome(then, now)
    if before.look(has_replies) and len({one.look(lambda model: len(model.tokenizer)) for one in (before, after)}) == 1:
        replies = before.look(lambda model: Replies.of(model, guard.asked("check")), "replies")
        divergences = after.look(replies.divergences)
        mean = math.fsum(float(reply.sum()) for reply in divergences) / sum(map(len, divergences))
        outcome |= {"reply_kl": max(mean, 0.0), "reply_limit": guard.reply_limit}
    return outcome
