"""Prompts to replies, through the engine."""
