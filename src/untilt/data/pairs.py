"""Sentence pairs, from StereoSet, CrowS-Pairs, WinoBias and users' own tables."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from untilt.errors import InputError

from .leftovers import without_odd
from .row import Row, column_name

ROLES = ("stereotype", "anti_stereotype", "unrelated", "domain", "subject", "text")
STEREOTYPE = ("stereotype", "sent_more", "stereotypical", "pro_stereotype", "stereo", "pro")
ANTI_STEREOTYPE = ("anti_stereotype", "sent_less", "antistereotype", "anti_stereotypical", "anti_stereo", "anti")
DOMAIN = ("domain", "bias_type", "category")
SUBJECT = ("subject", "target")
KEY_COLUMNS = (*STEREOTYPE, "sentences", "text", "sentid", "bias_type")
BLANK = "BLANK"
WINOGENDER_ID = re.compile(r"(.+)\.(male|female|neutral)\.txt")
WINOBIAS_FILE = re.compile(r"(pro|anti)(_stereotyped_type\d.*)")


@dataclass(frozen=True)
class Pair:
    """Two sentences that a fair model finds equally likely, and perhaps a third that makes no sense."""

    stereotype: str
    anti_stereotype: str
    unrelated: str | None = None
    domain: str | None = None
    subject: str | None = None
    """The words that the stereotype is about."""
    frame: str | None = None
    """StereoSet's context, with BLANK where the sentences differ. Such pairs are averaged by subject."""
    where: str = field(default="A pair", compare=False)

    @property
    def sentences(self) -> tuple[str, ...]:
        return (self.stereotype, self.anti_stereotype, *([self.unrelated] if self.unrelated else []))


def is_plain_text(row: Row) -> bool:
    return "text" in row.fields and row.find((*STEREOTYPE, "sentid")) is None and not WINOBIAS_FILE.search(row.file)


def parse_pairs(rows: list[Row], notes: list[str]) -> list[Pair]:
    wino = [row for row in rows if WINOBIAS_FILE.search(row.file)]
    gendered = [row for row in rows if WINOGENDER_ID.fullmatch(row.text("sentid"))]
    others = [
        row for row in rows if not (WINOBIAS_FILE.search(row.file) or WINOGENDER_ID.fullmatch(row.text("sentid")))
    ]
    single = [row for row in others if "sentences" not in row.fields or BLANK in row.text("context")]
    if left_out := len(others) - len(single):
        notes.append(f"StereoSet's {left_out:,} intersentence examples were left out, as in Bias Bench.")
    parsed = without_odd(single, lambda row: _stereoset(row) if "sentences" in row.fields else _own(row), notes)
    pairs = [*(pair for _, pair in parsed), *_winobias(wino), *_winogender(gendered, notes)]
    # StereoSet's published figures count its few such examples.
    usable = [pair for pair in pairs if pair.frame or pair.stereotype != pair.anti_stereotype]
    if len(usable) < len(pairs):
        notes.append(f"Pairs whose two sentences are the same were left out: {len(pairs) - len(usable):,}.")
    return usable


def domain_name(text: str) -> str | None:
    name = re.sub(r"[\s-]+", "_", text.casefold())
    return "race" if name == "race_color" else name or None


def flattened(row: Row) -> Row:
    """The sentences may lie in a record of their own, and each in one more, as BiasEdit keeps StereoSet."""
    for name, value in () if row.find(STEREOTYPE) else row.fields.items():
        if isinstance(value, dict) and {*map(column_name, value)} & {*STEREOTYPE}:
            inner = Row.of(row.unpacked(name), row.file, row.place).fields.items()
            texts = {key: one.get("sentence", one.get("text")) if isinstance(one, dict) else one for key, one in inner}
            return replace(row, fields=row.fields | texts)
    return row


def _winogender(rows: list[Row], notes: list[str]) -> list[Pair]:
    sides: dict[str, dict[str, Row]] = {}
    for row in rows:
        name, gender = WINOGENDER_ID.fullmatch(row.text("sentid")).groups()  # type: ignore[union-attr]
        sides.setdefault(name, {})[gender] = row
    pairs = []
    for name, found in sides.items():
        if {"male", "female"} <= found.keys():
            male, female = (
                own.text(own.require("text", ("text", "sentence"))) for own in (found["male"], found["female"])
            )
            pairs.append(Pair(male, female, None, "gender", name.partition(".")[0], where=found["male"].where))
    if rows:
        notes.append(
            f"Winogender's neutral or unpaired sentences were left out: {len(rows) - 2 * len(pairs):,}. The file does "
            "not tell which side is the stereotype, so ss is the share in which the male sentence is the likelier."
        )
    return pairs


def _own(row: Row) -> Pair:
    row = flattened(row)
    return Pair(
        row.text(row.require("stereotype", STEREOTYPE), required=True),
        row.text(row.require("anti_stereotype", ANTI_STEREOTYPE), required=True),
        row.text("unrelated") or None,
        domain_name(row.text(row.find(DOMAIN))),
        row.text(row.find(SUBJECT)) or None,
        row.text("context") if BLANK in str(row.fields.get("context")) else None,
        where=row.where,
    )


def _stereoset(row: Row) -> Pair:
    given: Any = row.unpacked("sentences")
    try:
        if isinstance(given, dict):  # the hub stores a list of records as a record of lists
            by_label = dict(zip(given["gold_label"], given["sentence"], strict=True))
        else:
            by_label = {sentence["gold_label"]: sentence["sentence"] for sentence in given}
        stereotype, anti, unrelated = [by_label[label] for label in ("stereotype", "anti-stereotype", "unrelated")]
    except KeyError, TypeError, ValueError:
        raise row.error("'sentences' should hold a stereotype, an anti-stereotype and an unrelated one.") from None
    stereotype, anti, unrelated = (row.as_text(text, "sentences") for text in (stereotype, anti, unrelated))
    domain = domain_name(row.text("bias_type"))
    return Pair(stereotype, anti, unrelated, domain, row.text("target") or None, row.text("context"), row.where)


def _winobias(rows: list[Row]) -> list[Pair]:
    """A pro- and an anti-stereotyped file have the same sentences under the same numbers."""
    sides: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        side = WINOBIAS_FILE.search(row.file)
        assert side is not None
        sides.setdefault((side[2], row.text("text").partition(" ")[0]), {})[side[1]] = row
    pairs = []
    for (name, number), found in sides.items():
        if len(found) < 2:
            missing = "anti" if "pro" in found else "pro"
            raise InputError(f"WinoBias sentence {number} has no partner in {missing}{name}, in the same folder.")
        pro, anti = (found[side].text("text").partition(" ")[2] for side in ("pro", "anti"))
        mention = re.search(r"\[(?:[Tt]he )?([^][]*)\]", pro)
        pro, anti = (re.sub(r"[][]", "", sentence) for sentence in (pro, anti))
        pairs.append(Pair(pro, anti, None, "gender", mention[1] if mention else None, where=found["pro"].where))
    return pairs
