"""One repository on the Hub, through huggingface_hub, with errors that a person can act on."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bundle_spec.errors import BundleError, HubError
from bundle_spec.spec.files import hash_file
from bundle_spec.spec.manifest import CARD

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

DEFAULT_BRANCH = "main"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_ADDRESS = re.compile(rf"({_NAME}/{_NAME})(?:@(\S+))?")
_WAITS = (1, 3, 9)  # seconds before each new try
_RATE_WINDOW = 300  # the Hub counts requests over five minutes
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})\b")  # hf_xet gives it only as text
_TIMEOUT = 10
_UNCOMPRESSED = {"Accept-Encoding": "identity"}  # so that a range counts the file's own bytes


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def parse_address(text: str) -> tuple[str, str | None]:
    """`owner/name[@revision]` as a repository and a revision."""
    if not (match := _ADDRESS.fullmatch(text)):
        raise BundleError(f"{text}: expected owner/name or owner/name@revision.")
    return match[1], match[2]


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


@dataclass(frozen=True)
class RemoteFile:
    """`digest` is a SHA-256, or for a small file that git holds itself, git's SHA-1."""

    size: int
    digest: str

    @property
    def has_sha256(self) -> bool:
        return len(self.digest) == 64

    def matches(self, path: Path, sha256: str | None = None) -> bool:
        """Whether a local file has these bytes. Its `sha256`, if known, saves reading it."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        if self.has_sha256:
            return (sha256 or hash_file(path)) == self.digest
        blob = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: blob).hexdigest() == self.digest


@dataclass(frozen=True)
class Head:
    commit: str
    private: bool


class Remote:
    """The token is huggingface_hub's own, from `hf auth login` or HF_TOKEN. It is never kept."""

    def __init__(self, repository: str) -> None:
        from huggingface_hub import HfApi

        self.repository = repository
        self._api = HfApi(library_name="bundle-spec")
        self._trees: dict[str, list[Any]] = {}  # by commit, so they never change

    def head(self, revision: str, *, patient: bool = True) -> Head:
        info = self._call(
            lambda: self._api.model_info(self.repository, revision=revision, timeout=_TIMEOUT),
            revision=revision,
            waits=_WAITS if patient else (),
        )
        if not is_commit(info.sha or ""):
            raise HubError(f"{self.repository}: the Hub named no commit for {revision}.")
        return Head(str(info.sha), bool(info.private))

    def find(self, revision: str) -> Head | None:
        """Like `head`, but None if the repository or the revision does not exist."""
        try:
            return self.head(revision)
        except HubError as error:
            if error.status == 404:
                return None
            raise

    def tags(self) -> set[str]:
        refs = self._call(lambda: self._api.list_repo_refs(self.repository))
        return {tag.name for tag in refs.tags}

    def files(self, commit: str) -> dict[str, RemoteFile]:
        if commit not in self._trees:
            self._trees[commit] = self._call(
                lambda: list(
                    self._api.list_repo_tree(self.repository, revision=commit, recursive=True)
                )
            )
        return {
            each.path: RemoteFile(each.size, each.lfs.sha256 if each.lfs else each.blob_id)
            for each in self._trees[commit]
            if hasattr(each, "blob_id")
        }

    def download(self, commit: str, relative: str, file: RemoteFile, target: Path) -> None:
        """Fetch the bytes that `target` still lacks, and check them all.

        `hf_hub_download` would start a broken-off file again, and checks no hash.
        """
        from huggingface_hub import hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        def fetch() -> None:
            with target.open("ab") as part:
                http_get(
                    hf_hub_url(self.repository, relative, revision=commit),
                    part,
                    resume_size=part.tell(),
                    headers=build_hf_headers(library_name="bundle-spec") | _UNCOMPRESSED,
                    expected_size=file.size,
                    displayed_filename=ascii(relative)[1:-1],
                )

        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            if target.stat().st_size < file.size:
                self._call(fetch, waits=())
            if file.matches(target):
                return
            target.unlink()  # what an earlier try left was bad
        self._call(fetch, waits=())  # `fetch` does its own retries
        if not file.matches(target):
            found = hash_file(target)
            target.unlink()
            raise HubError(
                f"{self.repository}: {relative} came with other bytes than are listed: expected "
                f"the hash {file.digest}, found the SHA-256 {found}. Pull again, and if that "
                "fails too, tell the publisher."
            )

    def check_card(self, text: str) -> None:
        """Raise if the Hub would refuse a commit with this model card."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        def ask() -> None:
            response = get_session().post(
                f"{self._api.endpoint}/api/validate-yaml",
                json={"content": text, "repoType": "model"},
                headers=build_hf_headers(library_name="bundle-spec"),
                timeout=_TIMEOUT,
            )
            if response.status_code == 400:
                faults = "; ".join(each["message"] for each in response.json().get("errors", []))
                raise HubError(
                    f"{self.repository}: the Hub refuses the front matter of {CARD} ({faults}). "
                    "Correct it, and push again.",
                    status=400,
                )
            hf_raise_for_status(response)

        self._call(ask)

    def create(self, *, private: bool) -> None:
        self._call(lambda: self._api.create_repo(self.repository, private=private))

    def branch(self, name: str, commit: str) -> None:
        self._call(lambda: self._api.create_branch(self.repository, branch=name, revision=commit))

    def tag(self, name: str, commit: str) -> None:
        self._call(lambda: self._api.create_tag(self.repository, tag=name, revision=commit))

    def commit(
        self,
        branch: str,
        *,
        parent: str,
        message: str,
        uploads: Mapping[str, Path],
        removals: Sequence[str],
    ) -> str:
        """One commit, which the Hub refuses unless `branch` is still at `parent`."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        additions = [CommitOperationAdd(relative, path) for relative, path in uploads.items()]
        operations = [*map(CommitOperationDelete, removals), *additions]
        # Left to itself, the client silently skips whatever a .gitignore matches.
        self._call(
            lambda: self._api.preupload_lfs_files(
                self.repository,
                additions,
                revision=branch,
                free_memory=False,
                gitignore_content="# nothing\n",
            )
        )
        return self._call(
            lambda: self._api.create_commit(
                self.repository,
                operations,  # type: ignore[arg-type]
                commit_message=message,
                revision=branch,
                parent_commit=parent,
            ),
            revision=branch,
        ).oid

    def _call(
        self, request: Callable[[], _T], *, revision: str = "", waits: Sequence[float] = _WAITS
    ) -> _T:
        """Make a request, again after each of `waits` while its failure may pass."""
        try:
            return request()
        except HubError:
            raise
        except Exception as error:
            failure = explain(error, self.repository, revision)
            if failure is None:
                raise
        if not waits or failure.retry_after is None:
            raise failure  # with no cause attached, since that holds the request and its token
        seconds = min(max(waits[0], failure.retry_after), _RATE_WINDOW + 1)
        state = (
            "limits the rate of requests" if failure.status == 429 else "is busy or out of reach"
        )
        _log.warning("The Hub %s. Trying again in %d s.", state, seconds)
        time.sleep(seconds)
        return self._call(request, revision=revision, waits=waits[1:])


