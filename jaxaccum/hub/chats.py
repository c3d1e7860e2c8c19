"""From a record as people save it to texts, each with the spans that are to be taught."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_KNOWN_ROLES = "system", "developer", "user", "assistant", "tool"
_FORMS = (
    "A record needs `messages`, ShareGPT's `conversations`, `prompt` and `completion`, or `text`."
)


class BadRecordError(ValueError):
    """Its message goes on from "Record 3"."""


class Text(NamedTuple):
    text: str
    taught: list[tuple[int, int]]  # Of characters.
    is_chat: bool  # A template writes all special tokens itself. A plain text needs them added.


class Reader:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.ends: re.Pattern[str] | None = None

    def texts(self, record: object) -> list[Text]:
        record = {"text": record} if isinstance(record, str) else record
        record = {"messages": record} if isinstance(record, list) else record
        if not isinstance(record, Mapping):
            raise BadRecordError(f"is a {type(record).__name__}, and not a dict. {_FORMS}")
        # A table fills in what a row does not have.
        given = {
            name: x for name, x in record.items() if x is not None and not isinstance(x, float)
        }
        tools = None if "tools" not in given else list(given["tools"])
        if name := next((x for x in ("messages", "conversations") if x in given), None):
            return list(self._of_chat(_messages(given[name], name), 0, tools))
        if {"prompt", "completion"} <= given.keys():
            prompt, answer = given["prompt"], given["completion"]
            if isinstance(prompt, str) and isinstance(answer, str):
                return [self._plain(prompt, answer)]
            prompt, answer = _messages(prompt, "prompt"), _messages(answer, "completion")
            return list(self._of_chat(prompt + answer, len(prompt), tools))
        if isinstance(given.get("text"), str):
            return [self._plain("", given["text"])]
        raise BadRecordError(f"has only {sorted(map(str, given))}. {_FORMS}")

    def _plain(self, prompt: str, answer: str) -> Text:
        if not answer.strip():
            raise BadRecordError("has no text to learn. Fill it in, or leave the record out.")
        end = self.tokenizer.eos_token or ""
        text = prompt + answer.removesuffix(end) + end
        return Text(text, [(len(prompt), len(text))], is_chat=False)

    def _of_chat(self, messages: list[Message], first: int, tools: Any) -> Iterator[Text]:
        """Each answer is taught after exactly the text that the model will be given for it.

        That makes one text of the chat, unless the template rewrites earlier turns, as one does
        that drops their thinking. A new text then begins.
        """
        answers = [i for i, x in enumerate(messages) if x["role"] == "assistant" and i >= first]
        if not answers or not answers[0]:
            raise BadRecordError(
                "has no answer to learn: an assistant's message must follow another one. Add one, "
                "or leave the record out."
            )
        text, taught = "", list[tuple[int, int]]()
        for index in answers:
            prompt = self._rendered(messages[:index], tools, add_generation_prompt=True)
            answered = self._rendered(messages[: index + 1], tools)
            _check_answer(messages[index], prompt, answered)
            if not prompt.startswith(text):
                yield Text(text, taught, is_chat=True)
                taught = []
            ending = self._ends().search(answered, len(prompt))
            text = answered[: ending.end(1)] if ending else answered
            taught.append((len(prompt), len(text)))
        yield Text(answered, taught, is_chat=True)

    def _rendered(self, messages: list[Message], tools: Any, **options: bool) -> str:
        if not self.tokenizer.chat_template:
            raise BadRecordError(
                "is a chat, but the tokenizer has no template. Set tokenizer.chat_template, load "
                "the model's chat version, or give plain texts."
            )
        try:
            return self.tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise BadRecordError(f"is refused by the model's template: {error}") from error

    def _ends(self) -> re.Pattern[str]:
        """Finds the token that ends an answer: the first of the special ones at its end."""
        if self.ends is None:
            chat = [{"role": role, "content": "."} for role in ("user", "assistant")]
            sample, added = self._rendered(chat, None), self.tokenizer.added_tokens_decoder.values()
            special = {x.content for x in added if x.special and x.content in sample}
            any_one = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
            self.ends = re.compile(rf"({any_one})(?:{any_one}|\s)*\Z")
        return self.ends


def _messages(given: Any, name: str) -> list[Message]:
    if isinstance(given, str | Mapping) or not hasattr(given, "__iter__"):
        raise BadRecordError(
            f"has a {type(given).__name__} as `{name}`, and not a list of messages."
        )
    messages = []
    for number, turn in enumerate(given):
        fields = (
            {k: x for k, x in turn.items() if x is not None} if isinstance(turn, Mapping) else {}
        )
        role = fields.pop("from", fields.get("role"))
        content = fields.pop("value", fields.get("content", "" if "tool_calls" in fields else None))
        if not isinstance(role, str) or _ROLES.get(role, role) not in _KNOWN_ROLES:
            raise BadRecordError(
                f"has the role {role!r} in message {number}. A message needs a `role` or a `from` "
                f"among {', '.join((*_KNOWN_ROLES, *_ROLES))}."
            )
        if not isinstance(content, str):
            raise BadRecordError(
                f"has no text in message {number}. It needs a `content` or a `value`."
            )
        messages.append(fields | {"role": _ROLES.get(role, role), "content": content})
    return messages


def _check_answer(message: Message, prompt: str, answered: str) -> None:
    if not (message["content"].strip() or message.get("tool_calls")):
        raise BadRecordError("has an empty answer. Fill it in, or leave the record out.")
    remedy = "Give the exact text as `prompt` and `completion`, or set another chat_template."
    if not answered.startswith(prompt):
        raise BadRecordError(
            f"cannot be taught: the template asks for an answer with {prompt[-40:]!r}, "
            "but writes a "
            f"finished one without that, as some that always think do. {remedy}"
        )
    if prompt.rstrip().endswith("<think>") and "</think>" not in answered[len(prompt) :]:
        raise BadRecordError(
            "has an answer that does not close the <think> which the template opens. Begin it with "
            "its thinking and </think>."
        )
    if "".join(message["content"].split()) not in "".join(answered.split()):
        raise BadRecordError(f"has an answer of which the template drops a part. {remedy}")
