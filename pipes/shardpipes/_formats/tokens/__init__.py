"""Files of token ids: those of Megatron, and flat ones."""
