"""The writer's order and fairness, with writes that end when the test says."""

import asyncio

from tests.support.manifests import job, role
from torchrelay.dialects import registry
from torchrelay.kube import ApiError
from torchrelay.operator.informers.jobs import JobKey
from torchrelay.operator.workqueue import WorkQueue
from torchrelay.operator.write_scheduler import WriteScheduler
from torchrelay.operator.writes import CREATE, DELETE, JOB, PATCH, Write

ANY_JOB = registry.to_job(job(master=role()))


def key(name, namespace="ns"):
    return JobKey("kubeflow.org/v1", namespace, name)


class Scene:
    def __init__(self):
        self.queue, self.events, self.sent, self.under_way = WorkQueue(), [], [], {}
        self.writer = WriteScheduler(
            self.queue, lambda _: 0, lambda _, events: self.events.extend(events), lambda: None
        )

    def write(self, name, verb=CREATE, kind="Pod"):
        label = name if verb == CREATE else f"{verb} {name}"

        async def send():
            self.sent.append(label)
            self.under_way[label] = asyncio.get_running_loop().create_future()
            await self.under_way[label]

        return Write(verb, kind, name, send, is_required=verb == CREATE)

    async def plan(self, key, *writes):
        self.writer.submit(key, ANY_JOB, self.writer.prepare(key, writes))
        await self.settle()

    async def plan_pods(self, key, count):
        await self.plan(key, *(self.write(f"{key.name}-{number}") for number in range(count)))

    async def answer(self, error=None):
        for label in list(self.under_way):
            future = self.under_way.pop(label)
            future.set_exception(error) if error else future.set_result(None)
        await self.settle()

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


def in_a_scene(test):
    async def play():
        await test(Scene())

    def run():
        asyncio.run(play())

    return run


@in_a_scene
async def test_a_huge_job_whose_writes_hang_holds_up_no_small_one(scene):
    await scene.plan_pods(key("huge"), 2000)
    await scene.plan_pods(key("small"), 4)
    assert scene.sent[16:] == ["small-0", "small-1", "small-2", "small-3"]


@in_a_scene
async def test_a_namespace_whose_writes_hang_holds_up_no_other(scene):
    for number in range(100):
        await scene.plan_pods(key(f"stuck{number}"), 4)
    await scene.plan_pods(key("other", "elsewhere"), 2)
    assert scene.sent[32:] == ["other-0", "other-1"]


@in_a_scene
async def test_a_new_plan_repeats_nothing_and_withdraws_what_it_no_longer_wants(scene):
    await scene.plan_pods(key("a"), 100)
    await scene.answer()
    await scene.plan_pods(key("a"), 40)
    while scene.under_way:
        await scene.answer()
    assert scene.sent == [f"a-{number}" for number in range(40)]
    [event] = scene.events
    assert event.reason == "SuccessfulCreatePod"
    assert event.message.endswith("a-10, a-11 and 28 more")


@in_a_scene
async def test_a_job_is_queued_once_when_the_watch_has_shown_all_its_writes(scene):
    await scene.plan_pods(key("a"), 3)
    await scene.answer()
    for number in range(3):
        assert len(scene.queue) == 0
        assert scene.writer.observe_change(key("a"), "Pod", f"a-{number}")
        scene.writer.enqueue_when_settled(key("a"))
    assert len(scene.queue) == 1


@in_a_scene
async def test_one_pods_writes_keep_their_order_and_the_jobs_own_come_last(scene):
    release, delete = scene.write("pod", PATCH), scene.write("pod", DELETE)
    await scene.plan(key("a"), scene.write("a", PATCH, JOB), release, delete)
    for label in ("Patch pod", "Delete pod", "Patch a"):
        assert list(scene.under_way) == [label]
        await scene.answer()


@in_a_scene
async def test_a_write_that_shows_no_change_holds_up_no_other_to_its_pod(scene):
    for verbs in ([PATCH], [PATCH], [PATCH, DELETE]):
        await scene.plan(key("a"), *(scene.write("pod", verb) for verb in verbs))
        await scene.answer()
    assert scene.sent == ["Patch pod", "Delete pod"]


@in_a_scene
async def test_a_spent_quota_is_not_tried_for_every_pod_and_the_job_comes_back(scene):
    await scene.plan_pods(key("a"), 2000)
    while not scene.events:
        await scene.answer(error=ApiError(403, message="exceeded quota"))
    assert len(scene.sent) <= 32
    assert await scene.queue.take() == key("a")
    assert [event.reason for event in scene.events] == ["FailedCreatePod"]


@in_a_scene
async def test_a_job_sends_nothing_until_retry_after_has_passed(scene):
    await scene.plan_pods(key("a"), 20)
    await scene.answer(error=ApiError(429, retry_after=100))
    while not scene.events:
        await scene.settle()
    for _ in range(2):
        await scene.plan_pods(key("a"), 20)
    await scene.plan_pods(key("b"), 1)
    assert scene.sent[16:] == ["b-0"]


@in_a_scene
async def test_a_job_does_not_say_that_all_is_done_before_its_pod_is_marked(scene):
    writes = (scene.write("a", PATCH, JOB), scene.write("pod", PATCH))
    await scene.plan(key("a"), *writes)
    await scene.answer(error=ApiError(500))
    assert scene.sent == ["Patch pod"]
    await scene.plan(await scene.queue.take(), *writes)
    await scene.answer()
    assert scene.sent == ["Patch pod", "Patch pod", "Patch a"]
