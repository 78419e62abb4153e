"""Finds a model's files and reads them. Nothing in a checkpoint is ever unpickled or executed."""

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.tensors import load_safetensors, save_safetensors
from warpnet.checkpoint.weights import Weights

__all__ = ["Checkpoint", "Config", "Weights", "load_safetensors", "save_safetensors"]
