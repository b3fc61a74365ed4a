"""`h3-pool download` fetches the default files from Hugging Face into a folder laid out like ComfyUI's `models`."""

import shutil
import sys
from pathlib import Path

from ..errors import H3Error
from ..planner.search import GIB
from ..weights.comfy_folders import DEFAULT_FILES
from .table import table

OFFICIAL = "MiniMaxAI/MiniMax-H3"
SINGLE_FILES = "Comfy-Org/MiniMax-H3"
# The repository of each file, by its path both there and in the folder.
FILES = dict.fromkeys(DEFAULT_FILES.values(), SINGLE_FILES)
FILES |= {f"tokenizer/{name}": OFFICIAL for name in ("tokenizer_config.json", "vocab.json", "merges.txt")}
LICENCE = (
    f"The weights have MiniMax's own licence, which limits their use. Read it first: https://huggingface.co/{OFFICIAL}"
)


def download(models: Path, agreed: bool) -> None:
    """Download the files that are missing or incomplete. Each appears under its name only when it is complete."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    name = ""  # of the file in hand, for the error message
    try:
        missing = {}
        for name, repository in FILES.items():
            size = get_hf_file_metadata(hf_hub_url(repository, name)).size or 0
            if not (models / name).is_file() or (models / name).stat().st_size < size:
                missing[name] = size
        if missing:
            _confirm(models, missing, agreed)
        for name in missing:
            # If the file exists it is incomplete, yet huggingface_hub's records would call it up to date.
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
    """Show what would be downloaded, and raise an H3Error unless it fits on the disk and the user agrees."""
    total = sum(missing.values())
    rows = [[name, FILES[name], f"{size / GIB:.2f} GiB"] for name, size in missing.items()]
    listing = table([["File", "From", "Size"], *rows])
    print(listing, f"{total / GIB:.2f} GiB in all, into {models}.", LICENCE, sep="\n\n")
    nearest_existing = next(folder for folder in (models, *models.parents) if folder.exists())
    free = shutil.disk_usage(nearest_existing).free
    if free < total:
        raise H3Error(
            f"{models} has only {free / GIB:.2f} GiB free. Make room, or choose another folder with --models."
        )
    if not agreed and sys.stdin.isatty():
        agreed = input("Download? [y/N] ").strip().lower() in ("y", "yes")
    if not agreed:
        raise H3Error("Nothing was downloaded. Answer y, or add --yes.")
