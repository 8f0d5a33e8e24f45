"""The PostgreSQL store. Only `store`, `pool` and `listener` need asyncpg."""
