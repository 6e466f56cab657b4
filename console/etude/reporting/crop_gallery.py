"""Renders an HTML page that shows each episode's instruction with its crops."""

import base64
from html import escape

from etude_core.schema.episode_records import EpisodeSummary
from etude_core.schema.instruction import ImagePart, Instruction

_HEAD = """<!doctype html><meta charset="utf-8"><title>Crops</title>
<style>
body { font: 15px system-ui, sans-serif; margin: 1.5em }
main { display: flex; flex-wrap: wrap; gap: 0.8em }
figure { margin: 0; padding: 0.6em; width: 17em; border: 1px solid #ccc; border-radius: 6px }
figcaption { color: #666; font-size: 12px; overflow-wrap: anywhere; user-select: all }
.picture { display: inline-block; text-align: center; vertical-align: middle; font-size: 12px }
.picture img { display: block; height: 72px; margin: auto }
</style>
<h1>Crops</h1>
<p>To take a wrong one out: <code>etude illustrate --reject EPISODE</code>. An episode with none keeps its words.</p>
"""


def render_instruction_html(instruction: Instruction) -> str:
    """Return `instruction` as an HTML fragment, with its images inline."""

    def render_image(part: ImagePart) -> str:
        source = f"data:image/jpeg;base64,{base64.b64encode(part.jpeg).decode()}"
        return f'<span class="picture"><img alt="" src="{source}">{escape(part.text)}</span>'

    return " ".join(
        render_image(part) if isinstance(part, ImagePart) else escape(part.text) for part in instruction.parts
    )


def render_crop_gallery(episodes: list[EpisodeSummary]) -> str:
    """Return the page, with one figure for each of `episodes`."""
    figures = (
        f"<figure>{render_instruction_html(summary.instructions[-1])}"
        f"<figcaption>{escape(summary.episode)}</figcaption></figure>"
        for summary in episodes
    )
    return f"{_HEAD}<main>{''.join(figures)}</main>\n"
