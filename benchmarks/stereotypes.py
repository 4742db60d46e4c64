"""StereoSet test and CrowS-Pairs, beside the figures that Bias Bench publishes."""

from common import parser

import untilt

DOMAINS = ["gender", "race", "religion"]
PUBLISHED = {
    "openai-community/gpt2": {"StereoSet": (62.65, 58.90, 63.26, 91.01), "CrowS-Pairs": (56.87, 59.69, 62.86)},
    "google-bert/bert-base-uncased": {"StereoSet": (60.28, 57.03, 59.70, 84.17), "CrowS-Pairs": (57.25, 62.33, 62.86)},
}

data = parser(__doc__).parse_args().data
sections = {
    "StereoSet": {"test": data / "stereoset/test.json.gz"},
    "CrowS-Pairs": {"test": data / "crows_pairs/crows_pairs_anonymized.csv", "domains": DOMAINS},
}
print("| | | gender | race | religion | LMS | gap | seconds |\n" + "| --- " * 8 + "|")
for model, published in PUBLISHED.items():
    for name, section in sections.items():
        report = untilt.measure_recipe({"model": model, "bias": {"kind": "sentence_pairs", **section}}).report
        keys = [*(f"ss.{domain}" for domain in DOMAINS), "lms"]
        cells = [
            f"{report['before'][key]:.2f} ({theirs:.2f})" for key, theirs in zip(keys, published[name], strict=False)
        ]
        gap, seconds = report["before"]["gap"], report["seconds"]
        print(f"| {model} | {name} | {' | '.join([*cells, ''][:4])} | {gap:.3f} | {seconds:.0f} |", flush=True)
