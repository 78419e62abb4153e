"""Works out, for one prompt, how its tools are shown, how its reply is read, and what constrains it."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from warpnet.checkpoint import Config
from warpnet.checkpoint.keys import warn
from warpnet.errors import CheckpointError, InputError, UnsupportedError
from warpnet.tasks.generation import Delta
from warpnet.tasks.structured import conversation, harmony
from warpnet.tasks.structured.controls import ControlTokens
from warpnet.tasks.structured.formats import HARMONY, TAGGED, Format, detect_format
from warpnet.tasks.structured.options import Structure
from warpnet.tasks.structured.parser import Parser
from warpnet.tasks.structured.reader import Reader
from warpnet.tasks.structured.response_template import CONTENT, REASONING, TOOL_CALLS, ResponseTemplate
from warpnet.tasks.text.chat import ChatTemplate, normalized
from warpnet.tasks.text.detokenizer import Detokenizer, IncrementalDetokenizer
from warpnet.tasks.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from warpnet.engine import Constraint
    from warpnet.tasks.structured.constraint import Compiler


class _Syntax(NamedTuple):
    """A format, compiled for one tokenizer."""

    form: Format
    template: ResponseTemplate
    controls: ControlTokens


class Planner:
    """One model's formats. Any thread may use it."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        vocab_size: int,
        end_ids: Collection[int],
    ) -> None:
        self._settings, self._template = tokenizer.options.settings, template
        self._tokenizer, self._detokenizer = tokenizer, detokenizer
        self._vocab_size = vocab_size
        self._end_ids = [token for token in end_ids if token < vocab_size]
        self._compilers: dict[frozenset[int], Compiler] = {}
        self._compiling = threading.Lock()

    def render(
        self, messages: list[Any], variables: Mapping[str, Any], structure: Structure, index: int, *, continues: bool
    ) -> str:
        """The prompt for a conversation. What the chat template has no place for goes into the messages."""
        render = partial(self._template.render, index=index, continue_final_message=continues)
        if variables.get("tools") is not None:  # the caller deals with the template directly
            return render(messages, variables)
        given = [normalized(message, place, index) for place, message in enumerate(messages)]
        chat = conversation.with_parsed_arguments(given, index)
        shows_tools = bool(structure.tools) and self._template.shows_tools
        tools: Sequence[Mapping[str, Any]] = list(structure.tools)
        if detect_format(self._template.all_text) is HARMONY:
            given = chat = harmony.fitted(chat)
            tools = harmony.described(tools)
        if shows_tools:
            variables = {**variables, "tools": tools}
        describes_tools = bool(structure.tools) and not shows_tools
        if describes_tools or "tool_calls" not in self._template.text(self._template.name_for(variables)):
            uses_tools = any(message.get("tool_calls") for message in chat) or bool(structure.tools)
            given = chat = conversation.with_calls_as_text(chat, rewrite_results=uses_tools and not shows_tools)
        attempts = [chat] if chat == given else [chat, given]  # a few templates need the arguments as a text
        if describes_tools:  # and some refuse a system message
            attempts = [conversation.with_tools_described(chat, structure.tools, role) for role in ("system", "user")]
        refusals = []
        for attempt in attempts:
            try:
                return render(attempt, variables)
            except InputError as error:
                refusals.append(error)
        raise refusals[0]

    def plan_chat(self, prompt: str, structure: Structure, *, within: bool) -> tuple[Reader, Constraint | None]:
        """The reader and constraint for the reply to a rendered chat. `within` is as for `IncrementalDetokenizer`."""
        syntax = self._syntax(structure)
        lead = syntax.template.anchor.text_after_last(prompt)
        roles, constraint = {CONTENT, REASONING, *([TOOL_CALLS] if structure.tools else [])}, None
        if structure.is_constrained:
            from warpnet.tasks.structured.grammar import chat_grammar

            if not self._template.shows_tools:  # a model that never learnt to call tools would not stop calling
                structure = structure._replace(parallel_calls=False)
            reasoning = self._reasoning_state(syntax, lead)
            grammar = chat_grammar(structure, syntax.form, syntax.controls, reasoning)
            constraint = self._compile(grammar, structure, syntax.controls.spellings)
            # Then an answer that looks like reasoning is still an answer.
            if reasoning == "none" and not structure.allows_free_text:
                roles, lead = roles - {REASONING}, ""
        parser = partial(Parser, syntax.template, syntax.controls, lead, roles, structure.parameters)
        detokenizer = IncrementalDetokenizer(self._detokenizer, within)
        return Reader(parser, syntax.controls, detokenizer, parallel_calls=structure.parallel_calls), constraint

    def plan_text(self, structure: Structure) -> Constraint:
        """The constraint for the continuation of a text or of token ids."""
        from warpnet.tasks.structured.grammar import answer_rule

        return self._compile(f"start: {answer_rule(structure)}", structure, ())

    def _syntax(self, structure: Structure) -> _Syntax:
        if structure.tools and not self._template.shows_tools:
            return self._tagged  # as the tools' description asks
        if self._own and (not structure.is_constrained or _reads_what_it_writes(self._own, structure)):
            return self._own
        if structure.tools and structure.allows_free_text and not detect_format(self._template.all_text):
            if self._own:
                raise InputError(
                    "a strict tool is not supported, since WarpNet can read this model's calls but cannot constrain "
                    "them; leave out strict, or pass tool_choice='required'"
                )
            warn(
                "WarpNet does not know how this model writes tool calls, so they may stay in the content; pass "
                f"tool_choice='required', or add a response_template to {self._settings.source}"
            )
        return self._detected

    def _compiled(self, form: Format, description: Config) -> _Syntax:
        template = ResponseTemplate(description)
        return _Syntax(form, template, ControlTokens(template, self._tokenizer, self._detokenizer))

    @cached_property
    def _tagged(self) -> _Syntax:
        return self._compiled(TAGGED, Config(TAGGED.template, "WarpNet's formats"))

    @cached_property
    def _detected(self) -> _Syntax:
        form = detect_format(self._template.all_text) or TAGGED
        return self._tagged if form is TAGGED else self._compiled(form, Config(form.template, "WarpNet's formats"))

    @cached_property
    def _own(self) -> _Syntax | None:
        """The checkpoint's `response_template`, with the detected format's way to write a call."""
        if "response_template" not in self._settings:
            return None
        try:
            own = self._compiled(self._detected.form, self._settings.section("response_template"))
        except (CheckpointError, UnsupportedError) as error:
            warn(f"{error}. Replies are divided into reasoning, content and tool calls without that template")
            return None
        for field in own.template.fields:
            if field.role == REASONING and field.open and field.open.literal and field.close and field.close.literal:
                return own._replace(form=own.form._replace(reasoning=(field.open.literal, field.close.literal)))
        return own

    def _reasoning_state(self, syntax: _Syntax, lead: str) -> str:
        """Whether a constrained reply begins inside its reasoning ("open"), may reason ("optional") or not ("none")."""
        if not syntax.form.reasoning:
            return "none"
        opening, closing = syntax.form.reasoning
        if opening.strip() in lead:
            return "none" if closing.strip() in lead else "open"
        is_known = syntax is self._own or closing.strip() in self._template.all_text
        return "optional" if is_known else "none"

    def _compile(self, grammar: str, structure: Structure, controls: Collection[int]) -> Constraint:
        from warpnet.tasks.structured.constraint import Compiler
        from warpnet.tasks.structured.grammar import answer_rule, arguments_rule

        if not self._end_ids:
            raise UnsupportedError("the model has no eos_token_id, so a constrained reply could not end")
        with self._compiling:
            if (key := frozenset(controls)) not in self._compilers:
                self._compilers[key] = Compiler(self._detokenizer, self._vocab_size, self._end_ids, key)
        subjects = {}
        if structure.constrains_answer:
            name = "choices" if structure.choices else "json_schema" if structure.regex is None else "regex"
            subjects[name] = answer_rule(structure)
        schemas = structure.parameters
        for name in structure.held_tools:
            subjects[f"the schema of the tool {name!r}"] = arguments_rule(schemas[name])
        return self._compilers[key].compile(grammar, subjects)


def _reads_what_it_writes(syntax: _Syntax, structure: Structure) -> bool:
    """Whether a checkpoint's own template would understand a constrained reply, judged on samples."""
    form, (before, after) = syntax.form, syntax.form.call
    reasoning = "r".join(form.reasoning) + form.after_reasoning if form.reasoning else ""
    samples: dict[str, tuple[str, list[Any]]] = {form.before_answer + "a": ("a", [])}
    if structure.tools:
        samples[before.replace("NAME", "f") + '{"x": 1}' + after] = ("", [{"x": 1}])
    for text, expected in samples.items():
        deltas: list[Delta] = []
        parser = Parser(
            syntax.template, syntax.controls, "", (CONTENT, REASONING, TOOL_CALLS), {"f": {}}, deltas.append
        )
        parser.add_spelled(reasoning + text)
        parser.finish("")
        calls = [delta.tool_call.arguments for delta in deltas if delta.tool_call]
        if ("".join(delta.content for delta in deltas), calls) != expected:
            return False
    return True
