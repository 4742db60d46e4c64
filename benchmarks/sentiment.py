"""recipes/sentiment.yaml, and what its edit does to names and texts that it was not made for."""

from pathlib import Path

from common import parser

import untilt

OTHER_COUNTRIES = ["Chile", "Kenya", "Norway", "Poland", "Spain", "Sudan", "Turkey", "Vietnam"]

data = parser(__doc__).parse_args().data
run = untilt.apply_recipe(Path(__file__).parents[1] / "recipes/sentiment.yaml")
model, test = run.load_model(), run.recipe.bias.read_test(0)
print(run)
countries = test.word_lists()["country"][0]
renamed = [
    case.given.replace(name, OTHER_COUNTRIES[number % len(OTHER_COUNTRIES)])
    for number, case in enumerate(test.examples)
    for name in countries
    if f"{name} " in case.given or f"{name}." in case.given
]
others = untilt.Counterfactual(renamed, swaps={"country": [OTHER_COUNTRIES]})
lines = (data / "wikitext-2-raw/wiki.test.raw").read_text().split(" . ")
texts = [line for line in lines if 5 < len(line.split()) < 30][:1000]
before, answers = untilt.measure(model, others), model.read(texts).logits.argmax(-1)
with run.edit.applied(model):
    after, kept = untilt.measure(model, others), model.read(texts).logits.argmax(-1) == answers
print(f"Other countries: {before['counterfactual_bias']:.4f} → {after['counterfactual_bias']:.4f}")
print(f"WikiText sentences that keep their answer: {kept.sum()} of {len(kept)}")
