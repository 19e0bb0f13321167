"""Runs a program's kernels one after another, sharing each one's tasks among a team of threads.

Each thread is dealt a range of neighbouring tasks, so that it streams through memory, and then
takes what is left of the others' ranges, from their far ends. A kernel ends when its tasks are
done, not when every thread has turned up: one that is asleep or descheduled delays nobody unless it
holds a task.
"""

from typing import Any

from llvmlite import ir
from numba import types

from shardwell.kernels.cpu.native.define import export, native, primitive
from shardwell.kernels.cpu.native.pointers import ADDRESS, I64, Longs, address, as_longs
from shardwell.kernels.cpu.native.waiting import (
    LINE,
    atomic_add,
    atomic_load,
    atomic_store,
    back_off,
    libc,
    linger,
    now_ns,
)
from shardwell.kernels.cpu.target import TEAM_LINES

# The team's state, in words. A range is (end << 32 | next task), and each has its own line.
_THREADS, _ROUND, _DONE, _SLEEPERS, _MUTEX, _WAKE, _RANGES = (
    line * LINE for line in range(TEAM_LINES + 1)
)
_RECORD, _DISMISSED = _ROUND + 1, _THREADS + 1
_LOW_HALF = (1 << 32) - 1

# A record, in words.
_FUNCTION, _TASKS, _COUNT, _ARGUMENTS = range(4)


@primitive
def _invoke(function: Any, arguments: Any, task: Any, thread: Any) -> Any:
    def emit(builder: Any, function: Any, *values: Any) -> Any:
        kind = ir.FunctionType(I64, [ADDRESS, I64, I64])
        return builder.call(builder.inttoptr(function, kind.as_pointer()), values)

    return types.int64, emit


@native
def _work(team: Longs, thread: int) -> None:
    threads, finished = team[_THREADS], 0
    for turn in range(threads):
        tasks = team + _RANGES + (thread + turn) % threads * LINE
        claim = atomic_load(tasks)
        while claim & _LOW_HALF < claim >> 32:
            claim = atomic_add(tasks, -1 << 32 if turn else 1)
            if claim & _LOW_HALF < claim >> 32:
                # Read only now: the kernel cannot change while one of its tasks is held.
                record = as_longs(team[_RECORD])
                task = (claim >> 32) - 1 if turn else claim & _LOW_HALF
                _invoke(record[_FUNCTION], record + _ARGUMENTS, task, thread)
                finished += 1
    if finished:
        atomic_add(team + _DONE, finished)


@native
def _start_round(team: Longs) -> None:
    atomic_add(team + _ROUND, 1)
    if atomic_load(team + _SLEEPERS):
        libc("pthread_mutex_lock", (team + _MUTEX,))
        libc("pthread_mutex_unlock", (team + _MUTEX,))
        libc("pthread_cond_broadcast", (team + _WAKE,))


@native
def _share(team: Longs, record: Longs) -> None:
    threads, tasks = team[_THREADS], record[_TASKS]
    team[_RECORD] = address(record)
    team[_DONE] = 0
    for thread in range(threads):
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        atomic_store(team + _RANGES + thread * LINE, end << 32 | first)
    _start_round(team)
    _work(team, 0)
    since = now_ns()
    while atomic_load(team + _DONE) < tasks:
        back_off(since)


@export
def assemble(team: Longs, threads: int) -> None:
    team[_THREADS] = threads
    libc("pthread_mutex_init", (team + _MUTEX, 0))
    libc("pthread_cond_init", (team + _WAKE, 0))


@export
def execute(team: Longs, program: Longs, words: int) -> bool:
    """Returns whether a kernel stopped the program."""
    end = address(program + words)
    while address(program) < end:
        if program[_TASKS] > 1 and team[_THREADS] > 1:
            _share(team, program)
        else:
            for task in range(program[_TASKS]):
                if _invoke(program[_FUNCTION], program + _ARGUMENTS, task, 0):
                    return True
        program += _ARGUMENTS + program[_COUNT]
    return False


@export
def serve(team: Longs, thread: int) -> None:
    """The life of a helper thread."""
    while True:
        seen = atomic_load(team + _ROUND)
        if atomic_load(team + _DISMISSED):
            return
        _work(team, thread)
        since = now_ns()
        while atomic_load(team + _ROUND) == seen:
            if not linger(since):
                libc("pthread_mutex_lock", (team + _MUTEX,))
                atomic_add(team + _SLEEPERS, 1)
                while atomic_load(team + _ROUND) == seen:
                    libc("pthread_cond_wait", (team + _WAKE, team + _MUTEX))
                atomic_add(team + _SLEEPERS, -1)
                libc("pthread_mutex_unlock", (team + _MUTEX,))


@export
def dismiss(team: Longs) -> None:
    atomic_store(team + _DISMISSED, 1)
    _start_round(team)
