"""A chat whose model follows a script, and small templates in the families' manner."""

from types import SimpleNamespace

import numpy as np

from coreml_model_kit.runtime import TemplateChat


def scripted(vocabulary, raw, messages="Hi", **options):
    """The reply when the model would write `raw`, and the prompt that it got, with its markers."""
    tokenizer, seen = vocabulary.tokenizer, []
    script = [*tokenizer.encode_marked(raw), end := tokenizer.added[vocabulary.named["eos_token"]]]

    def logits(ids):
        seen.append(ids)
        scores = np.zeros(tokenizer.size)
        scores[script[min(len(ids) - len(seen[0]), len(script) - 1)]] = 1
        return scores

    decoder = SimpleNamespace(context=9999, rows=1, logits=logits)
    chat, texts, thoughts = TemplateChat(decoder, vocabulary, [end], {"temperature": 0}), [], []
    reply = chat.chat(messages, on_text=texts.append, on_thinking=thoughts.append, **options)
    assert ("".join(texts), "".join(thoughts)) == (reply.text, reply.thinking)
    pieces = (tokenizer.to_bytes([id]) or tokenizer.piece(id).encode() for id in seen[0])
    return reply, b"".join(pieces).decode()


def template(call="", *, before="", check="", prompt=""):
    """`call` writes the function `f`, and `check` may refuse the message `m`."""
    return (
        f"{before}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}"
        f"{{% for m in messages %}}{check}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        "</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{prompt}{{% endif %}}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"
