"""How a group's replies come about. The base class samples one reply for each item."""

from collections.abc import Collection, Iterable
from typing import Self

from sapwood.concurrency import together
from sapwood.records import Group, Item, Node, Task
from sapwood.rollout.stage import Stage


class Workflow:
    provides: Collection[str] = ()
    """The names that it passes to judges."""
    gives_reward = False
    """Whether it can score replies with no judge."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def prepare(self, task: Task) -> Task:
        """The task as the model will see it, for example with the schemas of tools."""
        return task

    def problems(self, tasks: Iterable[Task]) -> list[str]:
        """Why rows cannot be run, each with its file, row and field."""
        return []

    async def run(self, stage: Stage) -> None:
        """Fill `stage.group.items`. After a resume, some are there already, finished or not."""
        items = stage.group.items
        items += map(stage.new_item, range(len(items), stage.size))

        async def finish(item: Item) -> None:
            await stage.attempt(item, self.episode)
            stage.judge(item)

        await together(map(finish, items))

    def credit(self, group: Group) -> None:
        """Give turns their own rewards and advantages, once the group's rewards are final."""

    async def episode(self, item: Item, stage: Stage) -> None:
        """One attempt at one item, from wherever its rollout stands."""
        rollout = item.rollout

        def keep(node: Node) -> None:
            rollout.leaf, rollout.finish_reason = node, "paused"

        reply = await stage.reply(rollout.leaf or stage.group.prompt, stage.seed(item), on_pause=keep)
        rollout.leaf, rollout.finish_reason = reply.node, reply.finish_reason
        rollout.response = stage.config.data.reply_prefix + stage.codec.reply_text(reply.tokens, stage.sampling.stop)
