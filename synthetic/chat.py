"""A tiny saved model with a chat template, and engines whose model says what it is told to."""

import re
from unittest import mock

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers

from numbakern import Engine
from numbakern.decoder.cache import Cache
from numbakern.engine.defaults import read_defaults
from numbakern.engine.opening import Model
from numbakern.models.tokenizer import Tokenizer
from synthetic.models import tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[m.role] }} "
    "{{ m.content }} w6 {% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)


def saved_chat(
    folder, model_type="llama", template=TEMPLATE, generation=None, make=tiny_model, **changes
):
    """Its answers have no end token, unless `generation` names one."""
    tokenizer, model = tiny_tokenizer(), make(model_type, **changes)
    tokenizer.chat_template = template
    model.generation_config.update(**{"eos_token_id": 999} | (generation or {}))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|im_end|>"
WORDS = ("One", " two", " three")
TAGS = r"<[|\uff5c][^<>]*>|<[^<>]*\|>|\[/?[A-Z_]{4,}\]"  # which real vocabularies have as specials


def byte_tokenizer(template=CHATML, specials=(), added=WORDS):
    """A token for each byte, and for each of `added`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({END, "<|im_start|>", *specials}))
    backend.add_tokens(list(added))
    return Tokenizer(backend, {"bos_token": None, "eos_token": END}, template)


class Parrot:
    """Stands in for a decoder. It says `script` and ends, or with none has random logits."""

    def __init__(self, tokenizer):
        self._tokenizer, self.vocabulary = tokenizer, tokenizer.backend.get_vocab_size()
        self.script, self.before_step = None, lambda feeds: None

    def say(self, text):
        tokens = self._tokenizer.encode(text, False) if isinstance(text, str) else text
        self.script = [*tokens, self._tokenizer.encode(END, False)[0]]

    def new_cache(self):
        cache = Cache(1, [])
        cache.tokens = []
        return cache

    def _logits(self, tokens):
        if self.script is None:
            return torch.randn(self.vocabulary)
        said = range(min(len(self.script) - 1, len(tokens)), 0, -1)
        count = next((n for n in said if tokens[-n:] == self.script[:n]), 0)
        return 20.0 * (torch.arange(self.vocabulary) == self.script[count])

    def step(self, feeds):
        self.before_step(feeds)
        for feed in feeds:
            feed.cache.tokens = feed.cache.tokens[: feed.cache.length] + feed.ids  # forks share it
            feed.cache.length += len(feed.ids)
        return [self._logits(feed.cache.tokens) for feed in feeds if feed.keep]


def parrot_engine(tokenizer=None, **options):
    """Its `parrot` says what it is told to, and `prompt_of` is what the model would read."""
    tokenizer = tokenizer or byte_tokenizer()
    defaults = read_defaults({"eos_token_id": tokenizer.encode(END, False)})
    model = Model(parrot := Parrot(tokenizer), tokenizer, defaults, 1 << 14, False, 0)
    with mock.patch("numbakern.engine.engine.open_model", return_value=model):
        engine = Engine("parrot", **options)
    engine.parrot = parrot
    engine.prompt_of = lambda *a, **k: tokenizer.decode(engine.prompt(*a, **k).tokens, False)
    return engine


def marked_engine(*rows, opens="", has_specials=True):
    """For rows of the tables of markup. `opens` ends its prompts."""
    template = "".join(f"{{# {row.sign} #}}" for row in rows) + CHATML
    template += f"{{% if add_generation_prompt %}}{opens}{{% endif %}}"
    texts = [text for row in rows for text in row if isinstance(text, str) and "\\" not in text]
    specials = re.findall(TAGS, " ".join([*texts, '<|"|>'])) if has_specials else ()
    return parrot_engine(byte_tokenizer(template, specials))


def row(table, sign):
    return next(each for each in table if each.sign == sign)


def user(content="Hi"):
    return {"role": "user", "content": content}


def tool(name="find", strict=None, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": [*required]}
    function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
