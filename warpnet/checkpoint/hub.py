"""Hub repositories, through the cache that all Hugging Face libraries share.

Only `huggingface_hub` writes to the cache. Importing it takes longer than loading a small model, so this module reads
the cache directly, and imports that library only when a needed file may be missing. For each repository the cache has:

    refs/<revision>              the commit of a branch or tag
    snapshots/<commit>/<file>    a file, once it is whole
    trees/<commit>.json          the names of all of the commit's files
    .no_exist/<commit>/<file>    an empty marker for a file that the commit lacks
"""

import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import relative_name
from warpnet.checkpoint.manifest import ADAPTER_FILE, GENERATION_FILES, RESULT_CHANGING_FILES, Manifest
from warpnet.checkpoint.weights import SINGLE_FILE, no_weights
from warpnet.errors import InputError, MissingFileError, WarpNetError, WarpNetWarning

Check = Callable[[Config], object] | None

_LISTING_TIMEOUT = 20  # seconds
_RETRY_WAITS = (0.5, 1, 2, 4)  # seconds, unless the hub's Retry-After asks for more
_LONGEST_RETRY_WAIT = 30
_UNAVAILABLE_STATUSES = (408, 500, 502, 503, 504, *range(520, 525))  # the last are a CDN's, for a hub that is down
_BUSY_STATUSES = (429, *_UNAVAILABLE_STATUSES)
_DROPPED = ("RemoteProtocolError", "ReadError")  # the HTTP library's names for a connection that broke once it was made
_STATUS_CAUSES = {
    401: "the hub did not accept the token (401); check HF_TOKEN",
    403: "access is forbidden (403); check that HF_TOKEN may read it, and that any proxy or mirror allows it",
    429: "the hub is limiting the rate of requests (429); try again later, or set HF_TOKEN for a higher limit",
    **{status: f"the hub is unavailable ({status}); try again later" for status in _UNAVAILABLE_STATUSES},
}


def is_repository_name(name: str) -> bool:
    """Whether `name` is spelled like `model` or `owner/model`."""
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and not re.search(r"--|\.\.", name)


def snapshot(name: str, revision: str | None, vet: Check) -> Path:
    """The cached folder of a repository, after downloading whichever needed files it lacks."""
    revision, copies = _checked(revision), []
    for cache in _cache_folders():
        copy = _Snapshot(cache, name, revision)
        missing = Manifest(copy.folder, copy.has, vet).gather()
        if not missing and not copy.uncached:
            return copy.folder
        copies.append((copy, missing))
    cached, missing = next((found for found in copies if os.path.isdir(found[0].folder)), copies[0])
    try:
        return _download(cached.cache, name, revision, vet)
    except _HubError as error:
        problem = str(error)
    if missing := missing or next(iter(cached.listing.intersection(cached.uncached)), None):
        state = f"its cached copy lacks {missing}" if os.path.isdir(cached.folder) else "it is not in the cache"
        raise MissingFileError(f"{name} is not a local folder, {state}, and {problem}")
    changes_results = (*RESULT_CHANGING_FILES, *(["chat_template.jinja"] if cached.is_generative else []))
    if doubtful := [file for file in cached.uncached if file.rpartition("/")[2] in changes_results]:
        warnings.warn(
            f"the cached copy of {name} has no {' or '.join(doubtful)}. If the repository has, results may differ from "
            f"the whole model's; WarpNet cannot check, because {problem}",
            WarpNetWarning,
            stacklevel=4,
        )
    return cached.folder


def gguf_file(name: str, choice: str, revision: str | None) -> tuple[Path, str]:
    """The cached GGUF file that `name:choice` means, and its commit. Only that file, or its parts, is downloaded."""
    from warpnet.checkpoint.gguf import names

    names.check_type(name, choice)
    revision, caches = _checked(revision), _cache_folders()
    for cache in caches:
        copy = _Snapshot(cache, name, revision)
        cached = {path.relative_to(copy.folder).as_posix() for path in copy.folder.rglob("*.gguf")}
        with suppress(MissingFileError):
            parts = names.choose(name, choice, copy.listing | cached)
            if all(map(copy.has, parts)):
                return copy.folder / parts[0], copy.folder.name
    try:
        commit, listed = _list(name, revision)
        parts = [relative_name(part, name) for part in names.choose(name, choice, listed)]
        if missing := [part for part in parts if part not in listed]:
            raise MissingFileError(f"{name} lacks {missing[0]}, and the model needs all of its {len(parts)} parts")
        for part in parts:
            _fetch(caches[0], name, revision, commit, part)
    except _HubError as error:
        raise MissingFileError(f"{name}:{choice} is not in the cache, and {error}") from None
    _record(caches[0], name, revision, parts)
    return _Snapshot(caches[0], name, commit).folder / parts[0], commit


def _checked(revision: str | None) -> str:
    if revision is None:
        return "main"
    if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+/-]{0,200}", revision) or ".." in revision:
        raise InputError(f"revision must be a branch, a tag or a commit, got {revision!r}")
    return revision


class _HubError(Exception):
    """Why the hub did not deliver."""


