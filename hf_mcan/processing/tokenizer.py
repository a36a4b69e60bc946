"""Word-level tokenizers."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PAD = "[PAD]"
UNKNOWN = "[UNK]"
_DROPPED = r""".,'!?"()*#:;"""
_DROPPED_ELSEWHERE = "¿¡‘’“”«»。、「」『』《》؟،।"
# These scripts put no spaces between words, so each character, with its marks, is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"


def build_tokenizer(
    questions: Iterable[str], words: Sequence[str] = (PAD, UNKNOWN), authors_rule: bool = False
) -> PreTrainedTokenizerFast:
    """A tokenizer that numbers `words`, and then the other words of `questions`, sorted.

    `authors_rule` splits and numbers exactly as mcan-vqa and OpenVQA do, who know only English punctuation and spaces.
    """
    backend = _splitter(authors_rule)
    found = _words_of(backend, questions)
    return _with_words(backend, [*words, *(found if authors_rule else sorted(found))])


def extend_tokenizer(tokenizer: PreTrainedTokenizerFast, questions: Iterable[str]) -> PreTrainedTokenizerFast:
    """A copy that also knows the words of these questions, as they first appear. Known words keep their ids."""
    backend = tokenizer.backend_tokenizer
    return _with_words(backend, [*_in_order(backend), *_words_of(backend, questions)])


def sort_tokenizer(tokenizer: Any) -> PreTrainedTokenizerFast | None:
    """A copy with its words sorted, if it is one of ours."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.WordLevel):
        return None
    words = _in_order(backend)
    is_ours = words[:2] == [PAD, UNKNOWN] and len(words) == backend.get_vocab_size(with_added_tokens=False)
    return _with_words(backend, [PAD, UNKNOWN, *sorted(words[2:])]) if is_ours else None


def has_authors_rule(tokenizer: PreTrainedTokenizerFast) -> bool:
    return _DROPPED_ELSEWHERE[0] in tokenizer.backend_tokenizer.normalizer.normalize_str(_DROPPED_ELSEWHERE)


def _in_order(backend: Tokenizer) -> list[str]:
    vocabulary = backend.get_vocab()
    return sorted(vocabulary, key=vocabulary.__getitem__)


def _words_of(backend: Tokenizer, questions: Iterable[str]) -> list[str]:
    # No rule reaches across a space, so each distinct chunk is split once, however many questions hold it.
    text = " ".join(dict.fromkeys(chunk for question in questions for chunk in question.split()))
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))]


def _with_words(backend: Tokenizer, words: list[str]) -> PreTrainedTokenizerFast:
    backend = Tokenizer.from_str(backend.to_str())
    backend.model = models.WordLevel({word: n for n, word in enumerate(dict.fromkeys(words))}, unk_token=UNKNOWN)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def _splitter(authors_rule: bool) -> Tokenizer:
    backend = Tokenizer(models.WordLevel({}, unk_token=UNKNOWN))
    dropped = _DROPPED if authors_rule else _DROPPED + _DROPPED_ELSEWHERE
    steps = [
        normalizers.Lowercase(),
        normalizers.Replace(Regex(f"[{dropped}]"), ""),
        normalizers.Replace(Regex("[-/]"), " "),
    ]
    splits = [pre_tokenizers.WhitespaceSplit()]
    if not authors_rule:
        steps.insert(0, normalizers.NFKC())
        splits.append(pre_tokenizers.Split(Regex(_UNSPACED), "isolated"))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return backend
