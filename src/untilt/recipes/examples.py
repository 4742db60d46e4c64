"""The `bias` section of a recipe, and the fit and test examples that it names."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from untilt.biases import BIASES, Bias, members
from untilt.data.source import Source, SourceOrPath
from untilt.errors import InputError
from untilt.settings import Settings

# With a smaller share left, the two sets were made from the same templates on purpose.
LEAST_DISTINCT = 0.25


def kinds() -> list[type[Bias]]:
    """A class for each `kind` of a recipe."""
    return [BIASES[first] for first, *_ in members(bias.kind() for bias in BIASES).values()]


class BiasSection(Settings):
    """What is measured and edited, and on which examples."""

    fit: SourceOrPath | None = None
    """The examples that edits are fitted on. `measure` and `locate` can do with `test` alone."""
    test: SourceOrPath | None = None
    """The examples that every reported figure comes from. By default they are split off from `fit`."""
    extra: SourceOrPath | None = None
    """Further examples that join `fit` after the split, such as `bundled:gender_pairs.csv`. The report names them."""
    test_share: float = Field(0.3, gt=0, lt=1)
    """How much is split off when there is no `test`. It comes on top of `fit.limit`."""

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if self.fit is None and self.test is None:
            raise ValueError("the key 'fit' is missing.")
        return self

    @property
    def bias_classes(self) -> list[type[Bias]]:
        """Which of them it is shows only once the rows are read."""
        return [bias for bias in BIASES if isinstance(self, bias.options_class)]

    def anchored(self, folder: Path) -> Self:
        return self.model_copy(update={key: value.anchored(folder) for key, value in self if isinstance(value, Source)})

    def read_test(self, seed: int) -> Bias:
        if self.test is None:
            return self._read_own(seed)[1]
        test = self._read(self.test).sample(self.test.limit, seed)
        return test.for_testing(self.test_share, seed) if self.fit else test

    def read_fit(self, seed: int) -> Bias:
        """What is learnt from these may shape an edit, so test examples are used only if there are no others."""
        return self.read_both(seed)[0] if self.fit else self.read_test(seed)

    def read_both(self, seed: int) -> tuple[Bias, Bias]:
        """The fit and the test examples, with nothing in common."""
        fit, test = self._read_own(seed)
        if self.extra is None:
            return fit, test
        extra = apart_from(self._read(self.extra), test).sample(self.extra.limit, seed)
        fit = fit.joined(extra)
        fit.warnings.append(
            f"{len(extra):,} extra examples from {Path(self.extra.path).name} were fitted on too. "
            "Where they resemble the test examples, the figures promise too much for other data."
        )
        return fit, test

    def _read_own(self, seed: int) -> tuple[Bias, Bias]:
        if self.fit is None:
            raise InputError("bias: the key 'fit' is missing, so there is nothing to fit on.")
        whole, limit = self._read(self.fit), self.fit.limit
        if not whole.has_split:
            return whole.sample(limit, seed), self.read_test(seed) if self.test else whole.sample(limit, seed)
        if self.test is None:
            enough = whole.sample(limit and math.ceil(limit / (1 - self.test_share)), seed)
            fit, test = enough.split(self.test_share, seed)
            test.notes.append(f"No test set was named, so {len(test):,} examples were held out from the others.")
            return fit.sample(limit, seed), test
        test = self.read_test(seed)
        return apart_from(whole, test).sample(limit, seed), test

    def read_all(self) -> Bias:
        return self._read(self.fit or self.test)  # type: ignore[arg-type]

    def _read(self, source: Source) -> Bias:
        options = {key: value for key, value in self if key not in BiasSection.model_fields}
        return self.bias_classes[0].of_source(source, **options)


def apart_from(whole: Bias, test: Bias) -> Bias:
    if type(whole) is not type(test):
        raise InputError("The fit and the test examples have columns for different kinds of model.")
    fit = whole.without(test)
    if not fit.examples:
        raise InputError("Every fit example is a test example too. Leave `test` out, and a part will be held out.")
    if overlap := len(whole) - len(fit):
        fit.notes.append(f"{overlap:,} fit examples are test examples too, and were not used for fitting.")
    distinct = fit.without_near_copies(test)
    if len(distinct) < LEAST_DISTINCT * len(fit):
        fit.warnings.append(
            "Most fit examples are near-copies of test examples, so the figures hold for this wording alone."
        )
        return fit
    if alike := len(fit) - len(distinct):
        distinct.notes.append(
            f"{alike:,} fit examples are near-copies of test examples, and were not used for fitting."
        )
    return distinct
