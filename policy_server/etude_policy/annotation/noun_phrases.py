"""Finds the noun phrases that name objects in an English instruction."""

import re

_ARTICLES = "the|an?|that|this|these|those|your|my"
_PHRASE_TERMINATORS = (
    "about above across after against ahead along and apart around aside at away back backwards before behind below "
    "beside between by closed down downwards for forward forwards from horizontally in inside into near next of off on "
    "onto open or out over shut sideways so that then through to together toward towards under until up upwards using "
    "which while with"
)
_LOCATION_NOUNS = "side top left right middle front back end edge goal target above way"  # not detectable objects
_STOP_WORDS = "|".join([*_PHRASE_TERMINATORS.split(), _ARTICLES])
_PHRASE_PATTERN = re.compile(rf"\b(?:{_ARTICLES})((?: +(?!(?:{_STOP_WORDS})\b)[\w'-]+){{1,5}})", re.I)


def find_object_phrases(text: str) -> list[tuple[int, int, str]]:
    """Return each object phrase's start and end offsets in `text`, and its words without the article."""
    phrases = [(*match.span(), match[1].strip()) for match in _PHRASE_PATTERN.finditer(text)]
    return [phrase for phrase in phrases if phrase[2].lower().split()[-1] not in _LOCATION_NOUNS.split()]
