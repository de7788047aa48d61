"""The interface that finds the instance behind a metadata request."""

from concurrent.futures import Future
from typing import Protocol

from metadata_proxy.model.identity import Identity, MetadataClient


class InstanceLookup(Protocol):
    def identify_now(self, client: MetadataClient, only_reads: bool) -> Identity | None:
        """Return the identity if it is known without waiting, or None if it needs `identify`.

        `only_reads` says that the request is a GET or a HEAD. Raises what the future would.
        """

    def identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Future[Identity]:
        """Start the lookup without blocking, so that a thread or an event loop can wait for it.

        The future ends by the deadline. It fails with InstanceNotFound if no single instance
        matches, and with Unavailable if the answer is not known yet. It never holds a guess.
        """
