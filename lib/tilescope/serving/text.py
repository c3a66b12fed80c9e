"""A checkpoint's tokenizer and chat template."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

from tilescope.serving.checkpoint import INSTALL, Checkpoint, read_settings
from tilescope.spec.errors import InputError

MAX_TEXT = 1 << 24  # characters


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(f"to turn text into tokens, {INSTALL}") from None
        folder, self._name = checkpoint.folder, checkpoint.model.name
        recipe = read_settings(folder / "tokenizer.json") | {"padding": None, "truncation": None}
        try:
            tokenizer: Any = Tokenizer.from_str(json.dumps(recipe))
        except Exception:  # tokenizers raises nothing narrower
            raise InputError(
                f"{self._name} has no tokenizer.json that can be read; download it again"
            ) from None
        self._tokenizer = (
            tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        )  # since release 1
        settings, file = read_settings(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        self._template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
        self._marks = {
            name: mark.get("content") if isinstance(mark, dict) else mark
            for name in ("bos_token", "eos_token")
            if (mark := settings.get(name))
        }
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )

    def encode(self, text: str, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message, if the checkpoint has a template for one."""
        if len(text) > MAX_TEXT:
            raise InputError(f"the text has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
        text = text.encode(errors="replace").decode()  # a terminal may pass on bytes that are not text
        chat = chat and isinstance(self._template, str)
        return list(
            self._tokenizer.encode(self._as_message(text) if chat else text, add_special_tokens=not chat).ids
        )

    def decode(self, tokens: Sequence[int], finished: bool = True) -> str:
        """Until it is `finished`, a character of which only some bytes have come is held back."""
        text = str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
        return text if finished else text.rstrip("\ufffd")

    def _as_message(self, text: str) -> str:
        def refuse(reason: str) -> NoReturn:
            raise ValueError(reason)

        try:
            return self._jinja.from_string(str(self._template)).render(
                messages=[{"role": "user", "content": text}], add_generation_prompt=True,
                raise_exception=refuse, strftime_now=datetime.now().strftime, **self._marks,
            )  # fmt: skip
        except Exception as error:  # a template may fail in any way
            raise InputError(f"the chat template of {self._name} failed ({error}); turn chat off") from None
