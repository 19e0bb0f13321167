"""Prints what the shell scripts need from a `ray up` file, as shell assignments."""

import shlex
import sys
from pathlib import Path

import yaml


def assignments(text: str) -> str:
    if unfilled := [
        line.strip() for line in text.splitlines() if "YOUR_" in line.partition("#")[0]
    ]:
        raise ValueError(f"fill in `{unfilled[0]}`")
    cluster = yaml.safe_load(text)
    if not isinstance(cluster, dict) or "provider" not in cluster:
        raise ValueError("it has no `provider`, so it is not a cluster file")
    provider, auth = cluster["provider"], cluster.get("auth", {})
    listed = provider["type"] == "local" and "head_ip" in provider
    key = auth.get("ssh_private_key")
    values = {
        "head_host": provider.get("external_head_ip", provider["head_ip"]) if listed else "",
        "through_head": "yes" if "external_head_ip" in provider else "",
        "ssh_user": auth["ssh_user"],
        "ssh_key": Path(key).expanduser() if key else "",
        "ssh_proxy": auth.get("ssh_proxy_command", ""),
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    workers = map(str, provider["worker_ips"] if listed else [])
    return "\n".join([*lines, f"worker_hosts=({shlex.join(workers)})"])


if __name__ == "__main__":
    try:
        print(assignments(Path(sys.argv[1]).read_text("utf-8-sig")))
    except KeyError as error:
        sys.exit(f"{sys.argv[1]}: {error} is missing.")
    except OSError as error:
        sys.exit(f"{sys.argv[1]}: {error.strerror}.")
    except (ValueError, TypeError, yaml.YAMLError) as error:
        sys.exit(f"{sys.argv[1]}: {error}.")
