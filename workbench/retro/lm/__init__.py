"""Running language models on a Retro folder: explaining, evaluating and generating. Its modules load torch."""
