"""The files that llama.cpp made, and altered copies that the `gguf` package writes."""

from pathlib import Path

import gguf
from safetensors.numpy import load_file, save_file

from tests.tasks import folders

FOLDER = Path(__file__).parents[1] / "data" / "gguf"


def altered(name, destination, metadata=None, tensors=None):
    """A copy with `metadata` merged in, where None removes a key. `tensors` maps names to (data, type), or to None."""
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    path = destination / f"{name}.gguf"
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors} | (tensors or {})
    for key, tensor in stored.items():
        if tensor is not None:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def nomic_folder(folder):
    """The original of nomic-bert.gguf: the tiny Nomic BERT as an embedder."""

    def body(tensors):
        heads = ("classifier.", "pooler.")
        named = {name.removeprefix("nomic_bert."): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in named.items() if not name.startswith(heads)}

    folders.make_folder(folder, "nomic-bert", [folders.pooling(), folders.NORMALIZE])
    folders.update_json(folder / "config.json", {"architectures": ["NomicBertModel"]})
    save_file(body(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def embedding_gemma_folder(folder):
    """The original of embedding-gemma.gguf, with EmbeddingGemma's modules and its pattern of windows."""
    plain = {"bias": False, "activation_function": folders.IDENTITY}
    dense = [folders.dense(18, 32, **plain), folders.dense(32, 18, **plain)]
    folders.make_folder(
        folder, "decoders/gemma3-embedder", [folders.pooling(embedding_dimension=18), *dense, folders.NORMALIZE]
    )
    folders.update_json(folder / "config.json", {"layer_types": ["sliding_attention"] * 2, "query_pre_attn_scalar": 10})
    return folder


def dequantized(name, destination):
    """A copy in F32, with the values that the `gguf` package reads."""
    tensors = gguf.GGUFReader(FOLDER / f"{name}.gguf").tensors
    floats = {it.name: (gguf.dequantize(it.data, it.tensor_type), gguf.GGMLQuantizationType.F32) for it in tensors}
    return altered(name, destination, tensors=floats)
