"""Which layouts are legal, and how each is spelled for Megatron."""
