"""From the rule for one expert's weight to the rules for a stack of them, in the usual steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from parity.migration.operations import Part, Reshape, Squeeze, Step, Transpose, Unsqueeze
from parity.migration.sources import Fill, Source, Term
from parity.records import Shape


def out_of_stack(term: Term, index: int, count: int) -> Term:
    return Term(term.name, (Part(index, count), Squeeze((0,)), *term.steps))


def with_terms(source: Source, change: Callable[[Term], Term]) -> Source:
    return replace(
        source, parts=tuple(change(p) if isinstance(p, Term) else p for p in source.parts)
    )


def on_stacks(source: Source, count: int, shapes: Mapping[str, Shape]) -> Source:
    """The same for whole stacks. Steps cut and join rows, so the experts' axis waits at the end.

    ``shapes`` are those of one expert.
    """

    def lifted(term: Term) -> Term:
        axes = len(shapes[term.name])
        steps = [_to_end(axes), *_beside_last(term.steps, axes, count)]
        return Term(term.name, _merged(steps if source.parts[1:] else [*steps, last]))

    last = _to_front(len(source.shape(shapes)))
    if not source.parts[1:]:
        return with_terms(source, lifted)
    joined = replace(source, steps=()).shape(shapes)
    steps = _merged([*_beside_last(source.steps, len(joined), count), last])
    return replace(with_terms(source, lifted), steps=steps)


def into_stack(sources: Sequence[Source], joined: Shape, shape: Shape) -> Source:
    """One rule for each expert, as one for their stack. The shapes: before and after its steps."""
    first, count = sources[0], len(sources)
    parts: tuple[Term | Fill, ...] = tuple(part for source in sources for part in source.parts)
    if not first.parts[1:]:
        return with_terms(Source(parts), lambda term: term.then(Unsqueeze((0,))))
    rows, *rest = joined
    flat, stack = (count * rows, *rest), (count, *joined)
    steps: list[Step] = [Reshape(flat, stack)]
    if first.groups != 1:  # the experts take turns as well
        groups = rows // first.cuts()[0][1].of if first.groups == "rows" else first.groups
        steps = [
            Reshape(flat, (groups, count, rows // groups, *rest)),
            Transpose((1, 0, *range(2, 3 + len(rest)))),
            Reshape((count, groups, rows // groups, *rest), stack),
        ]
    steps += [_to_end(len(joined)), *_beside_last(first.steps, len(joined), count)]
    return Source(
        parts, first.groups, first.shares * count, _merged([*steps, _to_front(len(shape))])
    )


def _to_end(axes: int) -> Transpose:
    return Transpose((*range(1, axes + 1), 0))


def _to_front(axes: int) -> Transpose:
    return Transpose((axes, *range(axes)))


def _beside_last(steps: Iterable[Step], axes: int, count: int) -> list[Step]:
    """The steps for an array that has a further axis after these."""
    lifted = []
    for step in steps:
        if isinstance(step, Transpose):
            step = Transpose((*(step.axes or reversed(range(axes))), axes))
        elif isinstance(step, Reshape):
            axes, step = len(step.new), Reshape((*step.old, count), (*step.new, count))
        elif isinstance(step, Squeeze | Unsqueeze):
            axes += len(step.axes) * (1 if isinstance(step, Unsqueeze) else -1)
        lifted.append(step)
    return lifted


def _merged(steps: Iterable[Step]) -> tuple[Step, ...]:
    """With transposes in a row as one, or as none."""
    merged: list[Step] = []
    for step in steps:
        before = merged[-1] if merged else None
        if isinstance(step, Transpose) and step.axes:
            axes = step.axes
            if isinstance(before, Transpose) and before.axes:
                axes = tuple(before.axes[axis] for axis in axes)
                merged.pop()
            merged += [Transpose(axes)] if list(axes) != sorted(axes) else []
        else:
            merged.append(step)
    return tuple(merged)
