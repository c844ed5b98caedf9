"""The headers that make a browser save what a job wrote, and never run it as a page of ours."""

from urllib.parse import quote


def attachment_headers(name: str) -> dict[str, str]:
    """Return the headers of a reply that is to be saved as a file with this name."""
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "X-Content-Type-Options": "nosniff",
        # If a browser showed the file even so, it would have no scripts and not our origin.
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cache-Control": "no-store",
    }
