"""For each run an empty schema in PostgreSQL, which is dropped afterwards."""

import contextlib
import secrets
from collections.abc import Iterator


@contextlib.contextmanager
def fresh(url: str | None) -> Iterator[str | None]:
    if not url:
        yield None
        return
    import psycopg

    schema = f"bench_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}"
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")
