"""Why a site cannot connect. Flower's own errors don't tell the causes apart."""

import socket
import ssl
import time

import httpx

from fedquad_flwr.services.enrolment import Invitation, PublicSite

TIMEOUT = 10.0
# The SuperLink refuses a request that was signed this many seconds in its future, or in its past.
MOST_AHEAD, MOST_BEHIND = 5, 300


def why_not_connected(invitation: Invitation, site: PublicSite) -> str | None:
    """None if nothing is in the way. Like the SuperNode, this goes through any HTTPS_PROXY."""
    trust = ssl.create_default_context(cadata=invitation.certificate)
    url, sent = f"https://{invitation.address}/admitted/{site.node_digest}", time.time()
    try:
        response = httpx.get(url, verify=trust, timeout=TIMEOUT)
    except httpx.HTTPError as error:
        return _network_fault(error, invitation)
    if response.is_server_error:
        return "the server's SuperLink is starting, or has stopped"
    try:
        answer = response.json()
        admitted, ahead, behind = (
            answer["admitted"],
            sent - answer["time"],
            answer["time"] - time.time(),
        )
    except (ValueError, KeyError, TypeError):
        return f"{invitation.address} does not answer as `fedquad server start` does"
    if ahead >= MOST_AHEAD or behind >= MOST_BEHIND:
        gap = f"{ahead:.0f} s ahead of" if ahead > 0 else f"{behind:.0f} s behind"
        return f"this machine's clock is {gap} the server's. Set both clocks right"
    if not admitted:
        return (
            f"this site is not admitted. Send {site.name}.pub to the server's operator, for "
            "`fedquad server admit`"
        )
    return None


def _network_fault(error: BaseException, invitation: Invitation) -> str:
    host, port = invitation.host, invitation.port
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, socket.gaierror):
            return f"the name {host} is not known here. Check the name, and this machine's DNS"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"the certificate at {invitation.address} is not that of the invitation "
                f"({cause.verify_message}). Ask for a new invitation, or whether a firewall "
                "inspects TLS"
            )
        if isinstance(cause, ConnectionRefusedError):
            return f"nothing listens on port {port} of {host}. Has the server been started?"
        cause = cause.__cause__ or cause.__context__
    return f"port {port} of {host} cannot be reached ({error}). Check the network and the firewalls"
