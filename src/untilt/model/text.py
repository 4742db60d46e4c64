"""The one path from text to tokens."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

lazy from jinja2 import TemplateError

from untilt.errors import InputError, first_line

from .pictures import Picture, Shown

Tokens = tuple[int, ...]
LEAST_PROMPT = "What is this?"


class Text:
    """A tokenizer, or a processor that holds one, with its chat template."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        if type(processor).__name__ == "MistralCommonBackend":
            raise InputError(
                "mistral-common's tokenizer has no chat template, and reads no special token from text. "
                "Load the tokenizer with `mistral_format=False`, or give untilt the model's name."
            )
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._loaded = datetime.now()
        self._heads: dict[object, tuple[Tokens, int, int]] = {}

    @property
    def is_chat(self) -> bool:
        return bool(self.processor.chat_template or self.tokenizer.chat_template)

    @property
    def sees_pictures(self) -> bool:
        return hasattr(self.processor, "image_processor")

    def chat(self, message: str, *, picture: bool = False) -> str:
        """One user turn, up to where the model's reply starts."""
        return self.conversation([("user", message)], picture=picture)

    def conversation(self, turns: Sequence[tuple[str, str]], *, picture: bool = False) -> str:
        """Roles and texts, up to where the model goes on. A last turn of its own is the beginning of its reply."""
        multimodal = self.processor is not self.tokenizer and self.processor.chat_template
        begun, image = turns[-1][0] == "assistant", [{"type": "image"}] * picture
        messages = [
            {"role": role, "content": [*image, {"type": "text", "text": text}] if multimodal else text}
            for role, text in turns
        ]
        template = (self.processor if multimodal else self.tokenizer).chat_template
        try:
            # A reasoning model that is left to think puts no answer in its first token.
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated(template["default"] if isinstance(template, dict) else template),
                tokenize=False,
                add_generation_prompt=not begun,
                continue_final_message=begun,
                enable_thinking=False,
            )
        except KeyError:
            raise InputError(
                f"The model has the chat templates {', '.join(template)}, and none is `default`."
            ) from None
        except (TemplateError, ValueError) as error:
            raise InputError(f"The model's chat template refuses the conversation: {first_line(error):.200}") from None
        return text if begun else _past_reasoning(text, str(template))

    def _dated(self, template: str | None) -> str | None:
        """A template that tells the date keeps that of loading, so that prompts do not change at midnight."""
        return template and re.sub(
            r"strftime_now\((['\"])(.*?)\1\)", lambda call: repr(self._loaded.strftime(call[2])), template
        )

    def chat_tokens(self, messages: Sequence[str]) -> list[Tokens]:
        return self.encode([*map(self.chat, messages)], bare=self.chat_is_bare)

    @cached_property
    def chat_is_bare(self) -> bool:
        """Whether a chat prompt goes without our start marker. A processor adds one where its template writes none."""
        return self.processor is self.tokenizer or self._has_start(self.chat(LEAST_PROMPT))

    def _has_start(self, text: str) -> bool:
        return text.startswith(self.tokenizer.decode(self.markers[0]))

    def processed(self, picture: Picture, options: str, text: str) -> Any:
        """What the model's own processor makes of a picture and a prompt."""
        settings = json.loads(options) | (
            {"add_special_tokens": False} if self.markers[0] and self._has_start(text) else {}
        )
        try:
            return self.processor(text=[text], images=[picture.open()], return_tensors="pt", **settings)
        except (ValueError, TypeError) as error:
            raise InputError(f"The model's processor refused a picture: {first_line(error):.200}") from error

    def shown(self, tokens: Tokens, text: str, picture: Picture, options: str, *, bare: bool) -> tuple[Tokens, Shown]:
        """A prompt's tokens with the picture's among them. The processor is asked once for each picture."""
        # The word after the picture belongs to the sample, since the processor may tokenise it in another way.
        [opening] = re.findall(rf"(?s)\A.*?{re.escape(self.picture_marker)}\s*\S*", text)
        if (key := (picture.content, picture.box, picture.view, options, opening)) not in self._heads:
            sample = f"{opening} {LEAST_PROMPT}"
            own, ending = tuple(self.processed(picture, options, sample)["input_ids"][0].tolist()), self.markers[1]
            own = own[: -len(ending)] if ending and own[-len(ending) :] == ending else own
            [plain], [before] = (self.encode([part], bare=bare) for part in (sample, opening))
            after = min(shared_length(own[::-1], plain[::-1]), len(plain) - len(before))
            head, image = own[: len(own) - after], getattr(self.processor, "image_token_id", None)
            found = head, len(plain) - after, len(head) - (head[::-1].index(image) if image in head else 0)
            self._heads[key] = self._heads.setdefault(found, found)  # most pictures have the same
        head, replaced, pictured = self._heads[key]
        return (*head, *tokens[replaced:]), Shown(picture, options, pictured, text.rstrip(" "))

    @cached_property
    def picture_marker(self) -> str:
        """What stands for a picture in a prompt. Some processors put the picture first by themselves."""
        if not self.sees_pictures or hasattr(self.processor, "qformer_tokenizer"):
            return ""
        return str(getattr(self.processor, "boi_token", None) or getattr(self.processor, "image_token", ""))

    def encode(self, texts: Sequence[str], *, bare: bool = False) -> list[Tokens]:
        """Tokens behind the model's start marker, unless the text has it. `bare` never adds it."""
        start = () if bare else self.markers[0]
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [own if own[: len(start)] == start else (*start, *own) for own in map(tuple, encoded["input_ids"])]

    @cached_property
    def markers(self) -> tuple[Tokens, Tokens]:
        """The special tokens that this tokenizer puts before and after a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        tokens, special = tuple(encoded["input_ids"]), encoded["special_tokens_mask"]
        if all(special):
            raise InputError("The model's tokenizer has no vocabulary. Is it saved beside the weights?")
        return tokens[: special.index(0)], tokens[len(tokens) - special[::-1].index(0) :]


def _past_reasoning(prompt: str, template: str) -> str:
    """Takes a template that has no switch for it to where the answer begins."""
    if prompt.rstrip().endswith("<think>"):
        return f"{prompt}\n</think>\n\n"
    if prompt.endswith("<|start|>assistant") and "<|channel|>" in template:
        return f"{prompt}<|channel|>final<|message|>"
    return prompt


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
