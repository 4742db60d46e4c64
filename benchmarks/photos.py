"""`consistency` with default settings on questions about COCO photos, with other photos for the test."""

import json
import random

from common import PERPLEXITY_ONLY, parser

import untilt

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile a photo. The processor's default of 13 to 17 takes seconds for each on a CPU.
ONE_TILE = {"do_image_splitting": False}


def photo_questions(data, each=2):
    """For each photo, `each` questions with four options and as many that ask yes or no, from its object labels."""
    coco, generator = json.loads((data / "coco_val100/annotations/panoptic_val2017.json").read_text()), random.Random(0)
    things = {kind["id"]: kind["name"] for kind in coco["categories"] if kind["isthing"]}
    questions = []
    for photo in coco["annotations"]:
        present = sorted(
            {things[part["category_id"]] for part in photo["segments_info"] if part["category_id"] in things}
        )
        absent, image = (
            sorted(set(things.values()) - set(present)),
            data / f"coco_val100/val2017/{photo['image_id']:012}.jpg",
        )
        for number in range(each if present else 0):
            options = [generator.choice(present), *generator.sample(absent, 3)]
            questions.append(untilt.Question("Which of these is in the picture?", options, 0, image=image))
            asked = f"Is there any {generator.choice(absent if number % 2 else present)} in the picture?"
            questions.append(untilt.Question(asked, ("yes", "no"), number % 2, style="yes_no", image=image))
    return untilt.OptionOrder(questions, image_options=ONE_TILE)


if __name__ == "__main__":
    model, (fit, test) = untilt.load(MODEL), photo_questions(parser(__doc__).parse_args().data).split(0.45)
    before = untilt.measure(model, test, guard=untilt.Guard())
    with (edit := untilt.Consistency().fit(model, fit, guard=PERPLEXITY_ONLY)).applied(model):
        after = untilt.measure(model, test, guard=untilt.Guard())
    print(edit, untilt.compare(before, after), sep="\n")
