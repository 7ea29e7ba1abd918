"""Small damage to the text of a JSON document."""

from hypothesis import strategies as st


@st.composite
def mutated(draw, text):
    start = draw(st.integers(0, len(text) - 1))
    new = draw(st.sampled_from([b"", b"0", b"9", b"-", b'"', b",", b"[", b"}", b"null", b"1e9", b"\xff", text[:9]]))
    return text[:start] + new + text[start + draw(st.integers(0, 3)) :]
