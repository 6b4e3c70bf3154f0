"""A leader's term, against a scripted server and by a clock that the test moves."""

import asyncio

from tests.kube.servers import Server, in_turn, refuse, reply
from torchrelay.kube import static_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.operator.election import LeaderElector, LeaseName


def held_by(holder):
    return reply({"metadata": {}, "spec": {"holderIdentity": holder}})


def test_a_term_that_has_lapsed_is_over_even_if_the_lease_is_free_again():
    """Another has led meanwhile, so the writes and orders that this term holds back are outdated."""
    moments = [0]

    async def scenario(server):
        async with AsyncApi(static_config(server.url)) as api:
            election, leads = LeaderElector(api, LeaseName("ns", "lease"), "me", lambda: moments[-1]), []
            for answers in (
                [refuse(404), held_by("me")],
                [refuse(500)],
                [in_turn(lambda _: moments.append(60), held_by(""))],
                [held_by("")],
            ):
                server.will(*answers)
                await election.try_acquire_or_renew()
                leads.append(election.leads())
            return leads

    with Server() as server:
        server.default = held_by("me")
        assert asyncio.run(scenario(server)) == [True, True, False, True]
