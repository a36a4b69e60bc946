"""Word-level tokenizers."""

from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PAD, UNKNOWN = "[PAD]", "[UNK]"
_DROPPED = r""".,'!?"()*#:;"""
_DROPPED_ELSEWHERE = "¿¡‘’“”«»。、「」『』《》؟،।"
# These scripts put no spaces between words, so each character, with its marks, is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"


def build_tokenizer(
    questions: Iterable[str], words: Sequence[str] = (PAD, UNKNOWN), authors_rule: bool = False
) -> PreTrainedTokenizerFast:
    """A tokenizer that numbers `words`, and then each new word of `questions` as it first appears.

    `authors_rule` splits exactly as mcan-vqa and OpenVQA do, who know only English punctuation and spaces.
    """
    return _with_words(_splitter({word: index for index, word in enumerate(words)}, authors_rule), questions)


def extend_tokenizer(tokenizer: PreTrainedTokenizerFast, questions: Iterable[str]) -> PreTrainedTokenizerFast:
    """A copy that also knows the words of these questions. Known words keep their ids."""
    return _with_words(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), questions)


def _with_words(backend: Tokenizer, questions: Iterable[str]) -> PreTrainedTokenizerFast:
    vocabulary = backend.get_vocab()
    # No rule reaches across a space, so each distinct chunk is split once, however many questions hold it.
    chunks = dict.fromkeys(chunk for question in questions for chunk in question.split())
    for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(" ".join(chunks))):
        vocabulary.setdefault(word, len(vocabulary))
    backend.model = models.WordLevel(vocabulary, unk_token=UNKNOWN)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def _splitter(vocabulary: dict[str, int], authors_rule: bool) -> Tokenizer:
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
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
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(splits)
    return backend
