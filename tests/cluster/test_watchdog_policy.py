import asyncio
from types import SimpleNamespace

import pytest

from shardwell.cluster.config.watchdog import WatchdogSettings
from shardwell.cluster.control.replica_placement import Quarantine, ReplicaPlacement
from shardwell.cluster.control.stats import DeploymentStats
from shardwell.cluster.driver.engine_config import watchdog_limits
from shardwell.cluster.engine.policy import RestartBudget, StepTimeEstimator
from shardwell.cluster.engine.recovery_policy import RecoveryPolicy, Workload
from shardwell.cluster.engine.scheduler import Scheduler
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.protocol import Request
from shardwell.cluster.routing.affinity import SeenPrefixes, choose, prefix_keys
from shardwell.cluster.status import Counters, Incident
from shardwell.core.errors import DeploymentError
from shardwell.core.protocol import Sampling, Step
from shardwell.workers.device import name_device

LLAMA_8B = SimpleNamespace(num_heads=32, head_dim=128, hidden_size=4096, mlp_width=14336)


def step(start, count):
    return Step(0, [0], [start], [count], [0] * count)


def test_deadlines_follow_the_work_and_the_speed():
    estimator = StepTimeEstimator(LLAMA_8B)
    assert estimator.allowance(step(0, 1)) is None
    estimator.observe(step(0, 8192), 0.25)
    decode, early, late = map(
        estimator.allowance, [step(100, 1), step(0, 8192), step(120_000, 8192)]
    )
    assert decode < 0.01 and early == pytest.approx(2) and late > 4 * early
    estimator.observe(step(0, 8192), 2.5)  # the machine got busy: believed at once
    assert estimator.allowance(step(0, 8192)) == pytest.approx(20)
    estimator.observe(step(0, 8192), 0.25)  # and forgotten gradually
    assert 10 < estimator.allowance(step(0, 8192)) < 20


def test_a_hiccup_in_a_decode_does_not_give_a_prefill_hours():
    estimator, prefill = StepTimeEstimator(LLAMA_8B), step(0, 8192)
    estimator.observe(step(0, 8), 3)  # a first step is slow
    estimator.observe(prefill, 0.25)
    estimator.observe(step(100, 1), 2)
    assert estimator.allowance(prefill) == pytest.approx(8 * (0.25 + 2), rel=0.01)
    assert estimator.allowance(step(100, 1)) == pytest.approx(8 * 2)
    estimator.ignore(compiled := step(0, 8192))
    estimator.observe(compiled, 60)
    assert estimator.allowance(prefill) < 20


@pytest.mark.parametrize("count", [1, 8192])
def test_a_step_that_was_given_up_gets_twice_as_long(count):
    estimator = StepTimeEstimator(LLAMA_8B)
    estimator.observe(step(0, 8192), 0.25)
    estimator.overran(step(0, count), 12)
    assert estimator.allowance(step(0, count)) == pytest.approx(24)


def test_restarts_back_off_and_slow_failures_still_spend_the_budget():
    budget = RestartBudget(limit=8, window_s=60)
    waits = [budget.spend(now=1000 * attempt) for attempt in range(9)]
    assert waits == [0, 0, 0.5, 1, 2, 4, 8, 15, None]


def test_faults_that_are_far_apart_never_spend_the_budget():
    budget = RestartBudget(limit=2, window_s=60)
    for attempt in range(20):
        assert budget.spend(now=40 * attempt) == 0
        budget.worked()


class FaultyReplica:
    def __init__(self, **limits):
        self.scheduler = Scheduler(SchedulerConfig(99, 512, max_num_batched_tokens=64))
        self.policy = RecoveryPolicy(watchdog_limits(WatchdogSettings(**limits)))

    def add(self, id):
        self.scheduler.add(id, Request([1, 2], Sampling(), 9))

    def fault(self, kind="device_error", others=(), meanwhile=lambda: None):
        self.scheduler.schedule()
        suspects, workload = self.scheduler.in_steps(), Workload.of(self.scheduler)
        meanwhile()
        faults = [("gpu", kind), *others] if kind else []
        decision = self.policy.decide(faults, workload, now=0)
        self.scheduler.blame(seq for seq in suspects if seq.id in decision.fault_count)
        self.scheduler.token_budget = decision.token_budget or self.scheduler.token_budget
        for id in decision.culprits:
            self.scheduler.abort(id)
        self.scheduler.restart()
        return decision


