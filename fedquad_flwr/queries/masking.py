"""What secure aggregation adds to a real site's replies, and its own three queries."""

from dataclasses import replace
from functools import partial

from fedquad_flwr.queries.declaration import Combine, Field, Query

_text = partial(
    Field, combine=Combine.EACH, only="site", accepts=lambda value: isinstance(value, str)
)
_OFFER = _text("offer")

# These take the place of all that is averaged or added.
MASKED_FIELDS = (
    Field("masked", Combine.EACH, (None,), only="site"),
    _text("receipt"),
    _text("content"),
)
# These come with them. Where the server must ask again, they come alone.
PROTOCOL_FIELDS = (_OFFER, _text("opened_for", optional=True), _text("lacks", optional=True))

DEALING = Query("deal", "dealing keys", (_OFFER,), quorum=False, failure=None)
CONFIRMING = Query("confirm", "confirming", (_text("signature"),), quorum=False, failure=None)
REVEALING = Query("reveal", "unmasking", (_text("shares"),), quorum=False, failure=None)


def as_masked(query: Query, with_answer: bool = True) -> Query:
    """The query as it is on the wire."""
    if not with_answer:
        return Query(query.kind, query.title, PROTOCOL_FIELDS)
    own = (field for field in query.fields if field.combine is Combine.EACH)
    return replace(query, fields=(*own, *MASKED_FIELDS, *PROTOCOL_FIELDS))


def summed_part(query: Query) -> Query:
    """The query as it is under the masks."""
    summed = (field for field in query.fields if field.combine is not Combine.EACH)
    return Query(query.kind, query.title, tuple(summed))


def open_part(query: Query) -> Query:
    """The summed fields whose names or shapes aren't declared, of which a site may have any."""
    fields = (replace(each, optional=True) for each in summed_part(query).fields if each.is_open)
    return Query(query.kind, query.title, tuple(fields))