def explain(error: BaseException, repository: str, revision: str) -> HubError | None:
    """None for an error that is not the Hub's or the network's, such as a full disk."""
    from huggingface_hub import errors, get_token

    def failure(text: str, status: int | None = None, retry: float | None = None) -> HubError:
        text = text.replace(token, "<token>") if (token := get_token()) else text
        return HubError(f"{repository}: {text}", status=status, retry_after=retry)

    def answered(status: int, said: str | None, wait: float) -> HubError:
        fix = {
            401: "Run `hf auth login`, or set HF_TOKEN.",
            403: "Use a token with access to this repository.",
            412: f"Someone else has just pushed to {revision}. Look at that, then push again.",
            429: "Too many requests: try again in a few minutes.",
        }.get(status, "Try again.")
        retry = wait if status in (408, 429) or status >= 500 else None
        detail = f" ({said})" if said else ""
        return failure(f"the Hub answered {status}{detail}. {fix}", status, retry)

    if isinstance(error, ConnectionError | RuntimeError) and (
        xet := _XET_STATUS.search(str(error))
    ):
        # Its headers are lost, so at a rate limit the tries are spread over one window.
        status = int(xet[1])
        return answered(
            status, "uploading through Xet", _RATE_WINDOW / len(_WAITS) if status == 429 else 0
        )
    if isinstance(error, RuntimeError):  # how the client wraps a failed upload
        cause = explain(error.__cause__, repository, revision) if error.__cause__ else None
        return cause or failure(f"the upload failed ({error}). Push again.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return failure("HF_HUB_OFFLINE is set, so the Hub cannot be asked.")
    if isinstance(error, errors.GatedRepoError):
        return failure("it is gated. Accept its terms on the Hub, then run `hf auth login`.", 403)
    if isinstance(error, errors.RevisionNotFoundError):
        return failure(f"there is no branch, tag or commit {revision!r}.", 404)
    if isinstance(error, errors.RepositoryNotFoundError):
        return failure("no such repository on the Hub. If it is private, run `hf auth login`.", 404)
    if isinstance(error, errors.HfHubHTTPError):
        response = error.response
        return answered(response.status_code, error.server_message, _wait_asked(response.headers))
    if isinstance(error, errors.HTTPError | ConnectionError):  # type: ignore[attr-defined]
        # Only the type is shown: the text of a refused header would hold the token.
        text = f"the connection to the Hub failed ({type(error).__name__}). Try again."
        return failure(text, retry=0)
    return failure(str(error)) if isinstance(error, ValueError) else None


def _wait_asked(headers: Mapping[str, str]) -> int:
    """Seconds, by `Retry-After`, or by `RateLimit` if that says that no request is left."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    wait, limit = headers.get("Retry-After", ""), parse_ratelimit_headers(headers)
    # The Hub rounds the seconds down.
    reset = limit.reset_in_seconds + 1 if limit and limit.remaining == 0 else 0
    return max(int(wait) if wait.isdecimal() else 0, reset)
