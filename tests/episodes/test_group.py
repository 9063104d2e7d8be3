import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headway.episodes.group import Episode, Group, Segment

values = st.recursive(st.none() | st.integers() | st.text() | st.floats(allow_nan=False), st.lists, max_leaves=4)


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), min_size=1), min_size=1, max_size=6), values, st.text())
def test_a_group_survives_its_trip_through_bytes(answers, value, text):
    segments = [Segment.given([1, 2])]
    segments += [
        Segment.sampled(n // 2, ids, -np.arange(len(ids)) / 4, [n] * len(ids)) for n, ids in enumerate(answers)
    ]
    episodes = [Episode(len(answers), True, [{"role": "assistant", "content": text}])]
    group = Group(segments, episodes, {"value": value}, {"states": np.eye(2, 3, dtype=np.float16)})

    copy = Group.from_bytes(group.to_bytes())
    assert (copy.episodes, copy.row) == (group.episodes, group.row)
    np.testing.assert_equal([vars(each) for each in copy.segments], [vars(each) for each in segments])
    np.testing.assert_array_equal(copy.extras["states"], group.extras["states"], strict=True)
    assert copy.sampled_ids(episodes[0])[-len(answers[-1]) :].tolist() == answers[-1]
