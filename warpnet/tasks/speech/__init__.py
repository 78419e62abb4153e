"""Transcription: recordings, cut into windows, through a speech model."""
