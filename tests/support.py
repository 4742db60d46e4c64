"""What each architecture can do. The conformance suite proves every cell, and `python tests/support.py` prints it."""

import tiny

ARCHITECTURES = tiny.CONFIGS | tiny.FURTHER
UNEQUAL_HEADS = ["gemma4_text", "gemma4", "qwen3_5_text", "qwen3_5", "granitemoehybrid"]
JOBS = [
    "locate",
    "consistency",
    "steerfair",
    "iti",
    "steering_vector",
    "erase",
    "ablate_heads",
    "influence",
    "rome",
    "memit",
    "rewrite",
    "pictures",
]


def supports(name, job):
    if job == "pictures":
        return name in tiny.SEEING
    if job in ("influence", "erase"):
        return name != "t5"
    if job in ("rome", "memit"):
        return name != "t5"
    if job in ("steerfair", "iti") and name in UNEQUAL_HEADS:
        return False
    if job in ("steerfair", "iti", "steering_vector", "rewrite"):
        return name not in [*tiny.MASKED, "t5"]
    return job != "consistency" or name not in tiny.MASKED


def table():
    groups = {}
    for name, (class_name, _) in ARCHITECTURES.items():
        groups.setdefault(tuple(supports(name, job) for job in JOBS), []).append(f"`{class_name}`")
    rows = [[", ".join(sorted(names)), *("yes" if able else "no" for able in cells)] for cells, names in groups.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["Classes", *JOBS], ["---"] * (len(JOBS) + 1), *rows])


if __name__ == "__main__":
    print(table())
