"""What a tensor of an adapter file is for."""


class Role:
    """The roles that are not particular to one kind of adapter, or that trainers spell in several ways."""

    DOWN = "lora_down"
    UP = "lora_up"
    ALPHA = "alpha"
    DIFF = "diff"  # a full-size difference that is added to a weight
    DIFF_BIAS = "diff_b"  # the same for a bias
    VSA_GATE = "set_weight"  # sparse attention's gate, which the base model lacks
    DORA_SCALE = "dora_scale"  # DoRA's magnitudes, as LyCORIS and ComfyUI name them
    DORA_MAGNITUDE = "lora_magnitude_vector"  # the same, as PEFT names them
