"""The Redis store: each call is a Lua script, on one primary and on its clock."""
