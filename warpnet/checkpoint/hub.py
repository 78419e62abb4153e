"""Hub repositories, through the cache that all Hugging Face libraries share.

For each repository the cache keeps `refs/<revision>`, which holds a commit; `snapshots/<commit>/<file>`, which appears
once the file is whole; an empty `.no_exist/<commit>/<file>` for a file known to be absent; and sometimes a list of all
files in `trees/<commit>.json`. A snapshot may be partial, because a download was interrupted or another library wanted
fewer files, so the hub is left alone only if every wanted file is there or known to be absent.

Importing `huggingface_hub` takes longer than loading a small model, so only a download does it.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.manifest import DECISIVE_FILES, Manifest
from warpnet.checkpoint.weights import SINGLE_FILE, no_weights
from warpnet.errors import InputError, MissingFileError, WarpNetError, WarpNetWarning

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT = 20  # seconds


def is_repository_name(name: str) -> bool:
    """Whether `name` is spelled like `model` or `owner/model`."""
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and not re.search(r"--|\.\.", name)


def snapshot(name: str, revision: str | None, vet: Callable[[Config], object] | None) -> Path:
    """The cached folder of a repository, after downloading whichever needed files it lacks."""
    if revision is None:
        revision = "main"
    if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+/-]{0,200}", revision) or ".." in revision:
        raise InputError(f"revision must be a branch, a tag or a commit, got {revision!r}")
    repository = _cache_folder() / f"models--{name.replace('/', '--')}"
    cached = _Snapshot(repository, _cached_commit(repository, revision))
    lacking = Manifest(cached.folder, cached.has, vet).gather()
    if not lacking and not cached.wanted:
        return cached.folder
    try:
        return _download(name, revision, repository, vet)
    except _HubError as error:
        problem = str(error)
    if lacking := lacking or next(iter(cached.listing.intersection(cached.wanted)), None):
        state = f"its cached copy lacks {lacking}" if os.path.isdir(cached.folder) else "it is not in the cache"
        raise MissingFileError(f"{name} is not a local folder, {state}, and {problem}")
    if doubtful := [file for file in cached.wanted if file.rpartition("/")[2] in DECISIVE_FILES]:
        warnings.warn(
            f"the cached copy of {name} has no {' or '.join(doubtful)}. If the repository has, results may differ from "
            f"the whole model's; WarpNet cannot check, because {problem}",
            WarpNetWarning,
            stacklevel=4,
        )
    return cached.folder


class _HubError(Exception):
    """Why the hub did not deliver."""


class _Snapshot:
    """What the cache knows of one commit. `wanted` collects the files that it lacks and the hub may have."""

    def __init__(self, repository: Path, commit: str) -> None:
        self.folder = repository / "snapshots" / commit
        self.absent = repository / ".no_exist" / commit
        self.wanted: list[str] = []
        self._tree = repository / "trees" / f"{commit}.json"

    @cached_property
    def listing(self) -> set[str]:
        """Every file of the commit; empty if the cache has no list."""
        with suppress(WarpNetError):
            tree = Config.read(self._tree)
            if tree.integer("format_version") == 1:
                return set(tree.section("files").values)
        return set()

    def has(self, file: str) -> bool:
        if os.path.exists(self.folder / file):
            return True
        if not os.path.exists(self.absent / file) and (file in self.listing or not self.listing):
            self.wanted.append(file)
        return False


def _cache_folder() -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache))).absolute()


def _cached_commit(repository: Path, revision: str) -> str:
    with suppress(OSError, ValueError):
        return (repository / "refs" / revision).read_text().strip()
    return revision


def _download(name: str, revision: str, repository: Path, vet: Callable[[Config], object] | None) -> Path:
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            raise _HubError(f"{variable} is set; load the model once without it")
    import huggingface_hub

    with _hub_errors(revision):
        info = huggingface_hub.model_info(name, revision=revision, timeout=_LISTING_TIMEOUT)
    commit, listed = str(info.sha), {file.rfilename for file in info.siblings or ()}
    if not _COMMIT.fullmatch(commit):
        raise _HubError(f"the hub gave {commit!r:.60} as its commit; check HF_ENDPOINT")
    target = _Snapshot(repository, commit)

    def fetch(file: str) -> bool:
        if file not in listed:
            _note(target.absent / file, "")
            return False
        with _hub_errors(revision):
            huggingface_hub.hf_hub_download(name, file, revision=commit, cache_dir=repository.parent)
        return True

    if lacking := Manifest(target.folder, fetch, vet).gather():
        folder, _, file = lacking.rpartition("/")
        if file == SINGLE_FILE or "adapter_config.json" in listed:
            beside = [other.rpartition("/")[2] for other in listed if other.rpartition("/")[0] == folder]
            raise no_weights(f"{name}/{folder}".rstrip("/"), beside)
        raise MissingFileError(f"{name} has no {lacking}; WarpNet needs a repository that `save_pretrained` wrote")
    if revision != commit:  # last, so that an interrupted download leaves the revision on its earlier snapshot
        _note(repository / "refs" / revision, commit)
    return target.folder


@contextmanager
def _hub_errors(revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise _HubError("the repository is gated; accept its terms on the hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise _HubError("the hub has no such model; check the name, or set HF_TOKEN if it is private") from error
    except errors.RevisionNotFoundError as error:
        raise _HubError(f"the repository has no revision {revision!r}") from error
    except Exception as error:  # the client's HTTP library, and so its errors, depend on its version
        cause = str(error).strip().partition("\n")[0]
        raise _HubError(f"the download failed ({type(error).__name__}: {cause})") from error


def _note(path: Path, text: str) -> None:
    """Write a record in one step, since other processes read the cache. A read-only cache just goes without."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        partial.replace(path)