def test_poison_requests_cost_neither_the_budget_nor_the_gpu():
    replica = FaultyReplica(max_restarts=4)
    for id in range(5):
        replica.scheduler.counters.generation_tokens += 1  # others are served in between
        replica.add(id)
        decisions = [replica.fault() for _ in range(4)]
        assert [decision.culprits for decision in decisions] == [[], [], [], [id]]
        assert all(d.backoff_s is not None and not d.quarantine for d in decisions)


def test_a_request_is_blamed_even_if_it_moved_away_or_no_rank_was_guilty():
    replica = FaultyReplica()
    replica.add(0)
    assert replica.fault(kind=None).fault_count == {0: 1}
    assert replica.fault(meanwhile=lambda: replica.scheduler.abort(0)).fault_count == {0: 2}


def test_being_stuck_behind_a_dead_rank_says_nothing_about_a_gpu():
    replica = FaultyReplica()
    assert not any(replica.fault("stuck", [("other", "exited")]).quarantine for _ in range(4))
    assert [replica.fault("stuck").quarantine for _ in range(3)] == [[], [], ["gpu"]]


def test_a_gpu_that_fails_every_request_is_blamed_in_the_end():
    replica = FaultyReplica()
    replica.add(0)
    replica.add(1)
    decisions = [replica.fault() for _ in range(7)]
    assert decisions[-1].quarantine == ["gpu"]


def test_a_gpu_that_keeps_faulting_is_quarantined_but_a_kill_says_nothing_about_it():
    replica = FaultyReplica()
    assert [replica.fault("exited").quarantine for _ in range(4)] == [[]] * 4
    assert [replica.fault().quarantine for _ in range(3)] == [[], [], ["gpu"]]


def test_a_policy_goes_on_from_its_forerunners_history_on_another_clock():
    limits = watchdog_limits(WatchdogSettings(max_restarts=2))
    old, idle = RecoveryPolicy(limits), Workload({}, False, True, 0, 64, 64)
    for now in 10, 20:
        old.decide([("gpu", "device_error")], idle, now)
    history = old.history.shifted(5000)
    soon = RecoveryPolicy(limits, history).decide([("gpu", "device_error")], idle, 5030)
    assert (soon.quarantine, soon.backoff_s) == (["gpu"], None)
    late = RecoveryPolicy(limits, history).decide([("gpu", "device_error")], idle, 5700)
    assert (late.quarantine, late.backoff_s) == ([], 0)


def test_the_token_budget_halves_to_a_floor_and_comes_back():
    replica = FaultyReplica(max_restarts=0)
    replica.add(0)
    for budget in (32, 16):
        assert replica.fault("out_of_memory").backoff_s == 0
        assert replica.scheduler.token_budget == budget
    assert replica.fault("out_of_memory").backoff_s is None
    for now, budget in ((599, 16), (601, 32), (602, 32), (1202, 64), (9999, 64)):
        replica.scheduler.token_budget = replica.policy.all_quiet(
            Workload.of(replica.scheduler), now
        )
        assert replica.scheduler.token_budget == budget


def test_an_operators_restart_is_free():
    assert FaultyReplica(max_restarts=0).fault("restart").backoff_s == 0


def test_a_failed_capture_costs_neither_the_budget_nor_the_gpu():
    replica = FaultyReplica(max_restarts=0, max_device_faults=1)
    decision = replica.fault("graph_capture", [("other", "collective")])
    assert decision.backoff_s == 0 and not decision.quarantine


def test_a_rank_stranded_in_nccls_start_does_not_excuse_a_stuck_one():
    replica = FaultyReplica(max_device_faults=1)
    assert replica.fault("stuck", [("other", "collective")]).quarantine == ["gpu"]


class Pool:
    def __init__(self, count, fewest=1):
        self.free, self.fewest, self.gone = [f"gpu{i}" for i in range(count)], fewest, set()

    async def reserve(self, deployment_config, replica, count, *, beside, avoid, timeout_s):
        keys = [key for key in self.free if key not in {*avoid, *self.gone}][:count]
        if len(keys) < count:
            raise DeploymentError("too few GPUs")
        self.free = [key for key in self.free if key not in keys]
        return [SimpleNamespace(key=key, gpu=key, device=key, host="host") for key in keys]

    async def lost(self, reservations):
        return [reservation for reservation in reservations if reservation.key in self.gone]

    def fits(self, deployment_config, reservations):
        return len(reservations) >= self.fewest

    def release(self, reservation):
        self.free.append(reservation.key)


