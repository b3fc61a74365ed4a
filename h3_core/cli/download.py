"""`h3-pool download`: the default files, from Hugging Face into a folder laid out like ComfyUI's `models`."""

import shutil
import sys
from pathlib import Path

from ..errors import H3Error
from ..planner.search import GIB
from ..weights.comfy_folders import DEFAULT_FILES
from .table import table

OFFICIAL, SINGLE_FILES = "MiniMaxAI/MiniMax-H3", "Comfy-Org/MiniMax-H3"
FILES = dict.fromkeys(DEFAULT_FILES.values(), SINGLE_FILES)
FILES |= {f"tokenizer/{name}": OFFICIAL for name in ("tokenizer_config.json", "vocab.json", "merges.txt")}
LICENCE = (
    f"The weights have MiniMax's own licence, which limits their use. Read it first: https://huggingface.co/{OFFICIAL}"
)


def download(models: Path, agreed: bool) -> None:
    """Files that are already whole are kept, and one appears under its name only when it is whole."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    name = ""
    try:
        missing = {}
        for name, repository in FILES.items():
            size = get_hf_file_metadata(hf_hub_url(repository, name)).size or 0
            if not (models / name).is_file() or (models / name).stat().st_size < size:
                missing[name] = size
        if missing:
            _confirm(models, missing, agreed)
        for name in missing:
            # A file that is there was cut short, and the hub's own records would call it current.
            hf_hub_download(FILES[name], name, local_dir=models, force_download=(models / name).exists())
    except H3Error:
        raise
    except Exception as error:  # huggingface_hub lets its HTTP library's own errors through
        raise H3Error(
            f"Could not download {name} from {FILES[name]} ({error}). Check the connection and, if the repository asks "
            "you to accept its terms, sign in with `hf auth login`. Then run this again."
        ) from error
    print(f'All files are in {models}. Make a clip with: h3-pool generate --model "{models}" --prompt "..."')


def _confirm(models: Path, missing: dict[str, int], agreed: bool) -> None:
    total = sum(missing.values())
    rows = [[name, FILES[name], f"{size / GIB:.2f} GiB"] for name, size in missing.items()]
    print(
        table([["File", "From", "Size"], *rows]), f"{total / GIB:.2f} GiB in all, into {models}.", LICENCE, sep="\n\n"
    )
    free = shutil.disk_usage(next(folder for folder in (models, *models.parents) if folder.exists())).free
    if free < total:
        raise H3Error(
            f"{models} has only {free / GIB:.2f} GiB free. Make room, or choose another folder with --models."
        )
    if not agreed and not (sys.stdin.isatty() and input("Download? [y/N] ").strip().lower() in ("y", "yes")):
        raise H3Error("Nothing was downloaded. Answer y, or add --yes.")
