"""Hugging Face folders and hub models."""
