"""The prompts and tokens that both sides are fed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity.generation.prompts import Form, Prompt
from parity.generation.stepping import Runner, Stepper
from parity.records import Array

_STEPS = 12
_LONGEST_PROMPT = 24
_SHORTEST = 8
"""Inputs shorter than this say nothing of how long a sequence the models take."""
_LATE_FEEDS = (1, 1, 3)
_SHARES = (1, 2 / 3, 1 / 3)


@dataclass(frozen=True)
class Schedule:
    """A prompt, and how many tokens each later step is fed."""

    whole: Prompt
    feeds: tuple[int, ...]

    @property
    def ends(self) -> list[int]:
        """The length after each step."""
        return np.cumsum([self.whole.length - sum(self.feeds), *self.feeds]).tolist()  # type: ignore[no-any-return]

    @property
    def prompt(self) -> Prompt:
        return self.whole.cut(stop=self.ends[0])

    def until(self, step: int) -> Schedule:
        return Schedule(self.whole.cut(stop=self.ends[step]), self.feeds[:step])

    def full(self, stepper: Stepper) -> list[Array]:
        """Each step's scores, from a pass over all the tokens."""
        scores = stepper.full(self.whole, 1 + sum(self.feeds))
        return np.split(scores, np.cumsum([1, *self.feeds[:-1]]), 1) if self.feeds else [scores]

    def cached(self, stepper: Stepper, runs: Sequence[Runner | None] = ()) -> Iterator[Array]:
        """Each step's scores, within `Stepper.kept`. ``runs`` make the last few calls."""
        session, ends = stepper.start(self.prompt), self.ends
        runners = [*[None] * len(ends), *runs][-len(ends) :]
        for start, end, run in zip([ends[0], *ends], ends, runners, strict=False):
            session.append(self.whole.tokens[:, start:end])
            yield session.scores(run)[:, -max(end - start, 1) :]


def schedules_for(
    form: Form, steps: int | None, start_token: int | None, one_token: bool, pads: bool
) -> list[Schedule]:
    """Many steps after a short prompt, then a few after a prompt nearly as long as the inputs."""
    given = form.prompt
    room = given.length if given.length >= _SHORTEST else _SHORTEST
    if form.has_encoder:
        steps, length = steps or min(_STEPS, room - 1), 1
    else:
        steps = steps or min(_STEPS, room * 2 // 3)
        length = int(np.clip(room - steps, min(room // 3, 4), _LONGEST_PROMPT))
    rng = np.random.default_rng(0)
    known = given.tokens[given.visible]
    known = known if len(np.unique(known)) > 2 else np.arange(2, 10)

    def made(length: int, feeds: tuple[int, ...], samples: Array) -> Schedule:
        tokens = rng.choice(known, (len(samples), length + sum(feeds)))
        visible = np.ones(tokens.shape, bool)
        for row, sample in enumerate(samples):
            share = _SHARES[(row + (len(samples) == 1)) % len(_SHARES)] if pads else 1
            padding = length - max(round(length * share), 1)
            real = given.tokens[sample, given.visible[sample]][: length - padding]
            tokens[row, padding : padding + len(real)] = real
            visible[row, :padding] = False
        if not given.visible.all():
            tokens[~visible] = given.tokens[~given.visible][0]
        if form.has_encoder and start_token is not None:
            tokens[:, 0] = start_token
        return Schedule(Prompt(tokens, visible, samples), feeds)

    late = _LATE_FEEDS[:2] if one_token else _LATE_FEEDS
    # The second has the samples in another order, which shows what the first has left behind.
    return [
        made(length, (1,) * steps, given.samples),
        made(room - sum(late), late, np.roll(given.samples, 1)),
    ]
