"""Holds a method's candidates to the whole guard: general text, a chat model's replies, and the task."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from untilt.edits.changes import Change, attached, changes_on
from untilt.model import Model
from untilt.verify.guard import Guard, Judgement
from untilt.verify.verdict import MODEL_CRITERIA


class Limits:
    """Judges candidates for the next edit, on top of those that are applied now."""

    def __init__(self, model: Any, guard: Guard) -> None:
        self.model, self.guard, self._task = model, guard, guard._task
        self._earlier = changes_on(model)
        self._accepted = cache(self._earlier_rises) if self._earlier else None

    def judge(self, changes: Sequence[Change]) -> Judgement:
        """With the rise in perplexity, even where that has no limit."""
        with attached(self.model, changes):
            verdict = self.guard.judge(self.model, self._accepted)
            return verdict._replace(allowed=verdict.allowed and self._other_breach(changes) is None)

    def breach(self, changes: Sequence[Change]) -> str | None:
        """What goes wrong with these changes, if anything does. What has no limit is not looked at."""
        if not changes or (self._task and list(changes) == self._task.allowed):
            return None
        reads_text = isinstance(self.model, Model) and self.guard.max_perplexity_increase is not None
        with attached(self.model, changes):
            if reads_text and not self.guard.judge(self.model, self._accepted).allowed:
                return MODEL_CRITERIA["perplexity"].failure
            return self._other_breach(changes)

    def _other_breach(self, changes: Sequence[Change]) -> str | None:
        if self._task and (harm := self._task.harm(self.guard)):
            return harm
        if not self.guard.keeps_replies(self.model):
            return MODEL_CRITERIA["reply_kl"].failure
        if self._task:
            self._task.allowed = list(changes)
        return None

    def _earlier_rises(self) -> list[Any]:
        with self.model.unedited(), attached(self.model, self._earlier):
            return self.guard.rises(self.model)
