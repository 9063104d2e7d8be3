import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.errors import BadInputError, FaultError
from headway.tasks.data import Dataset, locate_draw, prompt_of

ROWS = [{"prompt": "é\u2028 {x}", "meta": 7}, {"prompt": [{"role": "user", "content": "b"}], "meta": "007"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def dataset(tmp_path, content):
    (tmp_path / "data.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dataset(str(tmp_path / "data.jsonl"))


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\ufeff\r\n" + CLEAN.replace("\n", "\n \t\n\n"), CLEAN[:-1]],
)
def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path, content):
    data = dataset(tmp_path, content)
    assert [data[index] for index in range(len(data))] == ROWS
    assert data.fingerprint() == dataset(tmp_path, CLEAN).fingerprint()


def test_a_question_is_a_prompt_and_a_missing_column_is_none(tmp_path):
    data = dataset(tmp_path, '{"question": "q", "big": 12345678901234567890123}\n{"prompt": "p", "question": "q"}\n')
    assert (prompt_of(data[0]), prompt_of(data[1])) == ("q", "p")
    assert (data[0]["big"], data[1]["big"]) == (12345678901234567890123, None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'["a"]', "each line must be one JSON object"),
        (b'{"text": "a"}', "the row needs a `prompt` or a `question`; its keys are: text"),
        (b'{"prompt": [{"content": "a"}]}', "the prompt must be text, or a list of messages"),
        (b'{"prompt": []}', "the prompt must be text"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number_in_the_file(tmp_path, line, cause):
    with pytest.raises(BadInputError, match=re.escape(f"line 3: {cause}")):
        dataset(tmp_path, b'{"prompt": "a"}\r\n\r\n' + line)


@given(st.integers(1, 40), st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_each_epoch_draws_every_row_once(rows, seed, epoch):
    located = [locate_draw(epoch * rows + place, rows, seed) for place in range(rows)]
    assert sorted(located) == [(epoch, row) for row in range(rows)]


def test_the_order_of_rows_is_fixed_for_good():
    """Stored runs resume by draw number, so this order is part of their format."""
    assert [locate_draw(draw, 5, 7)[1] for draw in range(10)] == [4, 1, 2, 3, 0, 3, 2, 0, 1, 4]
    assert [locate_draw(draw, 5, 8)[1] for draw in range(10)] != [4, 1, 2, 3, 0, 3, 2, 0, 1, 4]


def test_a_url_gives_the_same_rows_as_the_file_and_its_errors_quote_no_secret(tmp_path):
    (tmp_path / "d.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n{"prompt": "b"}')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"127.0.0.1:{server.server_port}"
        assert Dataset(f"http://{site}/d.jsonl?x=1").fingerprint() == Dataset(str(tmp_path / "d.jsonl")).fingerprint()
        with pytest.raises(BadInputError, match=f"^cannot download http://{site}/absent: the server answered 404$"):
            Dataset(f"http://user:secret@{site}/absent?signature=secret")
        server.shutdown()


def test_a_row_at_the_limit_loads_and_one_past_it_is_refused_before_its_end(tmp_path):
    row = b'{"prompt": "' + "é".encode() * ((8 << 20) - 7) + b'"}'
    assert len(row) == 16 << 20 and len(dataset(tmp_path, row + b"\r\n" + row)) == 2
    with pytest.raises(BadInputError, match="line 1: the row is over 16 MiB"):
        Dataset("/dev/zero")


def test_a_download_is_tried_again_and_one_that_is_cut_short_is_an_error():
    body, answers = b'{"prompt": "a"}\n', [(503, 0), (200, 0), (200, 9)]

    class Flaky(SimpleHTTPRequestHandler):
        def do_GET(self):
            status, missing = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", len(body) + missing)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/d"
        assert len(Dataset(url)) == 1
        with pytest.raises(FaultError, match="broke off"):
            Dataset(url)
        server.shutdown()
