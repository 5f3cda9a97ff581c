"""A tokenizer's backend that is ready at once.

The `tokenizers` package takes a second or two to index a large vocabulary's merges. Until that is
worth it, the package gets no merges. It still finds the special tokens, and cuts the rest into
words and those into symbols. Python then joins the symbols of each word, to the same ids.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from .merges import Merges, joined
from .vocabulary import Vocabulary

PATIENCE = 100_000  # characters, which Python joins in about the time that indexing takes


class Encoded(NamedTuple):
    ids: list[int]


class Deferred:
    """Stands in for the `Tokenizer` that `build(tokens, merges)` makes of the whole vocabulary.

    `symbols` are the tokens that need no merge. With `whole_words`, a word that is a token stays
    one, whatever the merges would give.
    """

    from_str = staticmethod(Tokenizer.from_str)

    def __init__(
        self,
        build: Callable[[list[str], list[tuple[str, str]]], Tokenizer],
        vocabulary: Vocabulary,
        symbols: list[str],
        merges: Merges,
        whole_words: bool,
    ) -> None:
        self._build, self._merges, self._whole_words = build, merges, whole_words
        self._tokens, self._ids = vocabulary.tokens, vocabulary.ids
        self._spelling, self._patience = build(symbols, []), PATIENCE
        self._special = {i for i, token in self.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def whole(self) -> Tokenizer:
        self._patience = 0
        return self._build(self._tokens, self._merges.in_order())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `copy` asks, of an object that has no state yet
            raise AttributeError(name)
        return getattr(self.whole, name)

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return self._spelling.get_added_tokens_decoder()

    def id_to_token(self, number: int) -> str | None:
        return self._tokens[number] if 0 <= number < len(self._tokens) else None

    def _words(self, spelled: Encoding) -> Iterator[list[str]]:
        for word, parts in groupby(zip(spelled.word_ids, spelled.ids, strict=True), itemgetter(0)):
            symbols = [self._tokens[number] for _, number in parts]
            if word is None:  # what is put around a text
                yield symbols
            elif self._whole_words and (token := "".join(symbols)) in self._ids:
                yield [token]
            else:
                yield joined(symbols, self._merges)

    def encode(self, text: str, add_special_tokens: bool = True) -> Encoded | Encoding:
        self._patience -= len(text)
        if self._patience <= 0:
            return self.whole.encode(text, add_special_tokens=add_special_tokens)
        spelled = self._spelling.encode(text, add_special_tokens=add_special_tokens)
        return Encoded([self._ids[token] for word in self._words(spelled) for token in word])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self._special if skip_special_tokens else ()
        tokens = (self.id_to_token(i) for i in map(int, ids) if i not in skipped)
        return self._spelling.decoder.decode([token for token in tokens if token is not None])
