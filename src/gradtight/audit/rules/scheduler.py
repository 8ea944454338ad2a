"""A scheduler is never stepped, or drives an optimizer that is not in use."""

from collections.abc import Iterator

from gradtight.audit.events import Opt, Schedule
from gradtight.audit.faults import Fault, Spot
from gradtight.audit.ledger.history import History, Scheduling

_FEWEST_STEPS = 4


def check(history: History) -> Iterator[Fault]:
    scheduled = {opt for s, state in history.schedules.items() if state.ticks for opt in s.drives}
    reported: set[Opt] = set()
    # A chain of schedulers is made after its links, and is the one to step.
    for schedule, state in reversed(history.schedules.items()):
        if not schedule.drives or not reported.isdisjoint(schedule.drives):
            continue
        if state.ticks:
            fault = _misdirected(history, schedule, state, scheduled) or _doubled(history, schedule, state, scheduled)
        else:
            fault = _never(history, schedule, state, alone=scheduled.isdisjoint(schedule.drives))
        if fault:
            reported |= schedule.drives if fault.severity != "note" else set()
            yield fault


def _never(history: History, schedule: Schedule, state: Scheduling, alone: bool) -> Fault | None:
    opt = max(schedule.drives, key=lambda opt: history.course(opt).steps)
    course = history.course(opt)
    steps = course.steps - state.driven_steps
    # A scheduler that another one holds gets its turn from that one.
    chained = any(schedule in other.holds for other in history.schedules)
    if steps < _FEWEST_STEPS or chained:
        return None
    sure = alone and _has_had_its_turn(history, schedule, opt)
    return Fault(
        "scheduler",
        "warning" if sure else "note",
        f"the {schedule.kind} of {opt.name} was never stepped in {steps} steps"
        + ("" if sure else "; the run may have ended before its turn"),
        "call its step() after each optimizer step or each epoch, as its schedule was written for",
        [Spot(schedule.made, "definition", "makes it"), Spot(course.site, "step", "keeps the first rate")],
        steps,
        opt,
    )


def _has_had_its_turn(history: History, schedule: Schedule, opt: Opt) -> bool:
    """A scheduler that steps by epoch is rightly idle in a run of less than one."""
    if any(other.kind == schedule.kind and state.ticks > 1 for other, state in history.schedules.items()):
        return True
    if not history.complete or schedule.made is None:
        return False
    course = history.course(opt)
    # In a framework's loop, the backward and the step come from the same line of the user's.
    own_loop = all(course.site and loss.site.line != course.site.line for loss in course.follows)
    if own_loop:
        return history.epochs_finished > 0 or history.epochs_begun != 1
    # A framework steps what it is given, and may take several epochs over it.
    return history.epochs_begun > 2 and not schedule.made.in_library


def _doubled(history: History, schedule: Schedule, state: Scheduling, scheduled: set[Opt]) -> Fault | None:
    """Two schedulers of one kind step side by side on one optimizer, and another optimizer has none."""
    fellows = {other: seen for other, seen in history.schedules.items() if other.drives == schedule.drives}
    # Two that are given different functions are two schedules, such as a warm-up and a decay.
    shapes = [(other.kind, other.functions, seen.ticks, seen.born) for other, seen in fellows.items()]
    twins = len(shapes) == 2 and shapes[0] == shapes[1]
    bare = [opt for opt, course in history.courses.items() if course.steps > 1 and opt not in scheduled]
    if not (twins and bare and state.ticks > 1):
        return None
    driven = min(schedule.drives, key=lambda opt: opt.number).name
    spots = [Spot(schedule.made, "definition", f"is the second on {driven}"), Spot(state.site, "scheduler")]
    message = f"two {schedule.kind}s drive {driven}, and none drives {bare[0].name}"
    fix = f"make one of them on {bare[0].name}"
    return Fault("scheduler", "warning", message, fix, spots, state.ticks, bare[0])


def _misdirected(history: History, schedule: Schedule, state: Scheduling, scheduled: set[Opt]) -> Fault | None:
    if state.idle_ticks < min(2, state.ticks):
        return None
    params = {param for opt in schedule.drives for param in opt.params}
    shapes = [[param.shape for param in opt.params] for opt in schedule.drives]
    retired = max(history.course(opt).last_step for opt in schedule.drives)
    abandoned = not any(history.course(opt).waiting or history.course(opt).steps for opt in schedule.drives)
    for opt, course in history.courses.items():
        rebuilt = course.first_step > retired and [param.shape for param in opt.params] in shapes
        successor = not params.isdisjoint(opt.params) or ((abandoned or rebuilt) and state.ticks > 1)
        # An optimizer that finds its own step length, as L-BFGS does after Adam, needs no schedule.
        if successor and opt not in scheduled and course.last_step > retired and not course.searches:
            return Fault(
                "scheduler",
                "error",
                f"the {schedule.kind} drives an optimizer that is not in use, so {opt.name} keeps its first rate",
                f"make the scheduler on {opt.name}, after {opt.name} is made",
                [
                    Spot(state.site, "scheduler", "changes the rate of the other optimizer"),
                    Spot(schedule.made, "definition", "ties it to that one"),
                    Spot(opt.made, "optimizer", f"makes {opt.name}"),
                    Spot(course.site, "step"),
                ],
                state.idle_ticks,
                opt,
            )
    return None