class Placed:
    def __init__(self, pool, **limits):
        watchdog = WatchdogSettings(**limits)
        self.deployment_config = SimpleNamespace(
            tensor_parallel_size=4, settings=SimpleNamespace(watchdog=watchdog)
        )
        self.now = 0
        self.placement = ReplicaPlacement(pool, Quarantine(lambda: self.now), 0)
        assert self.after() == "0123"

    def after(self, lost=(), faulty=()):
        reservations = asyncio.run(
            self.placement.reserve_devices(self.deployment_config, lost, faulty)
        )
        return "".join(reservation.key[-1] for reservation in reservations)

    def grow(self):
        return asyncio.run(self.placement.grow(self.deployment_config))


def test_a_spare_takes_the_rank_of_a_faulty_gpu():
    assert Placed(Pool(5)).after(faulty=["gpu1"]) == "0423"


def test_without_a_spare_it_shrinks_and_grows_back_after_the_quarantine():
    reservations = Placed(Pool(4))
    assert reservations.after(faulty=["gpu1"]) == "023"
    assert not reservations.grow()
    reservations.now = 601
    assert reservations.grow() and reservations.after() == "0231"


def test_a_gpu_that_was_only_out_of_reach_comes_back_at_once():
    reservations = Placed(Pool(4))
    assert reservations.after(lost=["gpu1"]) == "023"
    assert reservations.grow()


def test_a_replica_that_cannot_shrink_takes_a_quarantined_gpu_rather_than_wait():
    reservations = Placed(Pool(5, fewest=4), restart_window_s=1e-9)
    assert reservations.after(faulty=["gpu1"]) == "0423"
    reservations.placement._pool.gone.add("gpu4")
    assert reservations.after() == "0231"


@pytest.mark.parametrize(("fewest", "smallest"), [(4, 1), (1, 4)])
def test_where_it_may_not_shrink_a_faulty_gpu_is_kept_and_a_lost_one_is_fatal(fewest, smallest):
    pool = Pool(4, fewest)
    reservations = Placed(pool, min_tensor_parallel_size=smallest, restart_window_s=1e-9)
    assert reservations.after(faulty=["gpu1"]) == "0123"
    pool.gone.add("gpu1")
    with pytest.raises(DeploymentError, match="too few"):
        reservations.after()


def test_the_stats_count_each_incident_once_and_their_totals_outlive_a_driver():
    stats = DeploymentStats()
    incidents = [Incident(time, 0, 1, "host", "CPU", "exited", "") for time in range(1, 61)]
    for incident in incidents * 2:
        stats.record(incident)
    assert stats.incident_counts == {"exited": 60} and stats.incidents == incidents[-50:]
    for before, after in ((0, 5), (5, 7), (0, 3)):
        stats.count(Counters(preemptions=before), Counters(preemptions=after))
    assert stats.counters.preemptions == 10


def test_a_shared_prefix_wins_unless_its_replica_is_much_busier():
    seen = SeenPrefixes()
    seen.add(prefix_keys(Request([7] * 100 + [1] * 100, Sampling(), 1)))
    shared = seen.shared(prefix_keys(Request([7] * 100 + [2] * 100, Sampling(), 1)))
    assert shared == 3
    assert seen.shared(prefix_keys(Request([7] * 200, Sampling(), 1, adapter="a"))) == 0
    assert [choose(loads, [0, shared]) for loads in ([0, 2], [0, 3], [40, 50])] == [1, 0, 1]
    assert choose([2, 1], [0, 0]) == 1


def test_torchs_gpu_0_is_renamed_to_the_physical_gpu():
    device = "GPU 4 (GPU-8f2c) on box"
    text = "CUDA out of memory. GPU 0 has a total capacity of 47.5 GiB; cuda:0;"
    assert name_device(text, device).startswith(
        f"CUDA out of memory. {device} has a total capacity of 47.5 GiB; {device};"
    )
    assert name_device("GPU 0 (GPU-1234) is full", device) == "GPU 0 (GPU-1234) is full"
