"""How stored JSON shows that its caller left a field unset.

Every field is stored, since a default may be made anew or change with a deploy. An unset one has
tabs between its name and the colon. That is whitespace, which every other reader of the JSON
passes over, and a tab within data is always escaped.
"""

OUTER = '"\t:'  # a field of the outermost model, where no other mark is needed
INNER = '"\t\t:'  # a field at any depth
VERBATIM = '"\t\t\t:'  # a default that is not validated, as pydantic did not for the caller


def nested(name: str, text: str) -> str:
    """Return the JSON of a model whose one field holds `text`, with the marks where they are read."""
    body = text.rstrip("\t")
    return f'{{"{name}":{body.replace(OUTER, INNER)}}}{text[len(body) :]}'
