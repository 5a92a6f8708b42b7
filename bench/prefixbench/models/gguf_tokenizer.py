"""Builds the tokenizer that llama.cpp builds from a GGUF file's vocabulary."""

from typing import Any

from prefixbench.core.messages import Json

UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # types of token
_ENDINGS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# llama.cpp's name for a way of splitting text → the patterns that it applies in turn.
SPLITS = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    "qwen2": (_by_words(r"\p{N}"),),
    "deepseek-r1-qwen": (_by_words(r"\p{N}"),),
    "qwen35": (_by_words(r"\p{N}", r"\p{L}\p{M}"),),
    "llama-bpe": (_by_words(r"\p{N}{1,3}"),),
    "lfm2": (_by_words(r"\p{N}{1,3}"),),
    "dbrx": (_by_words(r"\p{N}{1,3}"),),
    "glm4": (_by_words(r"\p{N}{1,3}"),),
    "gpt-4o": (_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?"),),
    "tekken": (_by_case(r"\p{N}", ""),),
    "deepseek-v3": _DEEPSEEK,
}
WHOLE_WORDS_FIRST = ("llama-bpe", "lfm2", "tekken")  # a word in the vocabulary is one token, whatever the merges say


def is_known(metadata: Json) -> bool:
    """An unknown way of splitting text is refused, since a guess would give wrong counts."""
    kind = metadata.get("tokenizer.ggml.model")
    return kind in ("llama", "gemma4") or (kind == "gpt2" and str(metadata.get("tokenizer.ggml.pre")) in SPLITS)


def special_token(metadata: Json, name: str) -> str:
    """Gives the text of `bos_token` or `eos_token`, which is empty if the file names none."""
    tokens, number = metadata.get("tokenizer.ggml.tokens", ()), metadata.get(f"tokenizer.ggml.{name}_id")
    return str(tokens[number]) if isinstance(number, int) and 0 <= number < len(tokens) else ""


def adds_first_token(metadata: Json) -> bool:
    """Tells whether llama.cpp starts every prompt with the BOS token."""
    kind = metadata.get("tokenizer.ggml.model")
    by_default = kind == "llama" or metadata.get("tokenizer.ggml.pre") in WHOLE_WORDS_FIRST
    return kind == "gemma4" or bool(metadata.get("tokenizer.ggml.add_bos_token", by_default))


def build(metadata: Json) -> Any:
    """Gives a `tokenizers.Tokenizer`."""
    from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
    from tokenizers.models import BPE

    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    ids = {token: number for number, token in enumerate(own["tokens"])}
    merges = _merges_by_score(ids, own["scores"]) if own["model"] == "llama" else list(map(_pair, own["merges"]))
    merges = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    if own["model"] == "gpt2":
        tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=own["pre"] in WHOLE_WORDS_FIRST))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[own["pre"]]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    else:
        tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
        steps: list[Any] = [normalizers.Replace(" ", "▁")]
        if own["model"] == "gemma4":
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        elif own.get("add_space_prefix", True):
            steps.append(normalizers.Prepend("▁"))
        tokenizer.normalizer = normalizers.Sequence(steps)
    typed = zip(own["tokens"], own.get("token_type", ()), strict=False)
    added = [(token, kind) for token, kind in typed if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=kind != USER_DEFINED) for token, kind in added])
    return tokenizer


def _pair(merge: str) -> tuple[str, str]:
    middle = merge.index(" ", 1)
    return merge[:middle], merge[middle + 1 :]


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose result has the highest score."""
    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        for cut in range(len(token) - 1, 0, -1):
            if token[:cut] in ids and token[cut:] in ids:
                merges.append((token[:cut], token[cut:]))
    return merges
