"""Format 12: when each attempt's program exited, which parts its run from its upload."""

from alembic import op
from sqlalchemy import Column, Double

revision = "12"
down_revision = "11"


def upgrade() -> None:
    op.add_column("attempts", Column("exited_at", Double))