class _Snapshot:
    """What a cache holds of one revision. `uncached` collects the files asked for that the hub may still have."""

    def __init__(self, cache: Path, name: str, revision: str) -> None:
        repository = cache / f"models--{name.replace('/', '--')}"
        commit = revision
        with suppress(OSError, ValueError):
            commit = (repository / "refs" / revision).read_text().strip()
        self.cache = cache
        self.folder = repository / "snapshots" / commit
        self.uncached: list[str] = []
        self.is_generative = False
        self._absent = repository / ".no_exist" / commit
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
        self.is_generative |= file.endswith(GENERATION_FILES)  # only such a model asks for them
        if os.path.exists(self.folder / file):
            return True
        if not os.path.exists(self._absent / file) and (file in self.listing or not self.listing):
            self.uncached.append(file)
        return False


def _cache_folders() -> list[Path]:
    """sentence-transformers' cache, if it has its own, and then the hub's."""
    setting = os.environ.get
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    shared = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    folders = filter(None, [setting("SENTENCE_TRANSFORMERS_HOME"), shared])
    return [Path(os.path.expandvars(os.path.expanduser(folder))).absolute() for folder in folders]


def _list(name: str, revision: str) -> tuple[str, set[str]]:
    """The revision's commit, and its files."""
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            raise _HubError(f"{variable} is set; load the model once without it")
    import huggingface_hub

    with _hub_errors(revision):
        info = _with_retries(lambda: huggingface_hub.model_info(name, revision=revision, timeout=_LISTING_TIMEOUT))
    commit, listed = str(info.sha), {file.rfilename for file in info.siblings or ()}
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise _HubError(f"the hub gave {commit!r:.60} as its commit; check HF_ENDPOINT")
    return commit, listed


def _fetch(cache: Path, name: str, revision: str, commit: str, file: str) -> None:
    import huggingface_hub

    with _hub_errors(revision):
        download = partial(huggingface_hub.hf_hub_download, name, file, revision=commit, cache_dir=cache)
        _with_retries(download, _UNAVAILABLE_STATUSES)  # the library itself waits out a 429


def _record(cache: Path, name: str, revision: str, fetched: list[str]) -> None:
    """Have the library record the branch's commit and which files it lacks, so that the next load needs no request.

    This comes last, so an interrupted download leaves the branch on its earlier snapshot. A failure costs only that.
    """
    import huggingface_hub

    download = partial(huggingface_hub.snapshot_download, name, revision=revision, cache_dir=cache)
    with suppress(Exception):
        _with_retries(partial(download, allow_patterns=fetched[:1]))


def _download(cache: Path, name: str, revision: str, vet: Check) -> Path:
    commit, listed = _list(name, revision)
    import huggingface_hub

    target = _Snapshot(cache, name, commit)
    asked: list[str] = []

    def fetch(file: str) -> bool:
        asked.append(file)
        if file in listed:
            _fetch(cache, name, revision, commit, file)
        return file in listed

    if missing := Manifest(target.folder, fetch, vet).gather():
        folder, _, file = missing.rpartition("/")
        if file == SINGLE_FILE or ADAPTER_FILE in listed:
            beside = [other.rpartition("/")[2] for other in listed if other.rpartition("/")[0] == folder]
            raise no_weights(f"{name}/{folder}".rstrip("/"), beside)
        if others := [other for other in listed if other.endswith(".gguf")]:
            raise no_weights(name, others)
        raise MissingFileError(f"{name} has no {missing}; WarpNet needs a repository that `save_pretrained` wrote")

    _record(cache, name, revision, [file for file in asked if file in listed])
    if not target.listing:  # older versions keep no list, but mark each file that they fail to find
        for file in asked:
            with suppress(Exception):
                huggingface_hub.hf_hub_download(name, file, revision=revision, cache_dir=cache)
    return target.folder


def _with_retries(request: Callable[[], Any], statuses: tuple[int, ...] = _BUSY_STATUSES) -> Any:
    """Repeat a request while the hub answers with one of `statuses`, or drops the connection."""
    for wait in _RETRY_WAITS:
        try:
            return request()
        except Exception as error:
            response = _response(error)
            is_busy = response is not None and response.status_code in statuses
            if is_busy and response.request.method == "HEAD":  # which the library has already repeated
                raise
            if not is_busy and type(error).__name__ not in _DROPPED:
                raise
            retry_after = "" if response is None else response.headers.get("Retry-After", "")
            seconds = max(wait, int(retry_after)) if retry_after.isdecimal() else wait
            if seconds > _LONGEST_RETRY_WAIT:
                raise
            time.sleep(seconds)
    return request()


def _response(error: BaseException | None) -> Any:
    """The HTTP response behind an error, or None. The library wraps some in an error about the connection."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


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
        if (response := _response(error)) is not None:
            status = response.status_code
            raise _HubError(_STATUS_CAUSES.get(status, f"the hub answered with status {status}")) from error
        cause = str(error).strip().partition("\n")[0]
        raise _HubError(f"the download failed ({type(error).__name__}: {cause})") from error
