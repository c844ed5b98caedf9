"""Format 14: an index by which a user's jobs in one state are found without reading the others."""

from alembic import op

revision = "14"
down_revision = "13"


def upgrade() -> None:
    op.create_index("jobs_by_user_and_state", "jobs", ["user", "state", "id"])
