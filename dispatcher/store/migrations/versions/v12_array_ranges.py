"""Format 12: the range of each array's ids, by which it is counted without reading its jobs."""

from alembic import op
from sqlalchemy import Column, types

revision = "12"
down_revision = "11"

Text = types.Text().with_variant(types.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("specs", Column("first_job", Text))
    op.add_column("specs", Column("last_job", Text))
    op.execute(
        """
        UPDATE specs SET first_job = found.first_job, last_job = found.last_job
        FROM (
            SELECT submission, entry, min(id) AS first_job, max(id) AS last_job
            FROM jobs WHERE element IS NOT NULL GROUP BY submission, entry
        ) AS found
        WHERE specs.submission = found.submission AND specs.entry = found.entry
        """
    )
