"""Hub repositories, through the cache that all Hugging Face libraries share.

The cache keeps `refs/<revision>`, which holds a commit; `snapshots/<commit>/<file>`, which appears once the file is
whole; and an empty `.no_exist/<commit>/<file>` for each file known to be absent. A snapshot may be partial, because a
download was interrupted or another library wanted fewer files, so it is used as it stands only if every file that
matters is there or known to be absent. Importing `huggingface_hub` takes longer than loading a small model, so only
a download does it.
"""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from warpnet.checkpoint.files import read_json, relative_name
from warpnet.checkpoint.weights import INDEX_FILE, SINGLE_FILE, no_weights, shard_names
from warpnet.errors import InputError, MissingFileError, WarpNetError, WarpNetWarning

_COMMIT = re.compile(r"[0-9a-f]{40}")
_OLD_SETTINGS = [f"sentence_{family}_config.json" for family in ("roberta", "distilbert", "camembert", "xlm-roberta")]


def is_repository_name(name: str) -> bool:
    """Whether `name` is spelled like `model` or `owner/model`."""
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and not re.search(r"--|\.\.", name)


def snapshot(name: str, revision: str | None) -> Path:
    """The cached folder of a repository, after downloading whichever needed files it lacks."""
    if revision is None:
        revision = "main"
    if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+/-]{0,200}", revision) or ".." in revision:
        raise InputError(f"revision must be a branch, a tag or a commit, got {revision!r}")
    repository = _cache_folder() / f"models--{name.replace('/', '--')}"
    cached = _Cached(repository, revision)
    if cached.usable and not cached.unknown:
        return cached.folder
    if (os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")).upper() in _TRUE:
        return cached.without_hub(name, "HF_HUB_OFFLINE is set")
    try:
        return _download(name, revision, repository)
    except _HubError as error:
        return cached.without_hub(name, str(error))


_TRUE = ("1", "ON", "YES", "TRUE")


class _HubError(Exception):
    """Why the hub gave no answer."""


def _cache_folder() -> Path:
    variables = os.environ
    home = variables.get("HF_HOME") or os.path.join(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache))).absolute()


def _gather(folder: Path, fetch: Callable[[str], bool]) -> list[str]:
    """Ask `fetch` for each file that loading may read, and return the indispensable ones that it could not give."""
    lacking: list[str] = []

    def require(*names: str) -> None:
        if not any(map(fetch, names)):
            lacking.append(names[0])

    def weights(prefix: str) -> None:
        require(prefix + SINGLE_FILE, prefix + INDEX_FILE)
        if not (folder / prefix / SINGLE_FILE).exists() and (index := folder / prefix / INDEX_FILE).exists():
            for shard in sorted(set(shard_names(index).values())):
                require(prefix + shard)

    modules = _modules(folder / "modules.json") if fetch("modules.json") else []
    if modules:
        fetch("config_sentence_transformers.json")
    for kind, prefix in modules or [("Transformer", "")]:
        if kind in ("Transformer", "Pooling", "Dense"):
            require(prefix + "config.json")
        else:
            fetch(prefix + "config.json")
        if kind in ("Transformer", "Dense"):
            weights(prefix)
        if kind == "Transformer" and not lacking:
            _gather_preprocessing(folder / prefix, lambda name, prefix=prefix: fetch(prefix + name), bool(modules))
    return lacking


def _gather_preprocessing(folder: Path, fetch: Callable[[str], bool], has_modules: bool) -> None:
    if has_modules:
        any(map(fetch, ("sentence_bert_config.json", *_OLD_SETTINGS)))
    config = read_json(folder / "config.json")
    if isinstance(config, dict) and "patch_size" in config:
        fetch("preprocessor_config.json")
        fetch("processor_config.json")
        return
    fetch("tokenizer_config.json")
    if not fetch("tokenizer.json"):
        for name in ("vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"):
            fetch(name)


def _modules(path: Path) -> list[tuple[str, str]]:
    """The class name and folder prefix of each module. Whoever runs the modules reports a malformed list."""
    listed = read_json(path)
    modules = []
    for module in listed if isinstance(listed, list) else []:
        if isinstance(module, dict):
            folder = relative_name(module.get("path") or "", path)
            modules.append((str(module.get("type")).rpartition(".")[2], folder and f"{folder}/"))
    return modules


class _Cached:
    """What the cache knows of one revision. `unknown` lists the wanted files that the hub may have and it has not."""

    def __init__(self, repository: Path, revision: str) -> None:
        commit = revision
        with suppress(OSError, ValueError):
            commit = (repository / "refs" / revision).read_text().strip()
        self.folder = repository / "snapshots" / commit
        self._absent = repository / ".no_exist" / commit
        self.unknown: list[str] = []
        self.lacking = _gather(self.folder, self._has)
        self.usable = not self.lacking

    def _has(self, name: str) -> bool:
        found = (self.folder / name).exists()
        if not found and not (self._absent / name).exists():
            self.unknown.append(name)
        return found

    def without_hub(self, name: str, reason: str) -> Path:
        """The folder as it stands, if that can do."""
        if self.lacking:
            state = f"its cached copy lacks {self.lacking[0]}" if self.folder.exists() else "is not in the cache"
            raise MissingFileError(f"{name} is not a local folder and {state}, and {reason}")
        return self.folder


def _download(name: str, revision: str, repository: Path) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    info = model_info(name, revision=revision)
    commit, listed = str(info.sha), {file.rfilename for file in info.siblings or ()}
    folder = repository / "snapshots" / commit

    def fetch(file: str) -> bool:
        if file in listed:
            hf_hub_download(name, file, revision=commit, cache_dir=repository.parent)
        else:
            (repository / ".no_exist" / commit / file).parent.mkdir(parents=True, exist_ok=True)
            (repository / ".no_exist" / commit / file).touch()
        return file in listed

    if _gather(folder, fetch):
        raise no_weights(name, listed)
    (repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return folder
