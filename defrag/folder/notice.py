"""A notice is a small object in a store that says whose upload is under way.

It stands in for a lock, which a store does not have: the last run to post it goes on, and an
earlier one stops. It also tells readers why a packed folder has no manifest.
"""

import json
from dataclasses import dataclass
from typing import Any

from defrag.support.errors import DefragError
from defrag.support.stores import Url


@dataclass(frozen=True)
class UploadNotice:
    """The object at `url` that says whose upload is under way, as the run `owner` sees it."""

    url: Url
    owner: str

    def post(self, **details: object) -> None:
        """Declare that the upload is ours, which stops any run that posted the notice before."""
        self.url.write_bytes(json.dumps({"owner": self.owner, **details}).encode())

    def check_not_lost(self) -> None:
        """Raise DefragError if another run has posted or deleted the notice since we posted it."""
        if read_notice(self.url).get("owner") != self.owner:
            raise DefragError(
                f"This run has stopped, because another run has taken over {self.url.parent}. "
                "Files of both runs may be there, so run one of them again with --overwrite."
            )


def read_notice(url: Url) -> dict[str, Any]:
    """Return the owner and the details of the notice at this URL, or {} if there is none."""
    if not url.is_file():
        return {}
    return dict(json.loads(url.read_bytes()))


def explain_unfinished_folder(url: Url) -> str:
    """Tell a reader how to get the folder finished whose notice lies at this URL."""
    if read_notice(url).get("is_staged"):
        return (
            "A run is replacing it, or was interrupted while doing so. The store holds all of the "
            "new files, so the same command finishes it on any machine."
        )
    return (
        "A run is uploading it, or was interrupted while doing so. The same command will resume "
        "it, either on the machine that has its work folder or from its original inputs."
    )
