"""The checks that come before any weights are downloaded or loaded, cheapest first."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

from headway.errors import BadInputError
from headway.reward.scorer import Scorer
from headway.rollout.engines import ENGINES
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.model_files import check_model, has_chat_template
from headway.trainer.algorithms import build_algorithm


def check_run(spec: Spec) -> Dataset:
    build_algorithm(spec.algorithm)
    ENGINES[spec.rollout.engine]
    data = Dataset(spec.data.train)
    with ThreadPoolExecutor(1) as beside:  # The rewards load in another process, and the model's check may wait.
        model = beside.submit(_check_model, spec, data)
        asyncio.run(_load_rewards(spec, data))
        model.result()
    if spec.algorithm.group_size == 1:
        print(
            "warning: with algorithm.groupSize 1, no answer has another to beat, so nothing is learned", file=sys.stderr
        )
    return data


def _check_model(spec: Spec, data: Dataset) -> None:
    check_model(spec.model)
    if data.has_messages and not has_chat_template(spec.model):
        raise BadInputError(f"the data's prompts are messages, but {spec.model.name} has no chat template")


async def _load_rewards(spec: Spec, data: Dataset) -> None:
    scorer = Scorer(spec.reward, [column for column in data.columns if column != "prompt"], quiet=True)
    try:
        await scorer.start()
    finally:
        scorer.close()
