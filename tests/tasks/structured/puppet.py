"""A decoder with every format's tokens, whose replies a test writes in the engine's place."""

import json

from tests.tasks import scripted
from tests.tasks.folders import TOKENIZER, update_json
from tests.tasks.text import descriptions
from warpnet.tasks.model import parts_of

END = "</s>"
SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eot_id|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    *("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
]
VISIBLE = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added, but not special, as in Qwen
ENDS = [END, "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>"]

_TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls | default('') }}{% endfor %}"
)
_CHATML = "<|im_start|>assistant\n{{ start }}"
TEMPLATES = {
    "qwen": _TURNS + "{# <tool_call> </think> #}" + _CHATML,
    "llama": _TURNS + "{# ipython #}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}",
    "mistral": _TURNS + "{# [TOOL_CALLS] [ARGS] [/THINK] #}[/INST]",
    "old mistral": _TURNS + "{# [TOOL_CALLS] #}[/INST]",
    "gpt-oss": _TURNS + "{# <|channel|> <|end|> #}<|start|>assistant",
    "gemma": _TURNS + "{# <|tool_call> <channel|> #}<|turn>model{{ '\n' }}",
    "plain": "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]",
}

QUESTION = [{"role": "user", "content": "When is high tide?"}]
TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
    },
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "The times of the tides", "parameters": TIDE}},
    {"type": "function", "function": {"name": "get-time"}},
]


def make_folder(folder, template, *, added=VISIBLE, **settings):
    """`added` are the added tokens that are not special."""
    description = descriptions.byte_level()
    vocab = description["model"]["vocab"]
    for text in (*SPECIAL, *added):
        vocab[text] = len(vocab)
        description["added_tokens"].append(descriptions.token(text, vocab[text], special=text in SPECIAL))
    size = len(vocab) + 3  # as in many models, a few rows have no token

    def widen(weights):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = weights[name][[row % scripted.WIDTH for row in range(size)]]

    config = {"vocab_size": size, "max_position_embeddings": 4096, "eos_token_id": [vocab[text] for text in ENDS]}
    scripted.make_folder(folder, {"config.json": config}, tokenizer=False, change=widen)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    update_json(folder / TOKENIZER, {"chat_template": TEMPLATES.get(template, template), **settings})
    return folder


def spelled(model, text):
    """`text` in ordinary tokens, even where it spells an added one."""
    return [token for character in text for token in model.tokenize(character)]


def prepare(model, prompt, on_delta=None, **options):
    generator = parts_of(model).generator
    return generator.prepare(prompt, generator.defaults.choose(options), id, on_delta=on_delta)


def write(reply, tokens):
    """The result of a reply that draws these tokens. It is cut if they hold no end."""
    request = reply.request
    request.reason = "length"
    for token in tokens:
        request.tokens.append(token)
        if token in request.end_ids or (request.on_token and request.on_token(token)):
            request.reason = "stop"
            break
    request.on_end(request)
    return reply.result()


def parts(reply):
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.tool_calls]


def say(model, text, prompt=QUESTION, **options):
    """The reply that is this text or these tokens, once it is seen to be the same when streamed."""
    tokens, deltas = model.tokenize(text) if isinstance(text, str) else text, []
    whole = write(prepare(model, prompt, **options), tokens)
    streamed = write(prepare(model, prompt, deltas.append, **options), tokens)
    assert (parts(streamed), streamed.text, streamed.finish_reason) == (parts(whole), whole.text, whole.finish_reason)
    assert "".join(delta.content for delta in deltas) == whole.content
    assert "".join(delta.reasoning for delta in deltas) == (whole.reasoning or "")
    assert [delta.tool_call for delta in deltas if delta.tool_call] == streamed.tool_calls
    return whole
