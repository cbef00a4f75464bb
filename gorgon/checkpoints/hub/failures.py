"""Translates the failures of huggingface_hub into errors that give the cure."""

from collections.abc import Iterator
from contextlib import contextmanager

from gorgon.checkpoints.hub.names import HubName
from gorgon.checkpoints.hub.snapshots import cache_folder
from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.full_disk import reporting_full_disk

_TOKENS_PAGE = "https://huggingface.co/settings/tokens"


class HubUnreachable(GorgonError):
    """The Hub did not answer, so asking for another repository is of no use."""


@contextmanager
def explaining(name: HubName) -> Iterator[None]:
    try:
        with reporting_full_disk(cache_folder(), "set HF_HOME"):
            yield
    except GorgonError:
        raise
    except Exception as error:  # the HTTP library, and so the error types, differ between huggingface_hub releases
        raise _explain(name, error) from error


def _explain(name: HubName, error: BaseException) -> GorgonError:
    from huggingface_hub import errors

    repo = name.repo
    # A failed download is reported as a miss in the local cache, with the real reason as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    said = one_line(getattr(error, "server_message", None) or "", 160)
    if isinstance(error, errors.GatedRepoError) or (status == 403 and "gated" in said.lower()):
        terms = f"accept its terms at https://huggingface.co/{repo}"
        if status == 401:
            return GorgonError(f"{repo} is gated; {terms} and run `hf auth login`")
        return GorgonError(
            f"{repo} is gated, and your token lacks the right to read it (HTTP {status}); "
            f"{terms}, and give the token access to gated repositories at {_TOKENS_PAGE}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return GorgonError(
            f"{name} is not a folder or fully downloaded, and HF_HUB_OFFLINE is set; unset it to download"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return GorgonError(f"{repo} has no branch, tag or commit called {name.revision!r}; check the revision")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return GorgonError(f"the Hugging Face Hub lacks a file of {repo} ({one_line(error)}); try again later")
    if status == 403:
        return GorgonError(
            f"the Hugging Face Hub denies access to {repo} (HTTP 403{said and ': '}{said}); "
            f"if it is gated or private, give your token the right to read it at {_TOKENS_PAGE}"
        )
    if status in (401, 404):
        return GorgonError(
            f"{name} is neither a folder nor a model that you can access on the Hugging Face Hub (HTTP {status}); "
            "check the spelling, or run `hf auth login` if it is private"
        )
    if status is not None:
        return GorgonError(f"the Hugging Face Hub answered HTTP {status} for {repo}; try again later")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return GorgonError(
            f"cannot save {repo} in {cache_folder()}: {error.strerror}; set HF_HOME to a writable folder"
        )
    return HubUnreachable(
        f"{name} is not a folder and cannot be downloaded from the Hugging Face Hub "
        f"({one_line(error, 120) or type(error).__name__}); check the network connection, or give a local folder"
    )
