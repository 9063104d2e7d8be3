import torch
from hypothesis import given
from hypothesis import strategies as st

from headway.rollout.engines.pages import Chain, CompactPool


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=40))
def test_every_chain_keeps_its_tokens_and_no_page_is_wasted(operations):
    pool, chains, written, counter = CompactPool(4, torch.float32), {}, {}, 0
    for name, tokens in operations:
        if tokens:
            pool.extend(chains.setdefault(name, Chain(0)), tokens)
            slots = pool.slots(chains[name])[-tokens:]
            assert slots[-1] == pool.last_slot(chains[name])
            values = torch.arange(counter, counter := counter + tokens).float()
            pool.write(0, torch.tensor(slots), values.view(-1, 1, 1), -values.view(-1, 1, 1))
            written.setdefault(name, []).extend(values.tolist())
        elif name in chains:
            pool.free([chains.pop(name)])
            del written[name]
        assert len(pool.owners) == sum(-(-chain.length // 4) for chain in chains.values())
        for each, chain in chains.items():
            keys, values = (stored[chain.pages].flatten()[: chain.length] for stored in pool.read(0))
            assert keys.tolist() == (-values).tolist() == written[each]
