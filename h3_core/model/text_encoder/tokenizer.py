"""The tokens that the text encoder reads: `<Picture 1>: `, its vision block, ..., then the prompt. No chat template."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ...errors import H3Error
from ..conditioning import Modality

# H3's additions to Qwen's vocabulary, in the order of their ids. The tokenizer that ComfyUI ships lacks them.
ADDED_TOKENS = (
    "<d>",
    "</d>",
    "<|cutoff|>",
    "<|lyrics_start|>",
    "<|lyrics_end|>",
    "<|caption_start|>",
    "<|caption_end|>",
)
QWEN_TOKENS = 151_669
MAX_CHARACTERS = 100_000
PADDING, VISION_START, VISION_END, PICTURE, VIDEO = MARKS = (
    "<|endoftext|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
SPLICED = -1

Prompt = str | tuple[str | Tensor, ...]  # plain text, or its pieces with the vectors of embeddings between them


def check_prompt(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise H3Error(f"The prompt is a {type(prompt).__name__}. Give one string.")
    if len(prompt) > MAX_CHARACTERS:
        raise H3Error(f"The prompt has {len(prompt):,} characters. Shorten it to {MAX_CHARACTERS:,}.")
    if reserved := next((mark for mark in (PICTURE, VIDEO) if mark in prompt), None):
        raise H3Error(
            f"The prompt contains {reserved}, which stands for pixels. Remove it; write <Picture 1> or <Video 1>."
        )
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise H3Error("The prompt is not valid Unicode. Retype it, or save its source as UTF-8.")
    return prompt


def labels(kinds: Sequence[str]) -> list[str]:
    """Each of Picture, Video and Audio is counted by itself."""
    return [f"<{kind} {kinds[: index + 1].count(kind)}>" for index, kind in enumerate(kinds)]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exception for a damaged vocabulary
            raise H3Error(
                f"The tokenizer in {folder} does not load ({error}). Download MiniMax-H3's tokenizer folder again."
            ) from error
        if len(self._tokenizer) == QWEN_TOKENS:
            self._tokenizer.add_tokens(list(ADDED_TOKENS), special_tokens=True)
        vocabulary = self._tokenizer.get_vocab()
        if missing := [mark for mark in MARKS if mark not in vocabulary]:
            raise H3Error(
                f"The tokenizer in {folder} lacks {missing[0]}, so it is not Qwen3-VL's. Use MiniMax-H3's tokenizer "
                "folder."
            )
        self.marks = {mark: vocabulary[mark] for mark in MARKS}

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def present(
        self, prompt: Prompt, shown: Sequence[tuple[str, Sequence[tuple[str, int]]]]
    ) -> tuple[list[int], list[int]]:
        """Return the token ids and each one's modality. The id of an embedding's vector is `SPLICED`.

        `shown` has each condition's kind, and its blocks' captions and lengths.
        """
        pieces = []
        for label, (kind, blocks) in zip(labels([kind for kind, _ in shown]), shown, strict=True):
            pieces.append((self.ids(f"{label}: "), Modality.TEXT))
            for caption, count in blocks:
                marks = VISION_START, *[PICTURE if kind == "Picture" else VIDEO] * count, VISION_END
                pieces += [(self.ids(caption), Modality.TEXT), ([self.marks[mark] for mark in marks], Modality.VIDEO)]
        for piece in [prompt] if isinstance(prompt, str) else prompt:
            pieces.append((self.ids(piece) if isinstance(piece, str) else [SPLICED] * len(piece), Modality.TEXT))
        if not any(ids for ids, _ in pieces):  # the networks need one token, and ComfyUI gives them this one
            pieces.append(([self.marks[PADDING]], Modality.TEXT))
        return [token for ids, _ in pieces for token in ids], [int(modality) for ids, modality in pieces for _ in ids]
