"""H3's two transformers: FL2VA takes first and last frames, and Ref2VA takes references.

Their tensors have the same names and shapes, so a file's name is often the only way to tell them apart.
"""

FL2VA = "fl2va"
REF2VA = "ref2va"


def variants_in_name(name: str, *, abbreviated: bool = False) -> list[str]:
    """Return the variants that a file's name mentions, Ref2VA first.

    `abbreviated` also accepts `fl2v` and `ref2v`, which is how the names of LoRAs spell them.
    """
    spellings = {REF2VA: "ref2v", FL2VA: "fl2v"} if abbreviated else {REF2VA: REF2VA, FL2VA: FL2VA}
    return [variant for variant, spelling in spellings.items() if spelling in name.lower()]


def variant_from_name(name: str, *, abbreviated: bool = False) -> str | None:
    """Guess a file's variant from its name. A name that mentions both counts as Ref2VA."""
    mentioned = variants_in_name(name, abbreviated=abbreviated)
    return mentioned[0] if mentioned else None
