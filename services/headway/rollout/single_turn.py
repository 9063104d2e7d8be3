"""From a lease to a group in which every episode is one answer to the prompt."""

import json

from headway.episodes.group import Episode, Group, Segment
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.rollout.engines.interface import Engine, Request
from headway.tasks.chat import Chat
from headway.tasks.data import prompt_of
from headway.wire.control_pb2 import Lease


async def play(lease: Lease, chat: Chat, engine: Engine) -> Group:
    row, sampling = json.loads(lease.row_json), lease.sampling
    prompt = chat.encode(prompt_of(row))
    room = chat.room_after(prompt, sampling.max_tokens)
    answers = await engine.generate(
        Request(prompt, sampling.answers, room, sampling.temperature, chat.end_tokens, sampling.seed)
    )
    if len(answers) != sampling.answers or not all(answer.ids for answer in answers):
        count = sum(bool(answer.ids) for answer in answers)
        raise DrawFailedError(Outcome.EMPTY_ANSWER, f"{count} of {sampling.answers} answers came back with any token")
    segments = [
        Segment.given(prompt),
        *(Segment.sampled(0, each.ids, each.logprobs, each.versions) for each in answers),
    ]
    return Group(
        segments=segments,
        episodes=[
            Episode(leaf, answer.finished, [{"role": "assistant", "content": chat.decode(segments[leaf].ids)}])
            for leaf, answer in enumerate(answers, 1)
        ],
        row=row,
    )
