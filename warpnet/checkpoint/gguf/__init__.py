"""GGUF, the format of llama.cpp, whose one file holds the settings, tokenizer and weights of a model."""
