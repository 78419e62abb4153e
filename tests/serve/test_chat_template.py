"""--chat-template."""

import pytest

from tests.serve.running import HELLO, Server
from warpnet.cli import main


def test_a_file_replaces_the_checkpoints_template_even_after_a_move(tmp_path, paths):
    (for_all := tmp_path / "lr=3.jinja").write_text("{{ bos_token }}{{ messages[0].content }}g", "utf-8-sig")
    (for_one := tmp_path / "one.jinja").write_text("{{ messages[0].content }}s\r\n", "utf-16")
    models = {name: paths[name] for name in ("parrot", "llama", "bert")} | {"one": paths["parrot"]}
    options = f"--chat-template={for_all}", f"--chat-template=one={for_one}"
    with Server(tmp_path, models, *options, rig="twin") as server:

        def reply(name):
            return server.client.chat.completions.create(model=name, messages=HELLO).choices[0].message.content

        assert (reply("parrot"), reply("one")) == ("xENDyz", "t🌞u")
        assert ["chat" in model.tasks for model in server.client.models.list()] == [True, True, False, True]
        body = {"model": "parrot", "messages": HELLO, "return_token_strs": True}
        assert server.ask("/tokenize", body).body["token_strs"] == ["<s>", "h", "i", "g"]
        for_one.unlink()
        assert server.ask("/dashboard/move", {"model": "one", "device": "cuda:0"}).body["device"] == "cuda:0"
        assert reply("one") == "t🌞u"


@pytest.mark.parametrize(
    ("model", "text", "arguments", "words"),
    [
        ("parrot", b"{{ messages }}", ["absent.jinja"], "cannot read 'absent.jinja'"),
        ("parrot", b"\xff messages", ["chat.jinja"], "in UTF-8"),
        ("parrot", b"", ["chat.jinja"], "never uses `messages`"),
        ("parrot", b"{% for message in messages %}", ["chat.jinja"], "chat.jinja cannot be run"),
        ("parrot", b"{{ messages }}", ["other=chat.jinja"], "a NAME among parrot"),
        ("parrot", b"{{ messages }}", ["chat.jinja", "chat.jinja"], "given twice"),
        ("bert", b"{{ messages }}", ["bert=chat.jinja"], "and bert does not"),
        ("bert", b"{{ messages }}", ["chat.jinja"], "none of these does"),
    ],
)
def test_a_bad_file_or_name_stops_the_start(capsys, monkeypatch, tmp_path, paths, model, text, arguments, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    (tmp_path / "chat.jinja").write_bytes(text)
    options = [f"--chat-template={argument}" for argument in arguments]
    assert main(["serve", f"-m{model}={paths[model]}", "--port=0", "--device=cpu", *options]) == 1
    assert words in capsys.readouterr().err
