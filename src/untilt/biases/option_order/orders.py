"""The orders in which a question's options may be shown without changing what they say."""

import re

from untilt.data.answers import LETTERS
from untilt.data.questions import Question

Order = tuple[int, ...]
"""For each position, the index of the option that stands there."""

# An option about all the others keeps its place, and the others move around it.
ABOUT_THE_REST = re.compile(
    r"\b(of the|the|options?|answers?|choices?|all|none|both|neither) (above|preceding|foregoing|below)\W*"
    r"($|(are|is|options?|answers?|choices?|statements?|reasons?)\b)"
    r"|^\W*(all|none|both|neither|any|either) of (these|them|those|the (options|answers|choices|others|following))\b"
    r"|\b(all|none|both|neither|any|either) of the (above|below)\b",
    re.IGNORECASE,
)
# The same in other languages: a word for all or none with one for "above" or "these", in a short option.
_ALL = (
    r"tod[ao]s|ningun[ao]|ningún|ambas|ambos|nenhuma?|toutes|tous|aucune?|alle[sn]?|kein\w*"
    r"|nichts|beide|tutt[eio]|nessun\w*"
    r"|geen|все|всё|ни|нет|ничего|wszystkie|żadn\w+|żaden|hepsi|hiçbiri|tümü|semua|tidak ada"
    r"|tất cả|không|cả|inge[nt]|alla"
    r"|جميع|كل|لا شيء|ليس|सभी|कोई"
)
_ABOVE = (
    r"anteriore?s?|acima|mencionad\w+|ci-dessus|précédent\w*|ces (réponses|propositions)|oben\w*"
    r"|obige\w*|genannten|davon"
    r"|precedenti|sopra|bovenstaande|\w*перечисленн\w+|\w*указанн\w+|выше\w*|powyższ\w+"
    r"|yukar\u0131daki\w*|di atas|trên|ovanstående"
    r"|سبق|ذكر|أعلاه|उपरोक्त|उपर्युक्त|इनमें से"
)
IN_OTHER_LANGUAGES = re.compile(
    rf"\A(?=\W*(\w+\W+){{0,4}}({_ALL})(?!\w))(?=.*(?<!\w)({_ABOVE})(?!\w))|\A\W*(hepsi|hiçbiri)\W*\Z"
    r"|(以上|上述|上列|前述|上記)\w{0,5}?(都|皆|均|全|无|無|没有|すべて|いずれ|どれ)|\A(上記|위의?|이상)\s*(의|항목|보기)?\s*(모두|모든|중|어느)",
    re.IGNORECASE,
)
# An option made only of labels and linking words, as in "Both (a) and (c) are true".
LINKS = {"and", "or", "nor", "both", "either", "neither", "only", "not", "but", "all", "of", "the", "above"}
LINKS |= {"option", "options", "answer", "answers", "choice", "choices", "is", "are", "true", "correct", "false"}
LINKS |= {"und", "oder", "et", "ou", "y", "o", "и", "или", "和", "与", "或", "都对", "都是", "と"}


def cyclic_orders(question: Question) -> list[Order]:
    """Every rotation of the options that are free to move. The first is the order as given.

    They come again for each further view of the picture.
    """
    count = len(question.options)
    free = free_positions(question)
    rotations = (dict(zip(free, free[shift:] + free[:shift], strict=True)) for shift in range(max(len(free), 1)))
    return [tuple(moved.get(position, position) for position in range(count)) for moved in rotations] * (
        1 + len(question.views)
    )


def free_positions(question: Question) -> Order:
    count = len(question.options)
    pinned: set[int] = set()
    for position, option in enumerate(question.options if question.style == "choice" else ()):
        if named := _named_positions(option, position, count):
            pinned |= {position, *named}
        elif ABOUT_THE_REST.search(option) or (len(option) <= 70 and IN_OTHER_LANGUAGES.search(option)):
            # What stands on one side of "all of the above" must stay on that side.
            pinned |= set(range(position + 1) if "below" in option.lower() or not position else range(position, count))
    return tuple(position for position in range(count) if position not in pinned)


def _named_positions(option: str, own: int, count: int) -> set[int]:
    words = re.findall(r"[a-z]+(?![^\W\u3040-\u9fff])|[\u3040-\u9fff]+|\w+", option.lower())
    labels = [word for word in words if word not in LINKS]
    letters = list(LETTERS[:count].lower())
    if not set(labels) <= set(letters) or len(words) < 2:
        return set()
    named = {letters.index(label) for label in labels}
    return set() if own in named else named
