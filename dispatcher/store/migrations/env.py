"""Alembic runs this to migrate the connection that the store hands it."""

from alembic import context

if __name__ == "env_py":
    context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
    context.run_migrations()
