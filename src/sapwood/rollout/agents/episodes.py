"""One turn of an episode, and the verdict on a finished one."""

import asyncio
from dataclasses import dataclass
from typing import Any

from sapwood.records import Item, Message, Turn
from sapwood.records.item import FinishReason
from sapwood.rollout.agents.calls import Output
from sapwood.rollout.agents.environment import Step
from sapwood.rollout.agents.policy import Said
from sapwood.rollout.agents.tools import Toolbox
from sapwood.rollout.agents.worlds import World, Worlds
from sapwood.rollout.stage import Stage

ENVIRONMENT = "environment"
"""The name of an environment's score, among those of the judges."""


@dataclass
class _Effects:
    results: list[Message]
    outputs: list[Output]
    notes: dict[str, Any]
    step: Step | None = None


@dataclass
class Episodes:
    """Those of one group."""

    stage: Stage
    toolbox: Toolbox
    worlds: Worlds
    slots: asyncio.Semaphore

    async def play(self, item: Item, stage: Stage) -> None:
        while not item.rollout.finished:
            await self.turn(item, stage.sampling.max_new_tokens)

    async def turn(self, item: Item, max_tokens: int) -> int:
        """Returns the tokens that it sampled. The turn joins the item all at once, so a save never has half of it."""
        last = len(item.agent.turns) + 1 >= self.worlds.settings.max_turns
        try:
            async with self.slots:
                world = await self.worlds.open(item)
            said = await self.worlds.policy.reply(item, self.stage, max_tokens, last)
            async with self.slots:
                effects = _Effects([], [], {}) if said.cut_off else await self._act(item, said.message, world)
            self._record(item, said, effects, last)
        except BaseException:
            await self.worlds.close(item)
            raise
        return said.tokens

    async def verify(self, item: Item) -> None:
        """Judge it in its own sandbox, which is then removed."""
        if item.rollout.finished:
            if self.worlds.environments:
                item.judger.reward.setdefault(ENVIRONMENT, item.agent.extra_info.get("reward", 0.0))
            sandbox = await self.worlds.sandbox_of(item)
            await self.stage.judge(item, **{"sandbox": sandbox} if sandbox else {})
        await self.worlds.close(item)

    async def _act(self, item: Item, reply: Message, world: World) -> _Effects:
        if calls := reply.get("tool_calls"):
            # In order, since a later call may rely on what an earlier one did.
            outputs = [await self.toolbox.run(call, item.data, world.sandbox) for call in calls]
            names = [call["function"]["name"] for call in calls]
            results = [
                {"role": "tool", "tool_call_id": call["id"], "name": name, "content": output.text}
                for call, name, output in zip(calls, names, outputs)
            ]
            return _Effects(
                results, outputs, await self.worlds.save(item) if self.toolbox.in_sandbox & {*names} else {}
            )
        if environments := self.worlds.environments:
            step = await environments.step(world.environment, reply["content"])
            heard = step.observation or not step.done
            return _Effects([{"role": "user", "content": step.observation}] if heard else [], [], {}, step)
        return _Effects([], [], {})

    def _record(self, item: Item, said: Said, effects: _Effects, last: bool) -> None:
        step, following = effects.step, None
        reason: FinishReason | None = None
        if said.cut_off:
            reason = "length"
        elif not effects.results or (step and step.done):
            reason = "stop"
        elif last:
            reason = "tool_call"
        elif (following := self.worlds.policy.after(said, effects.results, self.stage)) is None:
            reason = "length"

        rollout, agent = item.rollout, item.agent
        unanswered = bool(said.message.get("tool_calls")) and not effects.outputs
        flawed = unanswered or not all(output.clean for output in effects.outputs)
        masked = flawed and self.worlds.settings.credit == "trace"
        agent.turns.append(Turn(node=said.node, masked=masked, reward=step.reward if step else None))
        agent.messages += [said.message, *effects.results]
        notes = agent.extra_info = agent.extra_info | effects.notes
        notes["tool_errors"] = notes.get("tool_errors", 0) + sum(output.failed for output in effects.outputs)
        if step:
            notes["reward"] = notes.get("reward", 0.0) + step.reward
        rollout.leaf, rollout.finish_reason, rollout.response = following or said.node, reason, said.message["content"]
        self.stage.changed()
