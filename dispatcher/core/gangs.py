"""The completion rule for a gang: one attempt for each rank, all of which must succeed.

When a worker is lost, the other ranks usually fail first, for lack of their peer. So nothing is
decided until every rank has ended.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from dispatcher.core import jobs, publishing, stopping
from dispatcher.core.effects import Gang
from dispatcher.core.state import State
from dispatcher.model.records import Attempt, Container, Vote
from dispatcher.model.shape import Shape
from dispatcher.model.states import Outcome, Phase, StopReason
from dispatcher.model.worker import Worker

_FOR_A_PEER = StopReason.PEER_FAILED, StopReason.PEER_STOPPED


def ranks_of(container: Container) -> list[Attempt]:
    """Return the attempts of the gang's current run, by rank, whether or not they have ended."""
    ended = container.vote.ballots if container.vote else ()
    return sorted({*container.wanted, *ended}, key=lambda attempt: attempt.number)


def place_in(container: Container, attempt: Attempt) -> Gang | None:
    """Return what a rank must know of its gang, or None if the attempt is no rank."""
    if attempt.shape.nodes == 1:
        return None
    ranks = ranks_of(container)
    return Gang(ranks[0].id, attempt.rank, tuple(each.worker for each in ranks))


def attempt_began(state: State, container: Container, worker: Worker, attempt: Attempt) -> None:
    """Note a new rank."""
    container.vote = container.vote or Vote()


def restored(state: State, container: Container, finished: list[Attempt]) -> None:
    """Note the ranks that had ended before a restart."""
    container.vote = Vote(finished)


def deciding_attempt(state: State, container: Container, attempt: Attempt) -> Attempt | None:
    """Note that a rank has ended. After the last, return the one whose end is the gang's."""
    assert container.vote and attempt.outcome
    attempt.phase = Phase.VOTE
    container.vote.ballots.append(attempt)
    if attempt.outcome is not Outcome.SUCCEEDED:
        _stop_peers(state, container, attempt)
    if container.wanted:
        return None
    ranks = ranks_of(container)
    deciding = cause_among(ranks)
    # Of the last parts, only the one that completes the save is reported as saved.
    saved = any(r.details.checkpoint_saved for r in ranks) or ranks[0].details.checkpoint_saved
    for rank in ranks:
        # A rank also fails early for lack of a peer, and sees only its own progress.
        if rank.resume_failed and (rank is not deciding or saved):
            rank.resume_failed = False
            state.changes.attempts[rank.id] = rank
    deciding.details = replace(deciding.details, checkpoint_saved=saved)
    # These are not stored, and a restart works them out again only for the ranks that still run.
    deciding.pace, deciding.head_start = attempt.pace, attempt.head_start
    state.changes.attempts[deciding.id] = deciding
    return deciding


def cause_among(ranks: Sequence[Attempt]) -> Attempt:
    """Return the rank whose end is the gang's, among those of one run. All must have ended."""
    return min(ranks, key=_precedence)


def causes(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return the rank that has ended each of a gang's runs, for those that did not succeed."""
    runs = (list(ranks) for _, ranks in groupby(attempts, lambda each: each.run))
    ended = (ranks for ranks in runs if len(ranks) > 1 and all(each.outcome for each in ranks))
    return [each for each in map(cause_among, ended) if each.outcome is not Outcome.SUCCEEDED]


def _stop_peers(state: State, container: Container, ended: Attempt) -> None:
    assert ended.outcome
    is_closed = ended.stop_reason is StopReason.CLOSED
    ends_the_job = ended.outcome.is_own_failure or ended.outcome.is_idle or is_closed
    reason = StopReason.PEER_FAILED if ends_the_job else StopReason.PEER_STOPPED
    for peer in container.wanted:
        if not peer.stop_reason:
            stopping.stop(
                state, peer, reason, f"It was stopped, since rank {ended.rank} had ended."
            )


def _precedence(rank: Attempt) -> tuple[int, float, int]:
    """Order the ranks so that the cause of the gang's end comes before its consequences."""
    assert rank.outcome and rank.ended_at is not None
    if rank.outcome is Outcome.SUCCEEDED:
        return 5, 0, rank.number
    if rank.stop_reason is StopReason.CLOSED:
        order = 0
    elif rank.outcome.fault or rank.details.blameless:
        order = 1
    elif rank.outcome is Outcome.CANCELLED:
        order = 4 if rank.stop_reason in _FOR_A_PEER else 2
    else:
        order = 3
    return order, rank.ended_at - rank.details.after_exit, rank.number


def attempt_succeeded(state: State, container: Container, attempt: Attempt) -> None:
    """Publish the outputs of a gang whose ranks have all succeeded."""
    publishing.begin(state, container, attempt)


def try_again(state: State, container: Container, shape: Shape) -> None:
    """Queue the whole gang again. It avoids no worker, since it may need every one."""
    jobs.abandon_attempts(state, container)
    jobs.requeue(state, container, shape.with_changes(avoid=()))


def tolerates_failure(container: Container) -> bool:
    """Return False, since one rank's failure is the job's."""
    return False
