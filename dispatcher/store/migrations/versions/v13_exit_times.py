"""Format 13: when each attempt's program exited, which parts its run from its upload."""

from alembic import op
from sqlalchemy import Column, Double

revision = "13"
down_revision = "12"


def upgrade() -> None:
    op.add_column("attempts", Column("exited_at", Double))
