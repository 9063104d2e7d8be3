from hypothesis import given
from hypothesis import strategies as st

from headway.runtime.last_words import LastWords
from headway.wire.live_pb2 import Progress


@given(st.text(min_size=1, max_size=20), st.integers(0, 5000))
def test_any_cause_fits_a_termination_message_with_both_its_ends(filler, times):
    encoded = LastWords(f"first {filler * times} last", Progress(step=3, reward=0)).encode()
    words = LastWords.decode(encoded.decode())
    assert len(encoded) <= 4096 and words.progress == Progress(step=3, reward=0)
    assert words.cause.startswith("first") and words.cause.endswith("last")


def test_the_end_of_a_log_stands_in_for_last_words():
    for text in ("exec format error", "3", '{"level": "fatal"}', "[" * 4000):
        assert LastWords.decode(text + "\n") == LastWords(text)
