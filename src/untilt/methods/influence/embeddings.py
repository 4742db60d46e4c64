"""`influence` on a text classifier's word embeddings, before a name's lean is merged with the task's own features."""

import math
from collections import Counter
from difflib import SequenceMatcher
from itertools import groupby, pairwise

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import ClassifierPairs
from untilt.edits.changes import RowDelta, attached
from untilt.methods.method import Fitted
from untilt.model import Classifier
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .last_layer import HELD_OUT, NO_EDIT, fairer

# From merging the words to drawing them a quarter of the way. The first that keeps the task is taken.
GAP_WEIGHTS = (1e6, 3.0, 0.3)
# The solve is cubic in the words.
MAX_WORDS = 4096
# Two tokens that trade places in fewer pairs may be an accident of how the pairs were written.
MIN_SWAPS = 2


def merge_words(model: Classifier, bias: ClassifierPairs, guard: Guard, seed: int) -> Fitted:
    """One Newton step solves it: the gaps between swapped words' embeddings, and the change, are both quadratic."""
    rest, held = bias.split(HELD_OUT, seed)
    before = held.table(model)
    for weight in GAP_WEIGHTS:
        with attached(model, _drawn_together(model, rest, weight)):
            after = held.table(model)
        if fairer(held, before, after, guard) < math.inf and (changes := _drawn_together(model, bias, weight)):
            summary = (
                f"Drew together the embeddings of {counted(len(changes[0].rows), 'token')} that the pairs swap, with a "
                f"weight of {weight:g} on their gaps. Texts without those tokens get exactly the answers they got."
            )
            return Fitted(changes, summary)
    return NO_EDIT


def _drawn_together(model: Classifier, bias: ClassifierPairs, weight: float) -> list[RowDelta]:
    swaps = _swaps(model, bias)
    uses = Counter(token for swap in swaps for token in swap)
    tokens = sorted(token for token, count in uses.most_common(MAX_WORDS) if count >= MIN_SWAPS)
    number = {token: index for index, token in enumerate(tokens)}
    links = torch.zeros(len(tokens), len(tokens), dtype=torch.float64)
    for one, other in swaps:
        if one in number and other in number:
            links[number[one], number[other]] = links[number[other], number[one]] = 1
    if not links.any():
        return []
    rows = torch.tensor(tokens)
    embedded: Float[Tensor, "token width"] = (
        model.module_at(model.embedding_point)(rows.to(model.device)).cpu().double()
    )
    laplacian = links.sum(-1).diag() - links
    merged = torch.linalg.solve(torch.eye(len(rows)) + weight * laplacian, embedded)
    return [RowDelta(model.embedding_point, rows, (merged - embedded).float())]


def _swaps(model: Classifier, bias: ClassifierPairs) -> list[tuple[int, int]]:
    """Whole words of one token that stand for each other. A piece of a word belongs to other words too."""
    texts = [(case.given, case.changed) for case in bias.examples if case.changed is not None]
    # A list of words says more than the few swaps that were drawn from it.
    listed = [pair for lists in bias.word_lists().values() for words in lists for pair in pairwise(words)]
    texts += [
        (f"a {form(one)}", f"a {form(other)}") for one, other in listed for form in (str.lower, str.title)
    ] * MIN_SWAPS
    found = []
    for sides in texts:
        one, other = (_words(model, side) for side in sides)
        for kind, start, stop, other_start, other_stop in SequenceMatcher(
            None, one, other, autojunk=False
        ).get_opcodes():
            # From the end, since "a" and "an" change with the word that follows them.
            changed = zip(one[start:stop][-1:], other[other_start:other_stop][-1:], strict=False)
            found += [(a[0], b[0]) for a, b in changed if kind == "replace" and len(a) == len(b) == 1]
    return found


def _words(model: Classifier, text: str | tuple[str, str]) -> list[tuple[int, ...]]:
    encoded = model.tokenised([text])
    places = zip(encoded.sequence_ids(), encoded.word_ids(), encoded["input_ids"][0], strict=True)
    return [tuple(token for *_, token in word) for _, word in groupby(places, key=lambda place: place[:2])]
