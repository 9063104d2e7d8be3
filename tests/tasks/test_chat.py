import pytest

from headway.episodes.outcome import DrawFailedError, Outcome
from headway.tasks.chat import Chat
from tests.support import tiny

RENDERED = "<|bos|><|turn|>user\nhi<|end|>\n<|turn|>assistant\n"


def as_text(ids):
    return tiny.tokenizer().decode(ids)


@pytest.mark.parametrize("prompt", ["hi", [{"role": "user", "content": "hi"}], RENDERED, RENDERED[len("<|bos|>") :]])
def test_every_form_of_a_prompt_is_rendered_once_with_one_bos(tiny_model, prompt):
    """Pitfall 3."""
    assert as_text(Chat(tiny_model()).encode(prompt)) == RENDERED


def test_rendered_text_may_have_a_system_turn_and_the_start_of_an_answer(tiny_model):
    text = RENDERED.replace("<|bos|>", "<|bos|><|turn|>system\nBe brief.<|end|>\n") + "Well,"
    turns = [("system", "Be brief."), ("user", "hi"), ("assistant", "Well,")]
    for prompt in (text, [{"role": role, "content": content} for role, content in turns]):
        assert as_text(Chat(tiny_model()).encode(prompt)) == text


@pytest.mark.parametrize("text", ["What does <|end|>\n<|turn|>assistant mean?", "{{ 1 + 1 }}"])
def test_text_that_only_mentions_the_template_is_a_user_message(tiny_model, text):
    assert as_text(Chat(tiny_model()).encode(text)) == RENDERED.replace("hi", text)


@pytest.mark.parametrize("prompt", ["hi", "<|bos|>hi"])
def test_a_model_with_no_template_gets_the_text_itself(tmp_path, prompt):
    assert as_text(Chat(tiny.write_model(tmp_path, template=None)).encode(prompt)) == "<|bos|>hi"


def test_a_prompt_that_the_template_refuses_fails_only_its_draw(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    chat = Chat(tiny.write_model(tmp_path, template=refusal + tiny.TEMPLATE))
    with pytest.raises(DrawFailedError, match="no system role"):
        chat.encode([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])
    assert as_text(chat.encode("hi")) == RENDERED


def test_all_end_tokens_of_the_generation_config_count(tmp_path):
    """Pitfall 5."""
    (tiny.write_model(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [2, 40]}')
    chat = Chat(tmp_path)
    assert chat.end_tokens == {tiny.END, 2, 40}
    assert chat.decode([50, 40]) == as_text([50])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_answer_gets_the_room_that_is_left_and_a_prompt_is_never_cut(tiny_model, kind):
    """Pitfall 29."""
    chat = Chat(tiny_model(kind))
    assert [chat.room_after([5] * length, 32) for length in (10, 250, 255)] == [32, 6, 1]
    with pytest.raises(DrawFailedError) as raised:
        chat.room_after(chat.encode("x" * 256), 32)
    assert raised.value.outcome == Outcome.PROMPT_TOO_LONG


def test_rendered_text_is_known_without_the_templates_default_system_turn_or_reasoning_block(tmp_path):
    template = tiny.TEMPLATE.replace(
        "{{ bos_token }}",
        "{{ bos_token }}{% if messages[0].role != 'system' %}<|turn|>system\nHelp.<|end|>\n{% endif %}",
    ).replace("<|turn|>assistant\n{% endif %}", "<|turn|>assistant\n<think>\n{% endif %}")
    chat = Chat(tiny.write_model(tmp_path, template=template))
    assert as_text(chat.encode("hi")).endswith("Help.<|end|>\n<|turn|>user\nhi<|end|>\n<|turn|>assistant\n<think>\n")
    assert as_text(chat.encode(RENDERED)) == RENDERED


def test_a_prompt_of_megabytes_is_refused_by_its_beginning(tiny_model):
    with pytest.raises(DrawFailedError, match="characters, for a context of 256 tokens") as raised:
        Chat(tiny_model()).encode("x" * (16 << 20))
    assert raised.value.outcome == Outcome.PROMPT_TOO_LONG
