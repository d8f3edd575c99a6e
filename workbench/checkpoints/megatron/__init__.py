"""Megatron-LM's checkpoints, read and written without Megatron."""
