from rich.console import Console

from shardwell.cluster.cli.view import render
from shardwell.cluster.status import Incident, Process, Stage, Status
from tests.support.statuses import busy_status


def shown(*statuses, width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(render(statuses, now=1000))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_replicas_and_ranks_each_fit_a_line_of_80_columns():
    status = busy_status("ready", "starting", generation_tokens=12345)
    status.replicas[0].standby = [Process(77, "host0")]
    status.replicas[0].load.prefills = [Stage("prefill", 8192, 100_000)]
    status.replicas[1].workers[0].stage = Stage("loading", 1, 4)
    status.replicas[1].workers[1].healthy = False
    lines = shown(status)
    assert lines[0] == "qwq is degraded: qwq-32b at http://head:8000/v1"
    assert "12,345 out" in lines[1]
    assert {
        "0 ready 2 12 3 42% 1,234.5 0",
        "Replica 0 is reading a prompt: 8,192 of 100,000",
        "0 1 host0 GPU 5 (GPU-8f2c…) 4105 43.0 GiB ok",
        "0 - host0 - 77 - standby",
        "1 0 host1 GPU 6 (GPU-8f2c…) 4106 43.0 GiB loading 25%",
        "1 1 host1 GPU 7 (GPU-8f2c…) 4107 43.0 GiB unhealthy",
    } <= set(lines)


def test_the_newest_incidents_come_first_and_their_text_is_not_markup():
    status = busy_status("ready")
    old = Incident(400, None, None, "head", "", "gateway_exited", "it ended", [], "restarted", 2)
    new = Incident(997, 0, 1, "host0", "GPU 5", "error", "[/bold] x[0]\ntrace", [], "replaced")
    status.incidents, status.incident_counts = [old] * 6 + [new], {"error": 1, "gateway_exited": 8}
    lines = shown(status)
    assert lines[lines.index("Incidents (the last 5 of 9)") + 1 :][:4] == [
        "3 s ago error replica 0 rank 1 (host0, GPU 5): [/bold] x[0]",
        "Under way: replaced.",
        "10 min ago gateway_exited gateway (head): it ended",
        "After 2.0 s: restarted.",
    ]


def test_a_failed_deployment_says_why_and_none_says_so():
    assert "No GPU is left." in shown(Status("a", "failed", "m", 8, error="No GPU is left."))
    assert shown() == ["No deployment is running."]
