import io
import json
import tarfile

import pytest

from headway.errors import BadInputError
from headway.runtime.storage.results import receive, send
from tests.support.stored import claimed, commit


@pytest.fixture
def sent(tmp_path):
    storage = claimed(tmp_path / "run")
    commit(storage, 2, weights=bytes(range(256)) * 9)
    (tmp_path / "run" / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n')
    send(storage, stream := io.BytesIO())
    return stream.getvalue()


def test_an_unfinished_run_gives_its_checkpoint_and_the_logs_that_lead_to_it(sent, tmp_path):
    receive(io.BytesIO(sent), tmp_path / "out")
    assert (tmp_path / "out/model/weights").read_bytes() == bytes(range(256)) * 9
    assert (tmp_path / "out/metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'
    assert json.loads((tmp_path / "out/result.json").read_text())["outcome"] == "unfinished"


def test_a_stream_that_is_cut_anywhere_is_an_error(sent, tmp_path):
    for length in range(0, len(sent.rstrip(b"\0")), 128):
        with pytest.raises(tarfile.TarError):
            receive(io.BytesIO(sent[:length]), tmp_path / "out")


def test_a_damaged_model_is_not_handed_out(sent, tmp_path):
    next((tmp_path / "run").glob("checkpoints/*/model/weights")).write_bytes(bytes(256 * 9))
    with pytest.raises(BadInputError, match="weights fails its checksum"):
        send(claimed(tmp_path / "run"), io.BytesIO())


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(BadInputError, match="leads out"):
        receive(io.BytesIO(tarfile.TarInfo("../escaped").tobuf() + bytes(1024)), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()
