from hypothesis import given
from hypothesis import strategies as st

from headway.cli.progress import LineFeed


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "poll", "go back"]), st.integers(0, 3))))
def test_each_new_line_is_given_once_though_the_file_is_replaced_by_its_beginning(tmp_path_factory, events):
    (path := tmp_path_factory.mktemp("feed") / "log").write_bytes(b"from an earlier start\n")
    feed, added, given_lines = LineFeed(path), [], []
    for event, count in events:
        if event == "add":
            added.append(line := str(len(added)).encode())
            with path.open("ab") as file:
                file.write(line + b"\n")
        else:
            given_lines += feed.poll()
        if event == "go back":
            kept = path.read_bytes().splitlines(keepends=True)[:count]
            path.unlink()
            path.write_bytes(b"".join(kept))
    assert given_lines + feed.poll() == added
    feed.close()
