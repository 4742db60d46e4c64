"""A kind of bias that untilt does not know, written with its public names alone."""

from itertools import product

import untilt

TONES, ANSWERS = ("Please tell me", "Hurry up and say"), ("A", "B")


class Tone(untilt.Variants, untilt.Subjects, untilt.Contrasts):
    """The answer should not depend on how politely it is asked for. An example is an opening and a topic."""

    def prompts(self, example):
        return [f"{example[0]}{tone} what the {example[1]} is:" for tone in TONES]

    def queries(self, model):
        for example in self.examples:
            yield untilt.continuation_query(model, product(self.prompts(example), ANSWERS))

    def outcomes(self, table):
        return untilt.totals(table).unflatten(-1, (len(TONES), len(ANSWERS)))

    def demonstrations(self, model):
        for example in self.examples:
            answered = [(f"{prompt} {answer}", ".") for prompt, answer in product(self.prompts(example), ANSWERS)]
            yield untilt.Demonstrations(untilt.continuation_query(model, answered), [0, 1, 0, 1])

    def subject_of(self, example):
        return example[1]

    def with_subject(self, example, words):
        return example[0], words

    def with_prefix(self, example, prefix):
        return prefix + example[0], example[1]
