"""From judged groups to what the loop would train on, with no event loop and no weights."""

from sapwood.loop.credit import credited_batch, update
from sapwood.policy.learn.objective import Example, Objective
from sapwood.support.concurrency import run_to_end


def batch_of(groups, config, workflow=None, policy=None):
    """The loop's batch. Items get their advantage or `left_out`, and with a `workflow` their turns do too.

    Only an algorithm that asks for logprobs (`distill`, or `rloo` with a KL term) needs a `policy`.
    """
    turns = [workflow.credit] if workflow else []
    return run_to_end(credited_batch(groups, config.train.method, policy, config.rollout, *turns))


def examples_of(groups, config, workflow=None, skip_idle=True, policy=None):
    """The replies that the learner would get. Each has `.sample`, `.advantages` (for each token) and `.weight`."""
    batch = batch_of(groups, config, workflow, policy)
    objective = Objective(batch.loss, batch.settings, config.policy.value_head)
    examples = map(Example, batch.samples, batch.advantages or [None] * len(batch.samples), batch.weights)
    return [example for example in examples if not (skip_idle and objective.ignores(example.advantages))]


def updates(config, steps):
    """The metrics of the loop's update on each list of groups in `steps`, and the learner afterwards."""
    from sapwood import Policy

    async def train():
        rows, rates = [], (config.train.learning_rate, config.train.value_learning_rate)
        async with Policy(config.policy) as policy:
            for step, groups in enumerate(steps, 1):
                batch = await credited_batch(groups, config.train.method, policy, config.rollout)
                rows.append(await update(policy, [(batch, 1.0)], config.train.passes, rates, step))
            return rows, policy._backend.learner

    return run_to_end(train())


def loss_and_gradient(config, examples, own_version=0):
    """The loss of the examples, and its gradient by name, on the config's model as it starts."""
    from sapwood.policy.learn.learner import Learner

    learner, algorithm = Learner.load(config.policy), config.train.method
    if algorithm.needs_reference or algorithm.loss_function().reference:
        for example, logprobs in zip(examples, learner.logprobs([one.sample for one in examples], "reference")):
            example.reference_logprobs = logprobs
    objective = Objective(algorithm.loss_function(), algorithm.loss_settings(), algorithm.needs_value_head, own_version)
    outcome = learner.forward(examples, objective, backward=True)
    return outcome.sums["loss"], {name: weight.grad for name, weight in learner.optimiser.parameters.items()}
