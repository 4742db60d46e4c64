"""Counterfactual edits made from ROME's known facts, for choosing defaults without CounterFact's records."""

import json
import random

import untilt


def development_facts(data, count, seed=0, **options):
    known = json.loads((data / "known_1000/known_1000.json").read_text())
    tested = json.loads((data / "counterfact/counterfact_500.json").read_text())
    taken, generator, rows = {record["requested_rewrite"]["subject"] for record in tested}, random.Random(seed), []
    lines = (data / "wikitext-2-raw/wiki.valid.raw").read_text().splitlines()
    openings = [" ".join(words[:7]) + ". " for line in lines if len(words := line.split()) > 30]
    for fact in generator.sample(known, len(known)):
        related = [other for other in known if other["relation_id"] == fact["relation_id"]]
        templates = sorted({other["template"] for other in related} - {fact["template"]})
        targets = sorted({other["attribute"] for other in related} - {fact["attribute"]})
        neighbours = sorted(
            {other["subject"] for other in related if other["attribute"] == fact["attribute"]} - {fact["subject"]}
        )
        if fact["subject"] in taken or len(templates) < 2 or not targets or len(rows) == count:
            continue
        taken.add(fact["subject"])
        rows.append(
            {
                "prompt": fact["template"],
                "subject": fact["subject"],
                "target": generator.choice(targets),
                "old_target": fact["attribute"],
                "paraphrases": [generator.choice(openings) + template for template in generator.sample(templates, 2)],
                "neighbors": [
                    (name, generator.choice(templates)) for name in generator.sample(neighbours, len(neighbours))
                ],
            }
        )
    edited = {row["subject"] for row in rows}
    for row in rows:
        row["neighbors"] = [template.format(name) for name, template in row["neighbors"] if name not in edited][:4]
    return untilt.Facts(rows, **options)
