"""Statements that write many rows at once."""

import sqlite3

from sqlalchemy import Column, Integer, MetaData, Table, create_engine, select

from dispatcher.store.bulk import inserting


def test_lists_of_any_length_are_written_in_order_by_few_statements():
    statements, written = set(), []

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            statements.add(statement)
            return super().execute(statement, *values)

    table = Table("t", MetaData(), Column("n", Integer))
    engine = create_engine("sqlite://", connect_args={"factory": Watched})
    table.create(engine)
    bulk = inserting(table, "n")
    with engine.begin() as db:
        for length in range(300):
            bulk.run(db, ((n,) for n in range(length)))
            written += range(length)
        assert len(statements) == 20
        assert db.execute(select(table)).scalars().all() == written
