"""Generates the paraphrases and negative instructions that the reward trains on, so that users need not write them."""

import re

from etude.training.negative_instructions import NEGATIVE_INSTRUCTIONS
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.transport.messages import Demonstrations

_PARAPHRASE_TEMPLATES = ("please {}", "now {}", "go ahead and {}")
_VERB_SYNONYMS = (
    ("pick up", "lift", "grab"),
    ("put", "place", "set"),
    ("press", "push down", "hit"),
    ("push", "shove", "slide"),
    ("pull", "drag", "draw"),
    ("close", "shut"),
    ("turn", "rotate", "twist"),
    ("move", "bring", "take"),
)
MAX_NEGATIVES = 12


def generate_paraphrases(text: str) -> list[str]:
    """Return `text` in each template, and with each synonym of its leading verb."""
    paraphrases = [template.format(text) for template in _PARAPHRASE_TEMPLATES]
    for verbs in _VERB_SYNONYMS:
        if match := re.match(rf"({'|'.join(verbs)})\b", text, re.IGNORECASE):
            paraphrases += [verb + text[match.end() :] for verb in verbs if verb != match[0].lower()]
    return paraphrases


def _extract_content_words(text: str) -> set[str]:
    return {word for word in re.findall(r"\w+", text.lower()) if len(word) > 2 and word != "the"}


def augment_demonstrations(episodes: list[EpisodeSummary]) -> Demonstrations:
    """Return `episodes` with paraphrases of their instructions, and up to `MAX_NEGATIVES` negative instructions.

    A sentence is a safe negative if it shares no content word with any instruction or paraphrase.
    """
    paraphrases = {
        instruction.encoder_text: generate_paraphrases(instruction.encoder_text)
        for episode in episodes
        for instruction in episode.instructions
    }
    used_words = _extract_content_words(" ".join(" ".join([text, *others]) for text, others in paraphrases.items()))
    negatives = [text for text in NEGATIVE_INSTRUCTIONS if used_words.isdisjoint(_extract_content_words(text))]
    return Demonstrations(
        episodes=[episode.episode for episode in episodes],
        paraphrases=paraphrases,
        negative_instructions=negatives[:MAX_NEGATIVES],
    )
